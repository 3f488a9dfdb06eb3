"""The whole-model benchmarks run, and their plain JAX peer is the same model."""

import dataclasses

import jax
import pytest

from bench import fuse, launches, model, timing, training
from bench.harness import Peers

TINY = dataclasses.replace(
    model.QWEN3_8B,
    vocab_size=512,
    features=256,
    hidden_features=256,
    num_layers=2,
    num_heads=4,
    num_kv_heads=2,
    head_dim=64,
    max_positions=256,
)

pytestmark = pytest.mark.large


def measure(prepare, *case):
    """The stand-in must have compiled all the large programs."""
    peers, compiled = Peers(), []
    run = prepare("tiny", TINY, *case, peers)

    def listen(event, _, fun_name="", **__):
        if event.endswith("backend_compile_duration"):
            compiled.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        result = run()
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not peers.failed
    assert not [name for name in compiled if "prefill" in name or "decode" in name]
    return result


@pytest.mark.parametrize(
    ("qtype", "phase"), [("bf16", "decode"), ("Q4_K", "decode"), ("Q8_0", "prefill")]
)
def test_generation(qtype, phase):
    assert measure(model.prepare, qtype, phase, 2, 64).error < 0.02


def test_a_loop_of_ones_own():
    result = measure(fuse.prepare, 64)
    assert result.error == 0 and list(result.baselines) == ["generate", "unfused"]


@pytest.mark.parametrize("segments", [(64,), (40, 24)])
def test_training(segments):
    assert measure(training.prepare, 2, segments, None).error < 0.01


def test_launches_are_shared_out_between_layers_and_steps(monkeypatch):
    """This stands in for a GPU that launches 7 kernels a layer and 5 a step."""

    def kernels(generate):
        steps = len(generate()[0]) - 1
        return [None] * (100 + steps * (7 * generate.args[0].config.num_layers + 5))

    monkeypatch.setattr(timing, "launches", kernels)
    counted = launches.prepare("tiny", TINY, "bf16", 1, 64, Peers())()
    assert (counted.a_layer, counted.others) == (7, 5)
