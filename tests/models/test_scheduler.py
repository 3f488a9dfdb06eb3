"""The scheduler, with no device: a model whose next token is a hash of all that it reads."""

import collections
import zlib

import numpy as np
import pytest

from jaxkernels.models._engine.pages import PAGE_SIZE, name_pages, pages_for
from jaxkernels.models._engine.scheduler import NO_TOKEN, Scheduler, Sequence

STOP = 0


def next_token(context, number):
    return zlib.crc32(np.int32([number, *context]).tobytes()) % 40


def alone(sequence):
    ids = []
    while len(sequence.prompt) + len(ids) < sequence.end and STOP not in ids:
        ids.append(next_token([*sequence.prompt, *ids], sequence.number))
    return ids


class Device:
    """Runs calls as `Steps` does. A slot holds a hash of its token and of all before it."""

    def __init__(self, pages, seats):
        self.tokens, self.history = np.full((2, pages * PAGE_SIZE), -7)
        self.newest = [(NO_TOKEN, 0)] * (seats + 1)
        self.prefilled = self.logit_rows = 0

    def read(self, table, length):
        at = np.arange(length)
        assert (table[at // PAGE_SIZE] >= 0).all()
        return table[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE

    def write(self, table, position, token):
        slots = self.read(table, position + 1)
        self.tokens[slots[-1]] = token
        self.history[slots[-1]] = zlib.crc32(self.tokens[slots].tobytes())
        return slots[-1]

    def draw(self, sequence, seat, table, length):
        slots = self.read(table, length)
        assert self.history[slots[-1]] == zlib.crc32(self.tokens[slots].tobytes())
        token = next_token(self.tokens[slots], sequence.number)
        self.newest[seat] = (
            NO_TOKEN if token == STOP or length + 1 == sequence.end else token,
            length,
        )
        return token

    def prefill(self, rows, chunk):
        for row, table in enumerate(rows.block_tables):
            for i in range(*chunk.query_starts[row : row + 2]):
                assert chunk.slots[i] == self.write(table, chunk.positions[i], chunk.tokens[i])
        assert (chunk.slots[chunk.query_starts[-1] :] == -1).all()
        self.prefilled += chunk.query_starts[-1]
        self.logit_rows += len(rows.seats)
        for source, target in chunk.copies[chunk.copies[:, 1] >= 0]:
            for array in (self.tokens, self.history):
                array.reshape(-1, PAGE_SIZE)[target] = array.reshape(-1, PAGE_SIZE)[source]
        ids = np.full((1, len(rows.seats)), 99)
        for row, (sequence, source) in enumerate(zip(rows.drawing, chunk.sources, strict=False)):
            if sequence:
                table, length = rows.block_tables[source], chunk.context_lens[source]
                ids[0, row] = self.draw(sequence, rows.seats[row], table, length)
        return ids

    def decode(self, rows, steps):
        ids = np.full((steps, len(rows.seats)), NO_TOKEN)
        for step, row in np.ndindex(ids.shape):
            (token, position), table = self.newest[rows.seats[row]], rows.block_tables[row]
            if token != NO_TOKEN:
                self.write(table, position, token)
                ids[step, row] = self.draw(rows.drawing[row], rows.seats[row], table, position + 1)
        return ids


def run(sequences, pages, seats, *, chunk=32, rows=8, steps=4, depth=2):
    scheduler = Scheduler(sequences, pages, seats, pages_for(max(s.end for s in sequences)))
    device, in_flight = Device(pages, seats), collections.deque()
    while True:
        while len(in_flight) < depth:
            scheduler.admit(rows)
            if scheduler.backlog(rows):
                planned = scheduler.prefill(chunk, rows)
                in_flight.append((planned[0], device.prefill(*planned)))
            elif scheduler.running:
                scheduler.grow(steps)
                planned = scheduler.decode(steps, seats)
                in_flight.append((planned, device.decode(planned, steps)))
            else:
                break
        if not in_flight:
            assert scheduler.pool.available == pages and not scheduler.waiting
            return device
        planned, ids = in_flight.popleft()
        scheduler.record(planned, ids, -ids, {STOP})


def sequences_of(prompts, samples, new_tokens):
    prompts = [np.asarray(prompt, np.int32) for prompt in prompts]
    limits = np.broadcast_to(new_tokens, len(prompts)).tolist()
    return [
        Sequence(i * samples + sample, prompt, names, len(prompt) + limits[i])
        for i, (prompt, names) in enumerate(zip(prompts, name_pages(prompts), strict=True))
        for sample in range(samples)
    ]


@pytest.mark.parametrize("seed", range(60))
def test_any_cache_order_and_mix_gives_what_each_prompt_gives_alone(seed):
    rng = np.random.default_rng(seed)
    stems = rng.integers(1, 3, (2, 70))
    prompts = [
        [
            *stems[rng.integers(2), : rng.choice([0, 15, 16, 32, 37, 63])],
            *rng.integers(1, 3, rng.choice([1, 1, 16, 20])),
        ]
        for _ in range(rng.integers(1, 9))
    ]
    sequences = sequences_of(prompts, rng.integers(1, 6), rng.choice([1, 2, 17, 60], len(prompts)))
    pages = max(pages_for(s.end - 1) for s in sequences) + rng.choice([0, 1, 4, 12, 200])
    options = {name: rng.choice([1, 2, 4, 7]) for name in ("rows", "steps", "depth")}
    run(sequences, pages, rng.choice([1, 3, 50]), chunk=rng.choice([5, 16, 64]), **options)
    for sequence in sequences:
        assert sequence.ids == alone(sequence) == [-value for value in sequence.logprobs]
        assert sequence.is_done and sequence.stopped == (STOP in sequence.ids)


def test_samples_and_common_starts_are_prefilled_once():
    start = list(range(1, 49))
    sequences = sequences_of([[*start, 1, 2, 3], [*start, *[5] * 16], [*start[:20], 9]], 8, 2)
    # Three pages are common, and each sample has one page of its own.
    assert run(sequences, 3 + 1 + 24 * 2, 24).prefilled == 51 + 16 + 5


def test_a_prompt_stays_in_the_cache_for_samples_that_wait():
    assert run(sequences_of([range(1, 36)], 6, 9), 3, 6).prefilled == 35 + 5 * 3


def test_logits_are_computed_in_proportion_to_the_prompts():
    def rows_of_logits(count):
        prompts = np.arange(count * 32).reshape(count, 32)
        return run(sequences_of(prompts, 1, 1), 64, 16, chunk=128).logit_rows

    assert rows_of_logits(320) == 10 * rows_of_logits(32)
