"""The NNX and Linen layers."""

import operator

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import jaxkernels as jk
from jaxkernels import blocks
from jaxkernels import linen as jkl
from jaxkernels import nnx as jkn
from tests.models.model_files import relative_error

X = np.random.default_rng(0).standard_normal((2, 6, 32)).astype(np.float32)
NORM_CASES = [
    ({}, jnp.float32),
    ({}, jnp.bfloat16),
    ({"dtype": jnp.bfloat16, "epsilon": 0.1}, jnp.float32),
    ({"param_dtype": jnp.bfloat16}, jnp.bfloat16),
    ({"use_scale": False}, jnp.float16),
    ({"reduction_axes": (1, 2)}, jnp.float32),
]
scale_init = nn.initializers.normal(1.0)


def assert_same(actual, expected):
    assert actual.dtype == expected.dtype
    assert relative_error(actual, expected) < 2 * jnp.finfo(expected.dtype).eps


@pytest.mark.parametrize(("options", "dtype"), NORM_CASES)
def test_nnx_rms_norm_takes_the_place_of_flaxs(options, dtype):
    theirs = nnx.RMSNorm(32, scale_init=scale_init, rngs=nnx.Rngs(0), **options)
    ours = jkn.RMSNorm(32, rngs=nnx.Rngs(1), **options)
    nnx.update(ours, nnx.state(theirs))
    x = jnp.asarray(X, dtype)
    assert_same(ours(x), theirs(x))
    assert_same(ours(x, mask=X > -1), theirs(x, mask=X > -1))
    assert ("rms_norm" in str(jax.make_jaxpr(ours)(x))) == ("reduction_axes" not in options)


@pytest.mark.parametrize(("options", "dtype"), NORM_CASES)
def test_linen_rms_norm_takes_the_place_of_flaxs(options, dtype):
    theirs, ours = (kind(scale_init=scale_init, **options) for kind in (nn.RMSNorm, jkl.RMSNorm))
    x = jnp.asarray(X, dtype)
    variables = theirs.init(jax.random.key(0), x)
    jax.tree.map(np.testing.assert_array_equal, ours.init(jax.random.key(0), x), variables)
    assert_same(ours.apply(variables, x), theirs.apply(variables, x))
    assert_same(ours.apply(variables, x, mask=X > -1), theirs.apply(variables, x, mask=X > -1))


def test_native_rms_norm_never_falls_back():
    with pytest.raises(ValueError, match="no mask"):
        jkn.RMSNorm(32, implementation="native", rngs=nnx.Rngs(0))(X, mask=X > 0)


def test_an_op_takes_a_variable_for_its_array():
    weight = nnx.Param(jnp.asarray(X[0, 0]))
    np.testing.assert_array_equal(jk.rms_norm(X, weight), jk.rms_norm(X, X[0, 0]))
    gradient = nnx.grad(lambda weight: jk.rms_norm(X, weight).sum())(weight)
    np.testing.assert_allclose(gradient.get_value(), jk.rms_norm(X).sum((0, 1)), atol=1e-5)


def test_linear_means_what_flaxs_does():
    init = nnx.with_partitioning(nnx.initializers.lecun_normal(), ("rows", "columns"))
    with nnx.use_eager_sharding(False):
        theirs, ours = (
            kind(32, 8, use_bias=True, kernel_init=init, bias_init=scale_init, rngs=nnx.Rngs(0))
            for kind in (nnx.Linear, jkn.Linear)
        )
    np.testing.assert_array_equal(ours.weight.get_value().T, theirs.kernel.get_value())
    assert nnx.get_partition_spec(nnx.state(ours))["weight"].get_value() == P("columns", "rows")
    x = jnp.asarray(X, jnp.bfloat16)
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(ours(x), theirs(x), atol=1e-5)


