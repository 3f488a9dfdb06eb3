"""The shapes of a request's programs. They are rounded up, so that requests can share programs."""

import dataclasses
import itertools
import math
import operator
import os
from typing import Any

import jax

from jaxkernels._core import CONSTANTS
from jaxkernels.models._engine.pages import PAGE_SIZE, pages_for
from jaxkernels.models._engine.request import Request
from jaxkernels.models._engine.scheduler import Sequence
from jaxkernels.models._engine.steps import Steps

_CPU_SEATS, _ACCELERATOR_SEATS = 256, 1024  # the sequences that run at once
_CPU_CHUNK, _ACCELERATOR_CHUNK, _MIN_CHUNK = 512, 2048, 16  # the tokens of a prefill call
_TOKENS_A_ROW = 16  # and for so many of them, it has room for one sequence
_MIN_PAGES = 64  # for each sequence, so that short conversations all share one program
_MIN_SHARING = 32  # The shared pages of fewer rows stay in a GPU's cache anyway.
_MIN_STEPS_TO_SHRINK = 32  # Fewer would not pay for compiling a smaller batch.
# Dispatching a call's several hundred arguments can take as long as a GPU's step, and a fifth of a
# small model's on a CPU. A large one there gains little, and its text would come in bursts.
_STEPS_A_CALL, _LARGE_ON_CPU = 4, 2**29


@dataclasses.dataclass(frozen=True)
class Sizes:
    """All are for one replica."""

    pages: int
    columns: int  # of a block table
    batches: tuple[int, ...]  # the rows of a decode call, rising to the number of seats
    chunks: tuple[int, ...]  # the tokens of a prefill call, rising
    chunk_rows: int
    steps_a_call: int
    sharing_batch: float  # the smallest whose attention looks for pages that its rows share

    def batch_for(self, sequences: int) -> int:
        return next(size for size in self.batches if size >= sequences)

    def chunk_for(self, tokens: int) -> int:
        """The largest that is more than half full."""
        holding = next((size for size in self.chunks if size >= tokens), self.chunks[-1])
        return max((s for s in self.chunks if s <= holding and s < 2 * tokens), default=holding)


