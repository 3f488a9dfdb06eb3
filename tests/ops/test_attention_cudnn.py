"""Which calls go to cuDNN, seen from their lowering; and, on a GPU, that those are right."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkernels as jk
from jaxkernels._core import gpus
from jaxkernels.ops.attention import cudnn
from tests.ops.test_attention import assert_gradients_close, both_passes
from tests.support import compile_for, kernels
from tests.support.dense_attention import Problem, only_on_a_gpu, oracle
from tests.support.fusion import fused_calls

OURS = [["attention"], ["attention_backward"]]


def pretend_gpu(monkeypatch, capability):
    monkeypatch.setattr(gpus, "_capabilities", lambda: {capability})
    jax.clear_caches()


@pytest.fixture(autouse=True)
def forget_lowerings():
    yield
    jax.clear_caches()


def calls(shape, dtype="bfloat16", **options):
    x = jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))
    return fused_calls(partial(both_passes, **options), x, x, x, x)


@pytest.fixture
def stand_in(monkeypatch):
    """For cuDNN, which does not load without a GPU."""
    monkeypatch.setattr(cudnn, "_passes", lambda *arrays, **_: arrays[: len(arrays) // 4 * 2 + 1])


@pytest.mark.parametrize(
    ("capability", "expected"), [("8.0", []), ("9.0", OURS), ("10.0", []), ("", OURS)]
)
def test_plain_attention_goes_to_cudnn_but_on_hopper(capability, expected, stand_in, monkeypatch):
    pretend_gpu(monkeypatch, capability)
    assert calls((2, 64, 4, 128)) == calls((2, 64, 4, 64), window=9) == expected


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((70000, 16, 1, 64), {}),
        ((1, 16, 70000, 8), {}),
        ((2, 64, 4, 256), {}),
        ((2, 64, 4, 60), {}),
        ((2, 15, 4, 64), {}),
        ((2**10, 2**10, 16, 128), {}),
        ((2, 64, 4, 64), {"dtype": "float32"}),
        ((2, 64, 4, 64), {"softcap": 30.0}),
        ((2, 64, 4, 64), {"scale": -1.0}),
        ((2, 64, 4, 64), {"segment_ids": np.zeros(64, bool)}),
    ],
    ids=str,
)
def test_past_cudnn_s_limits_our_kernels_run(shape, options, stand_in, monkeypatch):
    pretend_gpu(monkeypatch, "10.0")
    ours = calls(shape, **options)
    assert ours[0] == OURS[0] and ours[-1] == OURS[1]


def test_asking_for_lse_or_the_portable_kernels_leaves_cudnn_out(stand_in, monkeypatch):
    pretend_gpu(monkeypatch, "8.0")
    x = jax.ShapeDtypeStruct((2, 64, 4, 64), jnp.bfloat16)
    assert fused_calls(partial(jk.attention, return_lse=True), x, x, x) == OURS[:1]
    assert fused_calls(jk.dot_product_attention, x, x, x) == []
    assert fused_calls(partial(jk.dot_product_attention, return_residual=True), x, x, x) == OURS[:1]
    monkeypatch.setenv("JAXKERNELS_GPU_ISA", "portable")
    assert calls(x.shape) == OURS


@only_on_a_gpu
@pytest.mark.parametrize("options", [{}, {"window": 70}, {"causal": False}], ids=str)
@pytest.mark.parametrize("backward", ["cuDNN", "ours"])
def test_cudnn_matches_float64(options, backward, monkeypatch, rng):
    """Under `vmap`, a backward pass may be past the limits although its forward pass was not."""
    if "cuda" not in jax.devices()[0].client.platform_version:
        pytest.skip("needs an NVIDIA GPU")
    pretend_gpu(monkeypatch, "8.0")
    if backward == "ours":
        run = cudnn.run
        monkeypatch.setattr(cudnn, "run", lambda **a: None if "out_grad" in a else run(**a))
    problem = Problem.draw(rng, "bfloat16", 200, 200, batch=(2,), heads=(4, 2))
    arrays = problem.q, problem.k, problem.v, problem.out_grad
    compiled, expected = (
        compile_for(partial(both_passes, **options), *arrays),
        oracle(*arrays, **options),
    )
    assert bool(kernels(compiled)) == (backward == "ours")
    assert_gradients_close(compiled(*arrays), [expected[name] for name in ("out", *"qkv")])
