"""Train a Flax model of your own, with the kernels' layers swapped in for norm and attention.

python examples/own_model.py
"""

import argparse
from collections.abc import Sequence

import jax
import numpy as np
import optax
from flax import nnx

import jaxkernels.nnx as jkn

TEXT = b"the quick brown fox jumps over the lazy dog. pack my box with five dozen liquor jugs. "
LENGTH, HEADS = 32, 4


class Block(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs):
        self.attention_norm = jkn.RMSNorm(width, rngs=rngs)
        self.attention = jkn.Attention(width, HEADS, num_kv_heads=2, qk_norm=True, rngs=rngs)
        self.mlp_norm = jkn.RMSNorm(width, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array, rope: jkn.RotaryEmbedding) -> jax.Array:
        x += self.attention(self.attention_norm(x), rope)
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))


class ByteModel(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs):
        self.embed = nnx.Embed(256, width, rngs=rngs)
        self.rope = jkn.RotaryEmbedding(width // HEADS, LENGTH)  # one table for all the layers
        self.blocks = nnx.List(Block(width, rngs) for _ in range(2))
        self.norm = jkn.RMSNorm(width, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, self.rope)
        return self.embed.attend(self.norm(x))


@nnx.jit
def train_step(model: ByteModel, optimizer: nnx.Optimizer, tokens: jax.Array) -> jax.Array:
    def loss(model: ByteModel) -> jax.Array:
        logits = model(tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    value, gradients = nnx.value_and_grad(loss)(model)
    optimizer.update(model, gradients)
    return value


def main(argv: Sequence[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--width", type=int, default=128)
    args = parser.parse_args(argv)

    model = ByteModel(args.width, nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(5e-3), wrt=nnx.Param)
    text, rng, losses = np.array(list(TEXT)), np.random.default_rng(0), []
    for step in range(args.steps):
        starts = rng.integers(len(text), size=(8, 1))
        tokens = text.take(starts + np.arange(LENGTH + 1), mode="wrap")
        losses.append(float(train_step(model, optimizer, tokens)))
        if step % 20 == 0 or step == args.steps - 1:
            print(f"step {step}: loss {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    main()