def test_rotary_embedding_applies_its_options():
    q, positions = X.reshape(2, 6, 2, 16), np.arange(6)
    expected, _ = jk.rope(q, None, positions, jk.rope_table(8, 6, base=50.0), interleaved=True)
    ours = jkn.RotaryEmbedding(8, 6, base=50.0, interleaved=True)
    np.testing.assert_array_equal(ours(q, None, positions)[0], expected)
    assert not nnx.state(ours, nnx.Param)
    linen = jkl.RotaryEmbedding(8, 6, base=50.0, interleaved=True)
    (actual, _), variables = linen.init_with_output(jax.random.key(0), q, None, positions)
    np.testing.assert_array_equal(actual, expected)
    assert list(variables) == ["rope"]


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, x, positions=None, pages=None):
        rope = jkl.RotaryEmbedding(8, 16, interleaved=True)
        attention = jkl.Attention(
            4, 2, qk_norm=True, window=4, num_pages=2, page_size=4, name="attention"
        )
        return attention(x, rope, positions, pages=pages)


def test_attention_in_both_apis_with_and_without_a_cache():
    layer = jkn.Attention(32, 4, 2, qk_norm=True, window=4, rngs=nnx.Rngs(0))
    rope = jkn.RotaryEmbedding(8, 16, interleaved=True)
    layer.q_norm.scale[...] = 1 + X[0, 0, :8]
    qkv, out = (np.asarray(part.weight.get_value()) for part in (layer.qkv, layer.out))

    with jax.default_matmul_precision("highest"):
        q, k, v = np.split((X @ qkv.T).reshape(2, 6, 8, 8), [4, 6], axis=2)
        q, k = (a / np.sqrt(np.mean(a * a, axis=-1, keepdims=True) + 1e-6) for a in (q, k))
        q, k = rope(q * (1 + X[0, 0, :8]), k, np.arange(6))
        heads = jax.nn.dot_product_attention(q, k, v, is_causal=True, local_window_size=(3, 0))
        expected = np.asarray(heads).reshape(X.shape) @ out.T
    np.testing.assert_allclose(layer(X, rope), expected, atol=1e-4)

    slots = np.array([4, 5, 6, 7, 0, 1])
    pages = blocks.Pages(slots, np.array([[1, 0]]), np.array([6]), np.array([0, 6]))
    layer.init_cache(2, 4)
    np.testing.assert_allclose(layer(X[0], rope, np.arange(6), pages=pages), expected[0], atol=1e-4)
    assert list(nnx.state(layer, nnx.Cache)) == ["cache"]

    variables = LinenModel().init(jax.random.key(0), X)
    params = variables["params"]["attention"]
    params.update(qkv={"kernel": qkv.T}, out={"kernel": out.T}, q_scale=1 + X[0, 0, :8])
    np.testing.assert_allclose(LinenModel().apply(variables, X), expected, atol=1e-4)
    y, changed = LinenModel().apply(variables, X[0], np.arange(6), pages, mutable="cache")
    np.testing.assert_allclose(y, expected[0], atol=1e-4)
    cache = changed["cache"]["attention"]["kv"]
    np.testing.assert_allclose(cache.v, layer.cache.get_value().v, atol=1e-5)


def test_decoder_block_follows_flaxs_types():
    rope, x = jkn.RotaryEmbedding(8, 16), jnp.asarray(X, jnp.bfloat16)

    def result(**options):
        return jax.eval_shape(
            lambda: jkn.DecoderBlock(32, 48, 4, rngs=nnx.Rngs(0), **options)(x, rope)
        )

    assert result().dtype == jnp.float32
    assert result(dtype=jnp.float16).dtype == jnp.float16
    assert result(param_dtype=jnp.bfloat16).dtype == jnp.bfloat16


class DoubledNorm(jkn.RMSNorm):
    def __call__(self, x):
        return 2 * super().__call__(x)


