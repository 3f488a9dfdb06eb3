"""Against `jax.nn.dot_product_attention`, and inside Flax's own layers."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkernels as jk
from tests.support import TOLERANCE, compile_for, f64, kernels, normal, strict_promotion


def assert_close(actual, expected, dtype="float32"):
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        # The key's bias has a gradient of 0.
        size = max(np.linalg.norm(f64(theirs)), 1)
        assert np.linalg.norm(f64(ours) - f64(theirs)) <= 2 * TOLERANCE[dtype] * size


def qkv(rng, batch=(2,), queries=20, keys=70, dtype="float32"):
    shapes = (queries, 4, 16), (keys, 2, 16), (keys, 2, 16)
    return [normal(rng, (*batch, *shape), dtype) for shape in shapes]


def with_gradients(function):
    def loss(*arguments):
        results = function(*arguments)
        return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(results)), results

    return lambda *arguments: jax.grad(loss, range(len(arguments)), has_aux=True)(*arguments)


LENGTHS = {"query_seq_lengths": np.int32([7, 20]), "key_value_seq_lengths": np.int32([99, 1])}
# In all of these, every query that is not padding sees a key.
CALLS = {
    "plain": ({}, {"scale": 0.4, "return_residual": True}),
    "causal": ({}, {"is_causal": True}),
    "causal, with more queries": ({"queries": 70, "keys": 20}, {"is_causal": True}),
    "window": ({"queries": 70}, {"local_window_size": 3}),
    "two-sided window": ({}, {"local_window_size": (2, 50)}),
    "causal window": ({}, {"local_window_size": (5, 9), "is_causal": True}),
    "lengths": ({}, LENGTHS),
    "key lengths": ({}, {"key_value_seq_lengths": [3, 65], "is_causal": True}),
    "mask": ({}, {"mask": np.arange(4 * 70).reshape(4, 1, 70) % 3 > 0}),
    "unbatched": (
        {"batch": ()},
        {"mask": np.tri(20, 70, 5, bool)[None, None], "query_seq_lengths": np.int32([9])},
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_results_and_gradients_are_those_of_jax(name, rng):
    sizes, options = CALLS[name]
    arrays = qkv(rng, **sizes)
    with strict_promotion():
        ours = compile_for(with_gradients(partial(jk.dot_product_attention, **options)), *arrays)
    assert set(kernels(ours)) == {"attention", "attention_backward"}
    theirs = jax.jit(with_gradients(partial(jax.nn.dot_product_attention, **options)))
    assert_close(ours(*arrays), theirs(*arrays))


def test_a_bias_and_a_traced_scale_have_gradients(rng):
    def attend(function, q, k, v, bias, scale):
        return function(q, k, v, bias, np.tri(20, 70, 30, bool), scale=scale, **LENGTHS)

    arguments = *qkv(rng), normal(rng, (4, 1, 70)), np.float32(0.3)
    ours, theirs = (
        jax.jit(with_gradients(partial(attend, function)))(*arguments)
        for function in (jk.dot_product_attention, jax.nn.dot_product_attention)
    )
    assert_close(ours, theirs)


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_a_row_that_sees_no_key_gives_zeros(implementation, rng):
    options = {"key_value_seq_lengths": np.int64([0, 2**32]), "implementation": implementation}
    attend = partial(jk.dot_product_attention, return_residual=True, **options)
    compiled = compile_for(attend, *(arrays := qkv(rng, dtype="bfloat16")))
    assert bool(kernels(compiled)) == (implementation is None)
    out, residual = compiled(*arrays)
    assert not f64(out[0]).any() and (f64(residual[0]) == -np.inf).all()
    expected = jax.nn.dot_product_attention(*(x[1] for x in arrays), return_residual=True)
    assert_close((out[1], residual[1]), expected, "bfloat16")


def test_types_are_promoted_as_in_flax(rng):
    q, k, v = qkv(rng, dtype="bfloat16")
    expected = jax.nn.dot_product_attention(*(x.astype("float32") for x in (q, k, v)))
    assert_close(jk.dot_product_attention(q, k.astype("float32"), v), expected)
    assert_close(jk.dot_product_attention(q, k, v, dtype="float32"), expected)


@pytest.mark.parametrize(
    "change",
    [
        {"dropout_rate": 0.1},
        {"module": object()},
        {"qk_attn_weights_einsum": jnp.einsum},
        {"attn_weights_value_einsum": jnp.einsum},
        {"precision": jax.lax.DotAlgorithmPreset.BF16_BF16_F32},
        {"implementation": "cudnn"},
        {"implementation": "native", "bias": np.zeros(70, np.float32)},
        {"bias": np.zeros((3, 20, 70), np.float32)},
        {"mask": np.ones((70, 20), bool)},
        {"local_window_size": (1, 2, 3)},
        {"local_window_size": 1.5},
        {"query_seq_lengths": np.int32([1, 2, 3])},
        {"key_value_seq_lengths": np.float32([1, 2])},
        {"value": np.zeros((2, 69, 2, 16), np.float32)},
        {"dtype": np.int32},
        {"scale": np.ones(16)},
    ],
    ids=" ".join,
)
def test_what_is_not_honoured_is_refused_by_name(change, rng):
    arguments = dict(zip(("query", "key", "value"), qkv(rng), strict=True)) | change
    name = next(iter(change))
    with pytest.raises((ValueError, TypeError), match=f"^dot_product_attention: {name} "):
        jk.dot_product_attention(**arguments)


def test_in_a_linen_layer(rng):
    nn = pytest.importorskip("flax.linen")
    x, real = normal(rng, (2, 3, 9, 16)), np.arange(9) < rng.integers(1, 9, (2, 3, 1))
    mask = nn.make_attention_mask(np.ones_like(real), real)
    options = {"dropout_rate": 0.5, "precision": "highest", "force_fp32_for_softmax": True}
    theirs = nn.MultiHeadDotProductAttention(2, **options)
    ours = theirs.clone(attention_fn=jk.dot_product_attention)
    params = jax.jit(partial(theirs.init, deterministic=True))(jax.random.key(0), x)

    def run(layer):
        return jax.jit(with_gradients(partial(layer.apply, mask=mask, deterministic=True)))

    assert_close(run(ours)(params, x), run(theirs)(params, x))
    with pytest.raises(ValueError, match="dropout_rate"):
        ours.apply(params, x, deterministic=False, rngs={"dropout": jax.random.key(0)})
    with pytest.raises(ValueError, match="sow_weights"):
        ours.apply(params, x, deterministic=True, sow_weights=True)


def test_in_an_nnx_layer(rng):
    nnx = pytest.importorskip("flax.nnx")
    x, memory = normal(rng, (2, 5, 16)), normal(rng, (2, 9, 16))
    mask = nnx.make_attention_mask(np.ones((2, 5)), np.arange(9) < np.array([[9], [4]]))

    def run(**options):
        layer = nnx.MultiHeadAttention(2, 16, decode=False, rngs=nnx.Rngs(0), **options)
        graph, params = nnx.split(layer)
        apply = with_gradients(lambda params, x: nnx.merge(graph, params)(x, memory, mask=mask))
        return jax.jit(apply)(params, x)

    assert_close(run(attention_fn=jk.dot_product_attention), run())
