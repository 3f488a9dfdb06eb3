"""The whole-model benchmarks run, and their plain JAX peer is the same model."""

import dataclasses

import pytest

from bench import model, training

TINY = dataclasses.replace(
    model.QWEN3_8B,
    vocab_size=512,
    features=256,
    hidden_features=256,
    num_layers=1,
    num_heads=4,
    num_kv_heads=2,
    head_dim=64,
    max_positions=256,
)

pytestmark = pytest.mark.large


@pytest.mark.parametrize(
    ("qtype", "phase"), [("bf16", "decode"), ("Q4_K", "decode"), ("Q8_0", "prefill")]
)
def test_generation(qtype, phase):
    assert model.measure("tiny", TINY, qtype, phase, 2, 64).error < 0.02


def test_training():
    assert training.measure("tiny", TINY, 2, 64).error < 0.01
