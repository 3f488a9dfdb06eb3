"""The benchmark's checks and verdicts. Nothing here depends on a measured time."""

import json
import os
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bench import __main__ as command
from bench import (
    attention,
    cores,
    dsv4,
    harness,
    paged_attention,
    report,
    rope,
    sample,
    scaling,
    timing,
    workers,
)


def row(ours=jnp.negative, name="row", **options):
    options["peers"] = {"XLA": lambda x: -x, **options.get("peers", {})}
    return harness.Row(name, lambda: [jnp.arange(1.0, 9.0)], ours, **options)


@pytest.fixture(autouse=True)
def small_caches(monkeypatch):
    """Emptying real ones would take most of these tests' time. Some rows launch no kernel."""
    monkeypatch.setattr(timing, "on_gpu", lambda: False)
    monkeypatch.setattr(timing, "last_cache", lambda: ("L3", 2**18))


def measure(row, peers=None):
    return row.prepare(peers or harness.Peers())()


def broken(x):
    raise RuntimeError("no compiler")


def test_a_wrong_result_is_not_timed():
    with pytest.raises(AssertionError, match="off by 2"):
        measure(row(jnp.positive))


def test_a_broken_or_wrong_peer_costs_only_itself():
    foreign = {"NumPy": lambda x: partial(np.negative, np.array(x)), "broken": broken}
    peers = harness.Peers()
    result = measure(row(peers={"wrong": jnp.positive, "untraced": broken}, foreign=foreign), peers)
    assert list(result.peers) == ["XLA", "NumPy"]
    assert "no compiler" in peers.failed["broken"] and "no compiler" in peers.failed["untraced"]
    assert "off by 2" in peers.failed["wrong"]
    assert harness.faster_than("wrong", 1).seconds(result) is None


def test_a_baseline_is_timed_unchecked_and_peers_can_be_left_out():
    both = row(baselines={"other": jnp.positive})
    assert list(measure(both).baselines) == ["other"]
    alone = measure(both, harness.Peers(wanted=False))
    assert (alone.peers, alone.baselines, alone.error) == ({}, {}, None)


def test_a_rows_environment_holds_only_while_it_runs():
    seen = []

    def look(x):
        seen.append(os.environ.get("SETTING"))
        return partial(np.negative, np.array(x))

    measure(row(foreign={"look": look}, environment={"SETTING": "1"}))
    assert seen == ["1"] and "SETTING" not in os.environ


def test_every_gpu_call_follows_an_eviction_that_is_not_counted(monkeypatch):
    """The call has two kernels of one name, and a third that is named as the eviction is."""
    log, durations = [], iter([5, 1, 3])

    def launches(run):
        run()
        return log[::-1]

    def call():
        log.extend([("reduce", 10), ("b", next(durations)), ("b", 200)])

    monkeypatch.setattr(timing, "launches", launches)
    monkeypatch.setattr(timing, "evictor", lambda: lambda: log.append(("reduce", 91)))
    monkeypatch.setattr(timing, "eviction_kernels", lambda: [("reduce", 90)])
    assert timing.kernel_seconds(call, 3) == 213
    assert [name for name, _ in log] == ["reduce", "reduce", "b", "b"] * 3
    log.clear()
    with pytest.raises(RuntimeError, match="like calls"):
        timing.kernel_seconds(lambda: None, 3)


def small_rows():
    yield rope.to_cache_row(32)
    yield from (each for each in dsv4.rows() if "store" in each.name or "sparse" in each.name)
    yield paged_attention.decode_row("ragged", [16, 16, 48], None)
    yield paged_attention.few_queries_row(4, 32, None)
    yield attention.row("", attention.Case(1, 48, (8, 24, 16), dim=16, value_dim=16), None)


@pytest.mark.parametrize("small", list(small_rows()), ids=lambda small: small.name)
def test_plain_forms_compute_what_the_kernels_do(small):
    args = jax.jit(small.arguments)()
    ours = jax.jit(small.ours)(*args)
    plain = [peer for name, peer in small.peers.items() if name.startswith(("XLA", "cuDNN"))]
    assert max(harness.relative_error(jax.jit(peer)(*args), ours) for peer in plain) < 1e-2


def rows():
    """What the workers of the next test find in this module."""
    yield row(name="sound")
    yield row(name="hanging peer", foreign={"hangs": lambda x: time.sleep(1000)})
    yield row(lambda x: os._exit(1), name="crash")
    yield harness.SelfTimedRow("too large", out_of_memory, gigabytes=1)


