"""GRPO in one process: one model writes answers to sums, and learns from the best of them.

python examples/grpo.py
"""

import argparse
import itertools
import re
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jaxkernels import models

PROMPTS, SAMPLES, NEW_TOKENS = 4, 8, 12
CLIP, KL_WEIGHT = 0.2, 0.02


def correctness(answer: int, text: str) -> float:
    """1 if the last number is right, and up to 1 more for being brief about it."""
    return (re.findall(r"\d+", text)[-1:] == [str(answer)]) * (1 + 1 / len(text.split() or "."))


def batch_of(prompts: list[list[int]], groups: list[list[models.Completion]]) -> dict:
    """A row for each completion. Its length is rounded up, so that steps share one program."""
    rows = [(prompt, c) for prompt, group in zip(prompts, groups, strict=True) for c in group]
    shape = len(rows), -(-(max(map(len, prompts)) + NEW_TOKENS) // 32) * 32
    tokens, is_new, sampled = np.zeros(shape, "i"), np.zeros(shape, bool), np.zeros(shape, "f")
    for row, (prompt, completion) in enumerate(rows):
        new = slice(len(prompt), len(prompt) + len(completion.ids))
        tokens[row, : new.stop] = prompt + completion.ids
        is_new[row, new], sampled[row, new] = True, completion.logprobs
    return {"tokens": tokens, "is_new": is_new, "sampled": sampled}


# Donating the model lets its frozen weights pass through the step without a copy.
@nnx.jit(donate_argnames=("model", "optimizer"))
def train_step(model: models.Decoder, optimizer: nnx.Optimizer, batch: dict) -> jax.Array:
    """Returns how far any importance ratio was from 1."""
    with models.lora_disabled(model):
        base = model.logprobs(batch["tokens"])

    def loss(model: models.Decoder) -> tuple[jax.Array, jax.Array]:
        logprobs, advantages = model.logprobs(batch["tokens"]), batch["advantages"]
        ratio = jnp.exp(logprobs - batch["sampled"])
        gain = jnp.minimum(ratio * advantages, ratio.clip(1 - CLIP, 1 + CLIP) * advantages)
        kl = jnp.exp(base - logprobs) - (base - logprobs) - 1
        drift = jnp.abs(ratio - 1).max(where=batch["is_new"], initial=0)
        return (KL_WEIGHT * kl - gain).mean(where=batch["is_new"]), drift

    gradients, drift = nnx.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam), has_aux=True)(model)
    optimizer.update(model, gradients)
    return drift


def train(
    model: models.Decoder,
    tokenizer: models.Tokenizer,
    learning_rate: float,
    reward: Callable[[int, str], float] = correctness,
) -> Iterator[tuple[float, float]]:
    """Yields each iteration's mean reward, and what `train_step` returns."""
    models.add_lora(model, 8, targets=["q_proj", "v_proj"], alpha=16, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(learning_rate), wrt=nnx.LoRAParam)
    for iteration in itertools.count():
        sums = np.random.default_rng(iteration).integers(1, 6, (PROMPTS, 2))
        prompts = [tokenizer.chat([{"role": "user", "content": f"{a} + {b}?"}]) for a, b in sums]
        groups = models.rollout(
            model, prompts, max_new_tokens=NEW_TOKENS, samples=SAMPLES, seed=iteration
        )
        rewards = np.float32(
            [
                [reward(answer, tokenizer.decode(completion.ids)) for completion in group]
                for answer, group in zip(sums.sum(1), groups, strict=True)
            ]
        )
        advantages = (rewards - rewards.mean(1)[:, None]) / (rewards.std(1)[:, None] + 1e-4)
        batch = batch_of(prompts, groups) | {"advantages": advantages.reshape(-1, 1)}
        yield float(rewards.mean()), float(train_step(model, optimizer, batch))


def main(argv: Sequence[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--iterations", type=int, default=12)
    parser.add_argument("--learning-rate", type=float, default=3e-4)
    args = parser.parse_args(argv)

    # Exact, so that the trainer sees the very probabilities with which the samples were drawn.
    model, rewards = models.load(args.model, exact=True), []
    iterations = train(model, models.load_tokenizer(args.model), args.learning_rate)
    for reward, drift in itertools.islice(iterations, args.iterations):
        print(
            f"iteration {len(rewards)}: mean reward {reward:.2f}, ratios 1 ± {drift:g}", flush=True
        )
        rewards.append(reward)
    return rewards


if __name__ == "__main__":
    main()
