"""Decides which sequences each call runs, and on which pages. It needs no device.

Calls run in the order in which they are planned, and may be planned before the results of earlier
ones are in. So a page or a seat can be given away as soon as its last call is planned.
"""

import collections
import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxkernels.models._engine.pages import PAGE_SIZE, PagePool, pages_for

NO_TOKEN = -1


@dataclasses.dataclass(eq=False)
class Sequence:
    number: int
    prompt: np.ndarray  # The samples of a prompt hold the same object.
    page_names: list[int]
    end: int  # the length at which it ends, if no stop token comes first
    ids: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    stopped: bool = False
    # These two count what the calls that are planned will do.
    drawn: int = 0
    cached: int = 0
    pages: list[int] = dataclasses.field(default_factory=list)
    seat: int | None = None  # its place in the device's state, while it runs

    @property
    def length(self) -> int:
        return len(self.prompt) + self.drawn

    @property
    def is_done(self) -> bool:
        return self.stopped or len(self.prompt) + len(self.ids) == self.end

    @property
    def may_grow(self) -> bool:
        """Whether it may need another page. The last token is never cached."""
        return len(self.pages) < pages_for(self.end - 1)


class Rows(NamedTuple):
    """The sequences of a call. Padding, and a row that draws no token, has the spare seat."""

    drawing: list[Sequence | None]
    seats: np.ndarray
    block_tables: np.ndarray


class Chunk(NamedTuple):
    """Tokens to prefill, laid end to end. A row with none of its own draws from the logits of its
    source, and gets a copy of that row's last page and of its recurrent states."""

    tokens: Any
    positions: Any
    slots: Any
    query_starts: Any
    context_lens: Any
    sources: Any
    copies: Any  # [rows, 2]: a page to read and one to write, or −1
    seats: Any  # of all its rows, whether or not they draw