def sizes_for(
    request: Request,
    shares: list[list[Sequence]],
    steps: Steps,
    weights: list[jax.Array],
    max_positions: int,
    few_chunks: bool,
) -> Sizes:
    """`shares` has the sequences of each replica."""
    on_cpu, most = steps.replicas.platform == "cpu", max(map(len, shares))
    seats = min(most, _CPU_SEATS if on_cpu else _ACCELERATOR_SEATS)
    a_seat = _cache_bytes(steps, weights, request.cache_dtype, 0) if steps.is_recurrent else 0
    free = _free_bytes(steps)
    if a_seat:  # Recurrent states may take a third of the memory, with the spare seat's.
        seats = min(seats, max(_that_fit(steps, free // 2, a_seat) - 1, 1))
        free -= (seats + 1) * a_seat
    longest = max((s for share in shares for s in share), key=lambda sequence: sequence.end)
    least = min(_MIN_PAGES, pages_for(max_positions))
    # A large batch of short sequences should not pay for the minimum many times over.
    needed = _bucket(max(*(_pages_needed(share, seats) for share in shares), least * min(seats, 4)))
    if request.cache_tokens is None:
        a_page = _cache_bytes(steps, weights, request.cache_dtype, 1) - a_seat
        pages, bound = _that_fit(steps, free, a_page), "the free memory"
    else:
        pages, bound = pages_for(request.cache_tokens), "cache_tokens"
    if pages < pages_for(longest.end - 1):
        raise ValueError(
            f"{request.caller}: prompt {longest.number // request.samples} and its new tokens need "
            f"a cache of {longest.end - 1} tokens, but {bound} allows {pages * PAGE_SIZE}; ask for "
            "fewer new tokens, or raise cache_tokens"
        )

    shrinks = request.max_new_tokens >= _MIN_STEPS_TO_SHRINK or pages < needed or seats < most
    # Padding rows cost a CPU as much as real ones, and a GPU little until there are many.
    few = (4, 16) if seats > 128 else (1, 4, 16)  # Each size takes seconds to compile.
    rows = _powers(1, seats, 2) if on_cpu else (*few, *_powers(32, seats, 2))
    smaller = [size for size in rows if shrinks and size < seats]
    chunk = _CPU_CHUNK if on_cpu else _ACCELERATOR_CHUNK
    chunks = _powers(_MIN_CHUNK, chunk, 2)
    # The last few sequences of a large batch seldom have a prompt in common.
    sharing = min(max(seats, _MIN_SHARING), 2 * _MIN_SHARING)
    is_slow = on_cpu and sum(weight.nbytes for weight in weights) > _LARGE_ON_CPU
    return Sizes(
        pages=min(pages, needed),
        columns=_bucket(max(pages_for(longest.end), least)),
        batches=(*smaller, seats),
        chunks=(chunk // 8, chunk) if few_chunks else chunks,
        chunk_rows=min(seats, max(chunk // _TOKENS_A_ROW, 1)),
        steps_a_call=1 if is_slow else _STEPS_A_CALL,
        sharing_batch=sharing if not on_cpu and _share_much(request.sequences) else math.inf,
    )


def _share_much(sequences: list[Sequence]) -> bool:
    """Whether, halfway through, an eighth of the keys are in whole pieces of a neighbour's."""
    piece = CONSTANTS["attention_first_piece_keys"] // PAGE_SIZE
    # Pages have equal names only where all before them do.
    shared = sum(
        sum(map(operator.eq, a.page_names[piece - 1 :: piece], b.page_names[piece - 1 :: piece]))
        for a, b in itertools.pairwise(sequences)
    )
    return 16 * shared * piece * PAGE_SIZE >= sum(len(s.prompt) + s.end for s in sequences)


def _powers(first: int, limit: int, ratio: int) -> tuple[int, ...]:
    return (first, *_powers(first * ratio, limit, ratio)) if first <= limit else ()


def _bucket(size: int) -> int:
    """The next of 2, 3, 4, 6, 8, 12...: few shapes to compile, and at most a third is padding."""
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if size <= power * 3 // 4 else power


def _pages_needed(sequences: list[Sequence], seats: int) -> int:
    """For the largest that could run together. It changes little with the prompts' lengths."""
    own = [pages_for(sequence.end - len(sequence.prompt)) + 1 for sequence in sequences]
    prompts = {id(s.prompt): -(-pages_for(len(s.prompt)) // 4) * 4 for s in sequences}
    return sum(sorted(own)[-seats:]) + sum(sorted(prompts.values())[-seats:])


def _free_bytes(steps: Steps) -> int:
    devices: Any = steps.replicas.everywhere.addressable_devices
    reports = [device.memory_stats() for device in devices]
    if all(report and "bytes_limit" in report for report in reports):
        return min(report["bytes_limit"] - report["bytes_in_use"] for report in reports)
    # The host's memory, of which other programs may have half.
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // (2 * len(devices))


def _cache_bytes(steps: Steps, weights: list[jax.Array], dtype: Any, pages: int) -> int:
    """On one device, for so many pages and the spare seat alone."""
    key = dtype, pages, *((weight.shape, weight.dtype) for weight in weights)
    if key not in steps.cache_bytes:
        with jax.set_mesh(steps.replicas.mesh):
            caches = steps.start.eval_shape(weights, 0, pages, dtype).caches
        sizes = (math.prod(c.sharding.shard_shape(c.shape)) * c.dtype.itemsize for c in caches)
        steps.cache_bytes[key] = sum(sizes)
    return steps.cache_bytes[key]


def _that_fit(steps: Steps, free: int, each: int) -> int:
    """Rounding down leaves at least a quarter for the programs' temporaries."""
    return steps.replicas.least(_bucket(max(free, 0) // max(each, 1) + 1) // 2)
