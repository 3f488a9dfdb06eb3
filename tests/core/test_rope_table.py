"""rope_table, and the rotations, against results recorded by data/record_rope.py."""

import json
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkernels as jk
from tests.support import assert_rows_close, assert_same_bits, f64

RECORDED = dict(np.load(Path(__file__).parent / "data" / "rope.npz"))
SCALINGS = json.loads(str(RECORDED["scalings"]))


@pytest.mark.parametrize("i", range(len(SCALINGS)), ids=[s["rope_type"] for _, s in SCALINGS])
def test_tables_equal_transformers(i):
    length, scaling = SCALINGS[i]
    table = np.asarray(jk.rope_table(32, length, scaling=scaling))
    assert table.shape == (length, 32)
    # transformers' angles are float32.
    np.testing.assert_allclose(table[[1, length // 2, -1]], RECORDED["tables"][i], atol=3e-5)


@pytest.mark.parametrize(
    ("model", "size", "options"),
    [
        ("llama", 32, {}),
        ("gptj", 16, {"interleaved": True}),
        ("qwen2_vl", 32, {"mrope_section": [4, 6, 6]}),
        ("qwen3_vl", 32, {"mrope_section": [8, 4, 4], "mrope_interleaved": True}),
    ],
)
def test_rope_equals_transformers(model, size, options):
    positions = RECORDED["positions"] if "mrope_section" in options else RECORDED["positions"][0]
    results = jk.rope(RECORDED["q"], RECORDED["k"], positions, jk.rope_table(size, 40), **options)
    assert_rows_close(jnp.concatenate(results, axis=2), RECORDED[model])


@pytest.mark.parametrize("model", ["llama", "qwen3_vl"])
def test_apply_rotary_equals_transformers(model):
    results = jk.apply_rotary(RECORDED["q"], RECORDED["k"], *RECORDED[f"{model}_angles"])
    assert_rows_close(jnp.concatenate(results, axis=2), RECORDED[model])


def frequencies_and_factor(size, base, scaling):
    cos, sin = np.split(f64(jk.rope_table(size, 2, base=base, scaling=scaling)), 2, axis=1)
    return np.arctan2(sin[1], cos[1]), cos[0, 0]


def test_yarn_without_truncation():
    scaling = {"type": "yarn", "factor": 32, "original_max_position_embeddings": 4096}
    f, factor = frequencies_and_factor(64, 150000, {**scaling, "truncate": False})
    assert (f[17], factor) == pytest.approx((1.2932e-4, 1.34657), rel=5e-5)


def test_llama3():
    scaling = {"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 8192}
    f, _ = frequencies_and_factor(
        128, 5e5, {**scaling, "low_freq_factor": 1, "high_freq_factor": 4}
    )
    assert f[63] == pytest.approx(3.0689e-7, rel=5e-5)


def test_angles_are_float64():
    table = jk.rope_table(2, 1_000_001, frequencies=[0.1])
    np.testing.assert_allclose(table[-1], [np.cos(1e5), np.sin(1e5)], atol=1e-7)


def test_traced_frequencies_keep_their_angles_exact(rng):
    f = rng.uniform(0, 1, (2, 4)).astype(np.float32)
    tables = jax.jit(jax.vmap(lambda f: jk.rope_table(8, 200_001, frequencies=f)))(f)
    angles = np.arange(200_001)[:, None] * f64(f)[:, None]
    np.testing.assert_allclose(tables, np.dstack([np.cos(angles), np.sin(angles)]), atol=1e-6)
    slope = jax.grad(lambda f: jk.rope_table(8, 5001, frequencies=f)[-1, 4:].sum())(f[0])
    np.testing.assert_allclose(slope, 5000 * np.cos(angles[0, 5000]), atol=0.01)


def test_traced_frequencies_take_every_scaling():
    f = np.float32(0.5) ** np.arange(16, dtype=np.float32)
    for length, scaling in SCALINGS:
        table = partial(jk.rope_table, 32, length, scaling=scaling)
        np.testing.assert_allclose(jax.jit(table)(frequencies=f), table(frequencies=f), atol=1e-4)


@pytest.mark.parametrize(
    "scaling", [{"type": "mrope", "mrope_section": [1, 1, 2]}, {"partial_rotary_factor": 0.5}]
)
def test_spellings_of_the_default(scaling):
    table = jk.rope_table(8, 9, scaling={**scaling, "rope_theta": 500})
    assert_same_bits(table, jk.rope_table(8, 9, base=500.0))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rotary_dim": 7}, ValueError, "rope_table: rotary_dim must be even, got 7"),
        ({"max_positions": 0}, ValueError, "max_positions must be at least 1"),
        ({"base": 0}, ValueError, "base must be positive"),
        ({"dtype": "int32"}, TypeError, "dtype must be float32"),
        ({"dtype": "half precision"}, TypeError, "rope_table: dtype must be a dtype"),
        ({"frequencies": [1.0]}, ValueError, r"frequencies must have shape \(4,\)"),
        ({"scaling": {"type": "su"}}, ValueError, "must be one of .* got 'su'"),
        ({"scaling": {"factor": 2}}, ValueError, "must have a 'rope_type'"),
        ({"scaling": {"type": "yarn", "factor": 2}}, ValueError, "original_max_position_embed"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        jk.rope_table(**{"rotary_dim": 8, "max_positions": 4} | options)
