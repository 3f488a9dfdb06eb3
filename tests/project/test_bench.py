"""The benchmark's checks and verdicts. Nothing here depends on a measured time."""

import json
from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest

from bench import __main__ as command
from bench import cores, harness, sample, scaling, timing


def row(ours=jnp.negative, **options):
    options["peers"] = {"XLA": lambda x: -x, **options.get("peers", {})}
    return harness.Row("row", lambda: [jnp.arange(1.0, 9.0)], ours, **options)


def broken(x):
    raise RuntimeError("no compiler")


def test_a_wrong_result_is_not_timed():
    with pytest.raises(AssertionError, match="off by 2"):
        harness.measure(row(jnp.positive))


def test_a_broken_or_wrong_peer_costs_only_itself():
    foreign = {"NumPy": lambda x: partial(np.negative, np.array(x)), "broken": broken}
    target = harness.faster_than("wrong", 1)
    options = {"foreign": foreign, "target": target, "wall_clock": True}  # NumPy has no kernel.
    result = harness.measure(row(peers={"wrong": jnp.positive}, **options))
    assert list(result.peers) == ["XLA", "NumPy"]
    assert "no compiler" in result.failed_peers["broken"]
    assert "off by 2" in result.failed_peers["wrong"]
    assert result.target is None
    assert "broken failed" in str(result)


@pytest.mark.parametrize(
    ("size", "note"), [(100, "inputs fit L3"), (101, "inputs partly fit L3"), (201, None)]
)
def test_cached_inputs_are_named(monkeypatch, size, note):
    monkeypatch.setattr(timing, "last_cache", lambda: ("L3", 100))
    assert harness.Result("row", 1, {}, 1, 0, inputs=size).record()["cached"] == note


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
    assert scaling.measure("row", partial(scaling.paged, 1, 32, "context")).peak[1] > 0
    with pytest.raises(AssertionError, match="at 10 times"):
        scaling.measure("row", lambda factor: (jnp.negative, [jnp.full(8, 1.0 * factor)]))


def test_saved_results_are_charted(monkeypatch, tmp_path):
    pytest.importorskip("matplotlib")
    result = harness.Result("decode 64×4096 heads_first", 2.5e-4, {"a": 9e-4, "b": 3e-4}, 2e-4, 0)
    rows = [harness.SelfTimedRow(result.name, lambda: result), row(jnp.positive)]
    monkeypatch.setattr(sample, "rows", lambda: rows)
    saved, drawn = tmp_path / "results.json", tmp_path / "speed.svg"
    assert command.main(["sample", "--json", str(saved)]) == 1
    good, bad = json.loads(saved.read_bytes())["rows"]
    assert good["speedups"]["b"] == pytest.approx(1.2)
    assert "off by 2" in bad["failed"]
    assert command.main(["--load", str(saved), "--chart", str(drawn)]) == 0
    assert "300 µs, b" in drawn.read_text("utf-8")
