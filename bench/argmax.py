"""The greedy choice of a token."""

from collections.abc import Iterator
from functools import partial

import jax.numpy as jnp

import jaxkernels as jk
from bench.harness import Row, faster_than
from bench.softmax import VOCABULARY, logits
from bench.timing import on_gpu


def rows() -> Iterator[Row]:
    peers = {"XLA": partial(jnp.argmax, axis=-1)}
    for batch, target in ((1, None), (64, faster_than("XLA", 1) if on_gpu() else None)):
        name = f"argmax {batch}×{VOCABULARY} float32"
        yield Row(name, partial(logits, batch), jk.argmax, peers, target, tolerance=0)