def out_of_memory(_):
    raise RuntimeError("RESOURCE_EXHAUSTED")


@pytest.mark.large
def test_a_crash_or_a_hang_costs_only_its_cause():
    jobs = [workers.Job(__name__, each.name) for each in rows()]
    sound, hanging, crash, too_large = jobs
    assert len(list(workers.run_in_workers(jobs, 2, None, 10))) == 4
    assert list(sound.result.peers) == list(hanging.result.peers) == ["XLA"]
    assert hanging.failed_peers == {"hangs": "it took over 10 s"}
    assert crash.failure == "its process crashed"
    assert too_large.retried and "RESOURCE_EXHAUSTED" in too_large.failure


@pytest.mark.parametrize(
    ("size", "note"), [(100, "inputs fit L3"), (101, "inputs partly fit L3"), (201, None)]
)
def test_cached_inputs_are_named(monkeypatch, size, note):
    monkeypatch.setattr(timing, "last_cache", lambda: ("L3", 100))
    assert harness.Result("row", 1, {}, 1, 0, inputs=size).record().get("cached") == note


def test_a_draw_outside_the_filter_is_an_error():
    logits = jnp.log(jnp.array([[0.5, 0.3, 0.15, 0.05]]))
    errors = [float(sample.outside(0, jnp.array([i]), None, logits)) for i in range(4)]
    np.testing.assert_allclose(errors, [0, 0, 0, 0.05], atol=1e-6)
    assert sample.outside(2, jnp.array([2]), None, logits) == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("work", "time", "memory", "met"),
    [(10, 11, 10, True), (10, 15, 10, False), (100, 90, 10, True), (100, 90, 100, False)],
)
def test_growth_verdict(work, time, memory, met):
    sizes = [2**24, 2**24 * memory]
    assert scaling.Growth("row", work, [1, time], sizes, sizes).record()["met"] == met


@pytest.mark.parametrize(
    ("against", "met"),
    [
        ({"ceiling": "copy", "ceiling_gains": [1, 2.5]}, True),
        ({"ceiling": "copy", "ceiling_gains": [1, 4]}, False),
        ({"busy": [1, 1]}, True),
        ({"busy": [1, 2]}, False),
        ({"llama_cpp": [1.1, 0.6]}, True),
        ({"llama_cpp": [1.1, 0.4]}, False),
        ({}, None),
    ],
)
def test_cores_verdict(against, met):
    assert cores.Speedup("row", [1, 4], [1, 0.5], **against).record()["met"] is met


def test_a_large_case_must_repeat_the_small_one():
    assert scaling.prepare("row", partial(scaling.paged, 1, 32, "context"))().peak[1] > 0
    with pytest.raises(AssertionError, match="at 10 times"):
        scaling.prepare("row", lambda factor: (jnp.negative, [jnp.full(8, 1.0 * factor)]))()


def test_results_are_added_to_their_own_machines_file(monkeypatch, tmp_path, capsys):
    result = harness.Result("first", 2.5e-4, {"a": 9e-4, "b": 3e-4}, 64, 0)
    listed = [harness.SelfTimedRow("first", lambda _: lambda: result), row(jnp.positive, "second")]
    monkeypatch.setattr(workers, "rows_of", lambda _: {each.name: each for each in listed})
    saved = tmp_path / "results.json"
    assert command.main(["sample", "-k", "second", "--json", str(saved)]) == 1
    assert command.main(["sample", "-k", "first", "--json", str(saved)]) == 0
    good, bad = json.loads(saved.read_bytes())["rows"]
    assert good["speedups"]["b"] == pytest.approx(1.2)
    assert "off by 2" in bad["failed"]

    before = saved.read_bytes()
    monkeypatch.setattr(timing, "device_name", lambda: "another device")
    with pytest.raises(SystemExit):
        command.main(["sample", "--json", str(saved)])
    assert "name another file" in capsys.readouterr().err and saved.read_bytes() == before


def test_every_row_can_be_listed(capsys):
    assert command.main(["--list"]) == 0
    names = capsys.readouterr().out.splitlines()
    assert len(set(names)) == len(names) > 50


def test_the_manual_s_figures_are_those_of_the_results():
    """If this fails, run `python -m bench.report`."""
    for path, text in report.files(report.load()).items():
        assert path.read_text("utf-8") == text, path.name
