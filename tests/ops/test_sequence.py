"""Kernels that share one custom call give the bits that they give apart."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkernels as jk
from jaxkernels import blocks
from jaxkernels._core.sequence import in_sequence
from tests.support import assert_same_bits, compile_for, kernels, normal
from tests.support.cases import all_cases


def joined(function):
    version = jax.devices()[0].client.platform_version
    platform = next((name for name in ("cuda", "rocm") if name in version), "cpu")
    return lambda *args: in_sequence(lambda: function(*args), platform)


def decode_step(x, layers, caches, table, pages):
    filled = []
    for (norm, attention, mlp), cache in zip(layers, caches, strict=True):
        options = {"num_heads": 4, "num_kv_heads": 2, "cache": cache, "pages": pages}
        x, cache = blocks.attention_block(
            x, norm, attention, pages.context_lens - 1, table, **options
        )
        x = blocks.feed_forward(x, norm, mlp)
        filled.append(cache)
    return x, filled


def decode_arguments(rng, batch, depth, qtype=None):
    def weight(rows, width):
        dense = (normal(rng, (rows, width)) / width**0.5).astype(jnp.bfloat16)
        return jk.quantize(dense, qtype) if qtype else dense

    def cache():
        return jk.KVCache(*(normal(rng, (2, 3 * batch, 64, 64), "bfloat16") for _ in "kv"))

    layers = [
        (
            normal(rng, (128,), "bfloat16"),
            blocks.AttentionWeights(weight(512, 128), weight(128, 256)),
            blocks.FeedForwardWeights(weight(384, 128), weight(128, 192)),
        )
        for _ in range(depth)
    ]
    tables = np.arange(3 * batch, dtype=np.int32).reshape(batch, 3)
    lengths = rng.integers(70, 192, batch, np.int32)
    pages = blocks.Pages(tables[:, 0] * 64 + lengths - 1, tables, lengths)
    x, table = normal(rng, (batch, 128), "bfloat16"), jk.rope_table(64, 192)
    return x, layers, [cache() for _ in range(depth)], table, pages


@pytest.mark.parametrize(("batch", "qtype"), [(1, None), (1, "Q8_0"), (3, None), (19, None)])
def test_a_decode_step_is_one_call(batch, qtype, rng):
    args = decode_arguments(rng, batch, 3, qtype)
    apart, together = compile_for(decode_step, *args), compile_for(joined(decode_step), *args)
    assert kernels(apart) == {"linear_fused": 12, "rope_qkv_to_cache": 3, "paged_attention": 3}
    assert kernels(together) == {"sequence": 1}
    expected = apart(*args)
    for _ in range(5):  # Kernels that overlap wrongly may not do so every time.
        assert_same_bits(together(*args), expected)


def test_quantised_weights_and_several_tokens(rng):
    args = decode_arguments(rng, 3, 2, "Q4_0")
    assert_same_bits(jax.jit(joined(decode_step))(*args), jax.jit(decode_step)(*args))


def test_memory_does_not_grow_with_depth(rng):
    def temporaries(depth):
        compiled = compile_for(
            joined(decode_step), *decode_arguments(rng, 3, depth), donate_argnums=2
        )
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(6) <= temporaries(2) + 4096


def test_values_stay_whole_while_anything_reads_them(rng):
    def function(x, cache, slots):
        first = jk.rms_norm(x)
        view = first.reshape(2, 2, 32)  # It outlives `first`.
        second = jk.softmax(jk.softmax(jk.softmax(first)))
        once = jk.write_kv(cache, view, second.reshape(2, 2, 32), slots)
        twice = jk.write_kv(once, view, view, slots + 1)
        other = jk.write_kv(cache, view, view, slots + 2)
        weight = jk.rms_norm(second + 1)  # A kernel makes the weight of the next.
        return once, twice, other, jk.linear(x[:1], weight, norm=x[1]), view

    cache = jk.KVCache(*(normal(rng, (2, 2, 4, 32)) for _ in "kv"))
    args = normal(rng, (2, 64)), cache, np.array([0, 4], np.int32)
    assert_same_bits(jax.jit(joined(function))(*args), jax.jit(function)(*args))


def test_every_op_runs_in_a_sequence(rng):
    cases = list(all_cases())
    args = [case.arguments(rng, 4) for case in cases]

    def function(args):
        return [case.function(*own) for case, own in zip(cases, args, strict=True)]

    assert_same_bits(jax.jit(joined(function))(args), jax.jit(function)(args))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, None),
        ({"0.buffers": [2, 1, 8, 1, 1, 8]}, "a buffer that it cannot use"),
        ({"0.buffers": [-1, 1, 8, 1, 1, 8]}, "a buffer that it cannot use"),
        ({"0.buffers": [0, 1, 8, 0, 1, 8]}, "a buffer that it cannot use"),  # to write
        ({"0.buffers": [0, 1, 9, 1, 1, 9]}, "does not fit"),
        ({"0.buffers": [0, 2, -2, -4, 1, 2, -2, -4]}, "bad shape"),
        ({"0.buffers": [0, 2, 2**61 + 1, 8, 1, 1, 8]}, "bad shape"),  # 8, if it wrapped
        ({"0.buffers": [0, 1, 8, 1, 2**62, 8]}, "too few values"),
        ({"0.op": "nonsense"}, "names no op"),
        ({"0.op": "sequence"}, "is missing"),
        ({"steps": 2}, "is missing"),
    ],
)
def test_an_inconsistent_direct_call_is_an_error(changes, message):
    step = {"op": "rms_norm", "operands": "x", "results": "y", "buffers": [0, 1, 8, 1, 1, 8]}
    step |= {"eps": np.float32(0), "weight_offset": np.float32(0)}
    options = {f"0.{name}": value for name, value in step.items()} | {"steps": 1} | changes
    options = {n: np.int64(v) if isinstance(v, int | list) else v for n, v in options.items()}
    x = np.full(8, 3, np.float32)
    call = jax.ffi.ffi_call("jaxkernels_sequence", jax.ShapeDtypeStruct(x.shape, x.dtype))

    def run():
        return np.asarray(call(x, op="sequence", operands="0", results="1", **options))

    if message is None:
        np.testing.assert_allclose(run(), 1, rtol=1e-6)
    else:
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
            run()
