"""The host's loop, which keeps the devices busy with the calls that the schedulers plan."""

import collections
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import tqdm.auto

from jaxkernels.models._decoder import Decoder
from jaxkernels.models._engine.request import Request
from jaxkernels.models._engine.scheduler import NO_TOKEN, Rows, Scheduler, Sequence
from jaxkernels.models._engine.sizes import sizes_for
from jaxkernels.models._engine.steps import Batch, Drawn, steps_for
from jaxkernels.nnx._attention import warn_if_fp8_is_too_coarse

_MIN_STOP_IDS = 8

Call = tuple[list[Rows], Drawn]  # each replica's rows, and results that may not be there yet


def run(model: Decoder, request: Request, for_training: bool = False) -> Iterator[None]:
    """Fills in the request's sequences, and yields after each call. Errors come at once.

    `for_training` records log-probs, and compiles at once all that a later call could need.
    """
    if all(sequence.is_done for sequence in request.sequences):
        return iter(())
    warn_if_fp8_is_too_coarse(model, request.cache_dtype)
    return _Runner(model, request, for_training).calls()


class _Runner:
    def __init__(self, model: Decoder, request: Request, for_training: bool):
        self.request, self.for_training = request, for_training
        self.steps, self.weights = steps_for(model)
        self.replicas = self.steps.replicas
        sequences = [sequence for sequence in request.sequences if not sequence.is_done]
        if self.steps.is_recurrent:  # Another prompt's pages would come without its states.
            for sequence in sequences:
                sequence.page_names = []
        edges = [len(sequences) * i // self.replicas.count for i in range(self.replicas.count + 1)]
        self.shares = [sequences[start:end] for start, end in itertools.pairwise(edges)]
        self.sizes = sizes_for(
            request, self.shares, self.steps, self.weights, model.config.max_positions, for_training
        )
        self.copies = request.samples > 1 and self.steps.can_copy_pages

        # By sequence, with a last entry for rows that draw nothing.
        self.starts = np.array([*(len(s.prompt) for s in request.sequences), 0], np.int32)
        self.ends = np.array([*(s.end for s in request.sequences), 0], np.int32)
        self.stop_ids = np.full(max(len(request.stop_ids), _MIN_STOP_IDS), NO_TOKEN, np.int32)
        self.stop_ids[: len(request.stop_ids)] = sorted(request.stop_ids)
        self.sent: dict[int, tuple[np.ndarray, jax.Array]] = {}

    def calls(self) -> Iterator[None]:
        sizes, request = self.sizes, self.request
        self.state = self._call(
            self.steps.start, sizes.batches[-1], sizes.pages, request.cache_dtype
        )
        if self.for_training:
            self._warm_up()
        self.schedulers = list(map(self._scheduler, self.shares))
        # A call is queued behind the one being read, so an accelerator never waits for the host.
        # A CPU may run it at once, which would only hold back the tokens before it.
        depth = 1 if self.replicas.platform == "cpu" else 2
        in_flight: collections.deque[Call] = collections.deque()
        total, has_drawn = sum(map(len, self.shares)), False
        with tqdm.auto.tqdm(total=total, unit="sequence", disable=not request.progress) as bar:
            while True:
                # The first token should not wait until decoding has been compiled.
                while len(in_flight) < depth and (call := self._plan(has_drawn or not in_flight)):
                    in_flight.append(call)
                if not in_flight:
                    return
                rows, drawn = in_flight.popleft()
                has_drawn = True
                bar.update(self._record(rows, drawn))
                yield

    def _scheduler(self, sequences: list[Sequence]) -> Scheduler:
        return Scheduler(sequences, self.sizes.pages, self.sizes.batches[-1], self.sizes.columns)

    def _warm_up(self) -> None:
        request = self.request
        key = self.sizes, request.cache_dtype, not request.sampling, self.copies, len(self.stop_ids)
        if key not in self.steps.warmed_up:
            self.schedulers = [self._scheduler([]) for _ in self.shares]
            for size in self.sizes.chunks:
                self._prefill(size)
            for size in self.sizes.batches:
                self._decode(size)
            self.steps.warmed_up.add(key)

    def _plan(self, may_decode: bool) -> Call | None:
        """Starts the next call, unless that depends on results that have not been read."""
        sizes = self.sizes
        for scheduler in self.schedulers:
            scheduler.admit(sizes.chunk_rows if self.copies else 1)
        if backlog := max(scheduler.backlog(sizes.chunk_rows) for scheduler in self.schedulers):
            return self._prefill(sizes.chunk_for(backlog))
        if not may_decode or not any(scheduler.running for scheduler in self.schedulers):
            return None
        for scheduler in self.schedulers:
            scheduler.grow(sizes.steps_a_call)
        return self._decode(sizes.batch_for(max(len(s.running) for s in self.schedulers)))

    def _prefill(self, size: int) -> Call:
        planned = [scheduler.prefill(size, self.sizes.chunk_rows) for scheduler in self.schedulers]
        rows, chunks = zip(*planned, strict=True)
        if not self.copies:
            chunks = tuple(chunk._replace(sources=None, copies=None) for chunk in chunks)
        if not self.steps.is_recurrent:
            chunks = tuple(chunk._replace(seats=None) for chunk in chunks)
        chunk = jax.tree.map(lambda *parts: self.replicas.put(np.concatenate(parts)), *chunks)
        call = self._dispatch(self.steps.prefill, list(rows), chunk)
        if self.copies:
            self.state = self._call(
                self.steps.copy, self.state, chunk._replace(tokens=None, positions=None, slots=None)
            )
        return call

    def _decode(self, size: int) -> Call:
        count = self.sizes.steps_a_call
        rows = [scheduler.decode(count, size) for scheduler in self.schedulers]
        return self._dispatch(
            self.steps.decode, rows, count=count, shares=size >= self.sizes.sharing_batch
        )

    def _dispatch(self, program: Any, rows: list[Rows], *arrays: Any, **options: Any) -> Call:
        numbers = np.full((len(rows), len(rows[0].seats)), -1)
        for own, (drawing, *_) in zip(numbers, rows, strict=True):
            own[: len(drawing)] = [-1 if s is None else s.number for s in drawing]
        batch = Batch(
            np.concatenate([own.seats for own in rows]),
            np.concatenate([own.block_tables for own in rows]),
            self.starts[numbers.ravel()],
            self.ends[numbers.ravel()],
            jax.tree.map(lambda values: values[numbers.ravel()], self.request.sampling),
            np.tile(self.stop_ids, len(rows)),
        )
        self.state, drawn = self._call(
            program, self.state, self._send(batch), *arrays, scores=self.for_training, **options
        )
        for values in jax.tree.leaves(drawn):
            values.copy_to_host_async()
        return rows, drawn

    def _send(self, batch: Batch) -> Batch:
        """Only what has changed since the last call is sent to the devices again."""
        leaves, tree = jax.tree.flatten(batch)
        for i, leaf in enumerate(leaves):
            if i not in self.sent or not np.array_equal(self.sent[i][0], leaf):
                self.sent[i] = leaf, self.replicas.put(leaf)
        return jax.tree.unflatten(tree, [array for _, array in self.sent.values()])

    def _call(self, program: Any, *args: Any, **options: Any) -> Any:
        # The model's own mesh, or none, whatever the caller has set. Never across a yield, where
        # the caller would inherit it.
        with jax.set_mesh(self.replicas.mesh):
            return program(self.weights, *args, **options)

    def _record(self, rows: list[Rows], drawn: Drawn) -> int:
        """Returns how many sequences the call ended."""
        open_ones = [s for own in rows for s in own.drawing if s is not None and not s.is_done]
        parts = (
            [None] * len(rows) if values is None else np.split(np.asarray(values), len(rows))
            for values in drawn
        )
        for scheduler, own, ids, logprobs in zip(self.schedulers, rows, *parts, strict=True):
            scheduler.record(own, ids, logprobs, self.request.stop_ids)
        return sum(sequence.is_done for sequence in open_ones)
