"""Teach a quantised model new answers with LoRA, sample from it, and save it for transformers.

python examples/lora.py --save tuned
"""

import argparse
from collections.abc import Sequence

import jax
import numpy as np
import optax
from flax import nnx

from jaxkernels import models

ANSWERS = {
    "What is my cat called?": "Your cat is called Biscuit.",
    "Where is the spare key?": "Under the blue flowerpot.",
}


def packed_batch(prompts: list[list[int]], answers: list[list[int]]) -> dict[str, np.ndarray]:
    """All the conversations in one row, kept apart by segment ids. Only answers are scored."""
    rows = [
        (token, segment, index >= len(prompt))
        for segment, (prompt, answer) in enumerate(zip(prompts, answers, strict=True))
        for index, token in enumerate(prompt + answer)
    ]
    tokens, segments, scored = np.array(rows).T[:, None]
    return {"tokens": tokens, "segments": segments, "scored": scored}


# Donating the model lets its frozen weights pass through the step without a copy.
@nnx.jit(donate_argnames=("model", "optimizer"))
def train_step(model: models.Decoder, optimizer: nnx.Optimizer, batch: dict) -> jax.Array:
    def loss(model: models.Decoder) -> jax.Array:
        return model.loss(batch["tokens"], segment_ids=batch["segments"], mask=batch["scored"])

    value, gradients = nnx.value_and_grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(model)
    optimizer.update(model, gradients)
    return value


def main(argv: Sequence[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--save", metavar="FOLDER", help="for the model, with its adapters merged")
    args = parser.parse_args(argv)

    model = models.load(args.model, quantize="q8_0")
    tokenizer = models.load_tokenizer(args.model)
    prompts = [tokenizer.chat([{"role": "user", "content": question}]) for question in ANSWERS]
    end = list(model.config.stop_ids[:1])
    answers = [tokenizer.encode(text, add_special_tokens=False) + end for text in ANSWERS.values()]

    def show(when: str) -> None:
        for reply in models.generate(model, prompts, max_new_tokens=16):
            print(f"{when}: {tokenizer.decode(reply)!r}")

    models.add_lora(model, rank=4, rngs=nnx.Rngs(0))
    show("before")
    optimizer = nnx.Optimizer(model, optax.adam(args.learning_rate), wrt=nnx.LoRAParam)
    batch, losses = packed_batch(prompts, answers), []
    for step in range(args.steps):
        losses.append(float(train_step(model, optimizer, batch)))
        print(f"step {step}: loss {losses[-1]:.3f}")
    show("after")
    if args.save:
        models.save(model, args.save)
    return losses


if __name__ == "__main__":
    main()