class Scheduler:
    """Sequences start in order. When pages run out, the newest gives up its own, and waits."""

    def __init__(self, sequences: Iterable[Sequence], pages: int, seats: int, columns: int):
        self.pool = PagePool(pages)
        self.waiting = collections.deque(sequences)
        self.running: dict[Sequence, None] = {}  # the oldest first
        # Each is a sequence to prefill, then other samples of its prompt that start with it.
        self.starting: collections.deque[list[Sequence]] = collections.deque()
        self._spare_seat = seats
        self._free_seats = list(range(seats))[::-1]
        self._tables = np.full((seats + 1, columns), -1, np.int32)

    def admit(self, largest_group: int) -> None:
        """Gives waiting sequences a seat and the pages for their tokens, while there are any."""
        reserved = None  # a page for each that runs, lest it push a new one out at once
        while self.waiting and self._free_seats:
            sequence = self.waiting[0]
            if sequence.is_done:
                self.waiting.popleft()
                continue
            if sequence.drawn > len(sequence.ids):  # Its last tokens are still on the device.
                return
            group = self.starting[-1] if self.starting else []
            joins = 0 < len(group) < largest_group and group[0].prompt is sequence.prompt
            joins = joins and not (sequence.drawn or group[0].drawn)
            if joins:
                shared = group[0].pages[: sequence.length // PAGE_SIZE]
            else:  # It needs the logits of its last token, and so must compute that page.
                shared = self.pool.find(sequence.page_names[: (sequence.length - 1) // PAGE_SIZE])
            count = pages_for(sequence.length)
            if reserved is None:
                reserved = sum(other.may_grow for other in self.running)
            reserved += count < pages_for(sequence.end - 1)
            if count - len(shared) + self.pool.count_idle(shared) + reserved > self.pool.available:
                return

            self.running[self.waiting.popleft()] = None
            sequence.seat, sequence.cached = self._free_seats.pop(), len(shared) * PAGE_SIZE
            self.pool.share(shared)
            names = dict(enumerate(sequence.page_names))
            self._extend(sequence, shared)
            self._extend(
                sequence, [self.pool.take(names.get(i)) for i in range(len(shared), count)]
            )
            if joins:
                group.append(sequence)
            else:
                self.starting.append([sequence])

    def backlog(self, rows: int) -> int:
        """The tokens that a chunk with this many rows could take."""
        tokens = 0
        for group in self.starting:
            if (rows := rows - len(group)) < 0:
                break
            tokens += group[0].length - group[0].cached
        return tokens

    def prefill(self, size: int, rows: int) -> tuple[Rows, Chunk]:
        tokens, positions, slots = np.full((3, size), [[0], [0], [-1]], np.int32)
        counts, lengths = np.zeros((2, rows), np.int32)
        sources, copies = np.arange(rows, dtype=np.int32), np.full((rows, 2), -1, np.int32)
        members: list[Sequence] = []
        used = 0
        while self.starting and used < size and len(members) + len(self.starting[0]) <= rows:
            first, *others = self.starting[0]
            at = np.arange(first.cached, min(first.length, first.cached + size - used))
            span, row = slice(used, used + len(at)), len(members)
            tokens[span], positions[span] = np.append(first.prompt, first.ids)[at], at
            slots[span] = self._tables[first.seat, at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE
            first.cached += len(at)
            counts[row], lengths[row], used = len(at), first.cached, span.stop
            members.append(first)
            if first.cached < first.length:
                break
            self.starting.popleft()
            for other in others:
                other.cached, sources[len(members)] = first.cached, row
                if first.cached % PAGE_SIZE:
                    copies[len(members)] = first.pages[-1], other.pages[-1]
                members.append(other)
        starts = np.append(0, np.cumsum(counts)).astype(np.int32)
        chunk = Chunk(
            tokens, positions, slots, starts, lengths, sources, copies, self._seats(members, rows)
        )
        return self._rows(members, rows, [int(s.cached == s.length) for s in members]), chunk

    def grow(self, steps: int) -> None:
        """Gives the running sequences the pages for so many more steps."""
        for sequence in list(self.running):
            wanted = pages_for(min(sequence.cached + steps, sequence.end - 1))
            while sequence.seat is not None and len(sequence.pages) < wanted:
                if self.pool.available:
                    self._extend(sequence, [self.pool.take()])
                else:
                    newest = next(reversed(self.running))
                    self._release(newest)
                    self.waiting.appendleft(newest)

    def decode(self, steps: int, rows: int) -> Rows:
        members = list(self.running)
        counts = [min(steps, sequence.end - sequence.length) for sequence in members]
        for sequence, count in zip(members, counts, strict=True):
            sequence.cached += count
        return self._rows(members, rows, counts)

    def record(
        self, rows: Rows, ids: np.ndarray, logprobs: np.ndarray | None, stop_ids: set[int]
    ) -> None:
        """Takes a call's results, `[steps, rows]`, with NO_TOKEN once a sequence has ended."""
        scores = [[]] * len(rows.seats) if logprobs is None else logprobs.T.tolist()
        for sequence, new, own in zip(rows.drawing, ids.T.tolist(), scores, strict=False):
            if sequence is None or new[0] == NO_TOKEN:
                continue
            count = len(new) - new.count(NO_TOKEN)
            sequence.ids += new[:count]
            sequence.logprobs += own[:count]
            sequence.stopped = sequence.ids[-1] in stop_ids
            if sequence.stopped and sequence.seat is not None:
                self._release(sequence)

    def _seats(self, members: list[Sequence], rows: int) -> np.ndarray:
        seats = np.full(rows, self._spare_seat, np.int32)
        seats[: len(members)] = np.array([sequence.seat for sequence in members], np.int32)
        return seats

    def _rows(self, members: list[Sequence], rows: int, draws: list[int]) -> Rows:
        seats = self._seats(members, rows)
        tables = self._tables[seats]
        for row, (sequence, count) in enumerate(zip(members, draws, strict=True)):
            sequence.drawn += count
            if not count:
                seats[row] = self._spare_seat
            if sequence.length == sequence.end:
                self._release(sequence)
        return Rows([s if n else None for s, n in zip(members, draws, strict=True)], seats, tables)

    def _extend(self, sequence: Sequence, pages: list[int]) -> None:
        self._tables[sequence.seat, len(sequence.pages) :][: len(pages)] = pages
        sequence.pages += pages

    def _release(self, sequence: Sequence) -> None:
        assert sequence.seat is not None
        self.pool.release(sequence.pages)
        self._tables[sequence.seat] = -1
        self._free_seats.append(sequence.seat)
        del self.running[sequence]
        sequence.pages, sequence.seat = [], None