@pytest.mark.parametrize("kind", [nnx.LayerNorm, DoubledNorm])
def test_a_swapped_in_norm_is_called(kind):
    block, rope = jkn.DecoderBlock(32, 48, 4, rngs=nnx.Rngs(0)), jkn.RotaryEmbedding(8, 16)
    block.attention_norm = block.feed_forward_norm = norm = kind(32, rngs=nnx.Rngs(0))
    x = X[0, :1]
    expected = x + block.attention(norm(x), rope)
    expected += block.feed_forward(norm(expected))
    np.testing.assert_allclose(block(x, rope), expected, atol=1e-5)
    block.attention.init_cache(1, 4)
    at = np.zeros(1, np.int32)
    decoded = block(x, rope, at, pages=blocks.Pages(at, at[None], at + 1))
    np.testing.assert_allclose(decoded, expected, atol=1e-5)


def test_linen_layers_scan_and_remat_over_one_table():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, rope):
            return x + jkl.Attention(4, 2, name="attention")(x, rope), None

    class Stack(nn.Module):
        @nn.compact
        def __call__(self, x):
            lifted = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            layers = nn.scan(
                nn.remat(Layer), **lifted, variable_broadcast="rope", in_axes=nn.broadcast, length=2
            )
            return layers(name="layers")(x, jkl.RotaryEmbedding(8, 16, name="rope"))[0]

    actual, variables = Stack().init_with_output(jax.random.key(0), X)
    rope, expected = jkl.RotaryEmbedding(8, 16).bind({"rope": variables["rope"]["rope"]}), X
    for i in range(2):
        params = jax.tree.map(operator.itemgetter(i), variables["params"]["layers"])
        expected, _ = Layer().apply({"params": params}, expected, rope)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_remat_keeps_what_a_swapped_in_layer_changes():
    def two_calls(remat):
        block = jkn.DecoderBlock(32, 48, 4, remat=remat, rngs=nnx.Rngs(0))
        block.feed_forward = nnx.Dropout(0.5, rngs=nnx.Rngs(1))
        return [block(X, jkn.RotaryEmbedding(8, 16)) for _ in range(2)]

    first, second = two_calls(True)
    assert relative_error(first, second) > 0.1
    np.testing.assert_allclose([first, second], two_calls(False), atol=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda rngs: jkn.Attention(32, 4, 3, rngs=rngs), "must divide num_heads"),
        (lambda rngs: jkn.Attention(32, 4, 2, shards=4, rngs=rngs), "must divide num_kv_heads"),
        (lambda rngs: jkn.FeedForward(32, 50, shards=4, rngs=rngs), "must divide hidden_features"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make(nnx.Rngs(0))


def test_sinks_are_learnt_and_reach_the_cache_s_attention_too():
    rope, positions = jkn.RotaryEmbedding(8, 6), np.arange(6)
    layer = jkn.DecoderBlock(32, 8, 4, 2, use_sinks=True, rngs=nnx.Rngs(0)).attention
    layer.sinks[...] = sinks = jnp.array([0.0, 1.0, -2.0, 3.0])

    def plain(sinks):
        qkv = X[0] @ layer.qkv.weight[...].T
        q, k, v = jk.rope_qkv(qkv, positions, rope.table[...], num_heads=4, num_kv_heads=2)
        scores = jnp.einsum("qhd,khd->hqk", q, k.repeat(2, 1)) / 8**0.5
        odds = jnp.exp(scores) * np.tri(6)
        odds /= odds.sum(-1, keepdims=True) + jnp.exp(sinks)[:, None, None]
        heads = jnp.einsum("hqk,khd->qhd", odds, v.repeat(2, 1))
        return heads.reshape(6, 32) @ layer.out.weight[...].T

    np.testing.assert_allclose(layer(X[0], rope), plain(sinks), atol=1e-5)
    gradient = nnx.grad(lambda layer: layer(X[0], rope).sum())(layer)["sinks"][...]
    np.testing.assert_allclose(gradient, jax.grad(lambda s: plain(s).sum())(sinks), atol=1e-4)
    layer.init_cache(1, 8)
    pages = blocks.Pages(positions, np.array([[0]]), np.array([6]), np.array([0, 6]))
    np.testing.assert_allclose(layer(X[0], rope, positions, pages=pages), plain(sinks), atol=1e-5)
