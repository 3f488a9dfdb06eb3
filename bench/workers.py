"""Runs rows, in this process or in several.

Compiling takes most of the time, so workers do that at once. Then they take turns: while one times
its rows, the others wait. A crash or a hang costs the peer or the row that caused it, and new
workers take up the rows that were lost with it, and those that ran out of memory.
"""

import collections
import functools
import importlib
import multiprocessing
import traceback
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

import jax

from bench.harness import Peers, Row, SelfTimedRow, summary

_MOST_LOSSES = 2  # After it has cost so many workers, a peer other than XLA is left out.


@functools.cache
def rows_of(module: str) -> dict[str, Row | SelfTimedRow]:
    return {row.name: row for row in getattr(importlib.import_module(module), "rows", list)()}


@dataclass
class Job:
    module: str
    name: str
    with_peers: bool = True
    failed_peers: dict[str, str] = field(default_factory=dict)
    failure: str | None = None
    result: Any = None
    retried: bool = False

    def ran_out_of_memory(self) -> bool:
        return any("RESOURCE_EXHAUSTED" in str(why) for why in (self.failure, self.failed_peers))

    @property
    def row(self) -> Row | SelfTimedRow:
        return rows_of(self.module)[self.name]


def _peers_of(row: Row | SelfTimedRow) -> set[str]:
    return {*row.peers, *row.foreign} - {"XLA"} if isinstance(row, Row) else set()


def _gigabytes(job: Job) -> float:
    return getattr(job.row, "gigabytes", 0)


def _stages(job: Job, announce: Callable[[str | None], None]) -> Iterator[Job]:
    """Yields the job when it is compiled and when it is timed, or once it has failed."""
    try:
        with warnings.catch_warnings():  # It would time the references.
            warnings.filterwarnings("error", "jaxkernels is using plain")
            measure = job.row.prepare(Peers(job.with_peers, job.failed_peers, announce))
        yield job
        job.result = measure()
    except Exception as error:
        traceback.print_exc()
        job.failure = summary(error)
    yield job


def run_here(jobs: list[Job]) -> Iterator[Job]:
    for job in jobs:
        *_, finished = _stages(job, lambda name: None)
        yield finished


def _serve(pipe: Connection) -> None:
    """Takes each job that it is sent one stage further."""

    def send(message: Any) -> None:
        try:
            jax.device_put(0).item()
        except Exception:  # After a kernel's fault, nothing more can run in this process.
            raise SystemExit(traceback.format_exc()) from None
        pipe.send(message)

    started: dict[str, tuple[Job, Iterator[Job]]] = {}
    while True:
        sent = pipe.recv()
        job, stages = started.setdefault(sent.name, (sent, _stages(sent, send)))
        job.failed_peers.update(sent.failed_peers)
        send(next(stages))


class _Worker:
    def __init__(self, losses: collections.Counter[str]):
        self.losses = losses  # of workers, by the peer that was running
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=[theirs], daemon=True)
        self.process.start()
        theirs.close()
        self.jobs: list[Job] = []

    def advance(self, job: Job, timeout: float | None) -> bool:
        """Whether the worker lived through the job's next stage."""
        running = None
        for peer, count in list(self.losses.items()):
            if count >= _MOST_LOSSES and peer in _peers_of(job.row):
                job.failed_peers.setdefault(peer, "it crashed or hung in other rows")
        try:
            self.pipe.send(job)
            while self.pipe.poll(timeout):
                if isinstance(message := self.pipe.recv(), Job):
                    vars(job).update(vars(message))
                    return True
                running = message
            why = f"it took over {timeout:g} s"
        except (EOFError, OSError):
            why = "its process crashed"
        self.stop()
        if running:
            job.failed_peers[running] = why
            self.losses[running] += 1
        else:
            job.failure = why
        return False

    def compile(self, waiting: collections.deque[Job], timeout: float | None) -> None:
        while self.process.is_alive():
            try:
                self.jobs.append(waiting.popleft())
            except IndexError:
                return
            self.advance(self.jobs[-1], timeout)

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


def run_in_workers(
    jobs: list[Job], count: int, compile_timeout: float | None, run_timeout: float | None
) -> Iterator[Job]:
    """The timeouts are in seconds, for one contender."""
    # A worker keeps the device's memory until it ends, so ops and whole models are not compiled
    # together, and the largest models take the last turns.
    jobs, losses = sorted(jobs, key=_gigabytes, reverse=True), collections.Counter[str]()
    for whole_models in (False, True):
        waiting = collections.deque(job for job in jobs if bool(_gigabytes(job)) == whole_models)
        while waiting:
            workers = [_Worker(losses) for _ in range(min(count, len(waiting)))]
            with ThreadPoolExecutor(len(workers)) as threads:
                list(threads.map(lambda w, left=waiting: w.compile(left, compile_timeout), workers))
            for worker in sorted(workers, key=lambda w: max(map(_gigabytes, w.jobs), default=0)):
                for job in worker.jobs:
                    if not job.failure and worker.process.is_alive():
                        worker.advance(job, run_timeout)
                    if job.ran_out_of_memory() and not job.retried:
                        job.failure, job.result, job.failed_peers = None, None, {}
                        job.retried = True
                    if job.failure or job.result:
                        yield job
                    else:
                        waiting.append(job)
                worker.stop()
