"""Kernels that share one custom call give the bits that they give apart.

In the emulator, these also check each kernel that starts early.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkernels as jk
from jaxkernels import blocks
from tests.support import assert_same_bits, compile_for, kernels, normal
from tests.support.cases import all_cases
from tests.support.fusion import custom_calls, fused_calls, joined_everywhere, pretend_built


@pytest.fixture
def joining():
    with joined_everywhere():
        yield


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
def test_a_decode_step_is_one_call(batch, qtype, joining, rng):
    args = decode_arguments(rng, batch, 3, qtype)
    apart, together = compile_for(decode_step, *args), compile_for(jk.fuse(decode_step), *args)
    assert kernels(apart) == {"linear_fused": 12, "rope_qkv_to_cache": 3, "paged_attention": 3}
    assert kernels(together) == {"fuse": 1}
    expected = apart(*args)
    for _ in range(5):  # Kernels that overlap wrongly may not do so every time.
        assert_same_bits(together(*args), expected)


def test_quantised_weights_and_several_tokens(joining, rng):
    args = decode_arguments(rng, 3, 2, "Q4_0")
    assert_same_bits(jax.jit(jk.fuse(decode_step))(*args), jax.jit(decode_step)(*args))


@pytest.mark.parametrize("tokens", [1, 3])
def test_layers_with_a_norm_on_each_side_are_one_call(tokens, joining, rng):
    def layers(table, ids, norm, gate_up, down):
        x = jk.embedding(table, ids, jnp.bfloat16, scale=8.0)
        for _ in range(2):
            hidden = jk.linear(x, gate_up, norm=norm, norm_offset=1.0, activation="geglu")
            x = jk.rms_norm(jk.linear(hidden, down), norm, weight_offset=1.0, residual=x)
        return jk.argmax(x), x

    table, ids = jk.quantize(normal(rng, (9, 64)), "Q8_0"), rng.integers(0, 9, tokens, np.int32)
    args = table, ids, *(normal(rng, s, "bfloat16") for s in (64, (256, 64), (64, 128)))
    layer = ["linear_fused", "linear", "rms_norm"]
    assert fused_calls(jk.fuse(layers), *args) == [["embedding", *layer, *layer, "argmax"]]
    assert_same_bits(jax.jit(jk.fuse(layers))(*args), jax.jit(layers)(*args))


def test_memory_does_not_grow_with_depth(joining, rng):
    def temporaries(depth):
        compiled = compile_for(
            jk.fuse(decode_step), *decode_arguments(rng, 3, depth), donate_argnums=2
        )
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(6) <= temporaries(2) + 4096


def test_values_stay_whole_while_anything_reads_them(joining, rng):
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
    assert_same_bits(jax.jit(jk.fuse(function))(*args), jax.jit(function)(*args))


def test_every_op_runs_in_a_fused_call(joining, rng):
    cases = list(all_cases())
    args = [case.arguments(rng, 4) for case in cases]

    def function(args):
        return [case.function(*own) for case, own in zip(cases, args, strict=True)]

    assert_same_bits(jax.jit(jk.fuse(function))(args), jax.jit(function)(args))


def chain(x):
    return jk.softmax(jk.rms_norm(x)[None]).squeeze(0)


CHAIN = ["rms_norm", "softmax"]
X = np.linspace(-2, 3, 24, dtype=np.float32).reshape(3, 8)


def test_only_one_nvidia_gpu_joins_kernels():
    apart = [[op] for op in CHAIN]
    assert fused_calls(jk.fuse(chain), X) == [CHAIN]
    assert fused_calls(jk.fuse(jk.fuse(jax.jit(jax.checkpoint(chain)))), X) == [CHAIN]
    assert fused_calls(jk.fuse(chain), X, platform="rocm") == apart
    assert fused_calls(jk.fuse(chain), X, platform="cpu") == apart
    assert fused_calls(jk.fuse(lambda x: chain(jk.fuse(chain)(x))), X) == [CHAIN * 2]
    for size in (1, 3):
        mesh = jax.make_mesh((size,), ("x",), devices=jax.devices("cpu")[:size])
        split = jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=jax.NamedSharding(mesh, jax.P("x")))
        assert fused_calls(jk.fuse(chain), split) == apart


def test_arguments_and_side_effects_are_the_function_s_own(joining):
    seen = []

    def function(tree, name, *, times):
        seen.append(hidden := jk.rms_norm(tree[name], X[0]))
        return {"y": [jk.softmax(hidden)] * times, "name": name}

    def program(wrap, x):
        result = wrap(function)({"a": x}, "a", times=2)
        assert result.pop("name") == "a"
        return result, seen.pop()

    together, apart = (functools.partial(program, wrap) for wrap in (jk.fuse, lambda f: f))
    assert fused_calls(together, X) == [CHAIN]
    assert_same_bits(jax.jit(together)(X), jax.jit(apart)(X))
    assert_same_bits(together(X), apart(X))
    with pytest.raises(TypeError, match="fuse: function must be callable, got an array"):
        jk.fuse(jnp.ones(3))


def test_xla_s_operations_and_effects_end_a_call(joining):
    seen = []

    def function(x):
        x = chain(chain(x) * 2)
        jax.debug.callback(seen.append, x)
        return chain(x)

    compiled = jax.jit(jk.fuse(function)).lower(X)
    assert custom_calls(compiled.as_text()) == [CHAIN] * 3
    assert_same_bits(compiled.compile()(X), chain(chain(chain(X) * 2)))
    jax.effects_barrier()
    assert_same_bits(seen, chain(chain(X) * 2))


LOOPS = {
    "scan": lambda f: lambda x: jax.lax.scan(lambda x, _: (f(x), None), x, length=3)[0],
    "while": lambda f: lambda x: jax.lax.fori_loop(0, jnp.int32(3), lambda _, x: f(x), x),
    "cond": lambda f: lambda x: jax.lax.cond(x[0, 0] < 0, f, lambda x: x, x),
}


@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_inside_and_around_a_loop(loop, joining):
    def body(x):
        return chain(chain(chain(x)))

    for program in (loop(jk.fuse(body)), jk.fuse(loop(body))):
        assert fused_calls(program, X) == [CHAIN * 3]
        # Only what is used afterwards stays alive. JAX itself prunes nothing in a `while`.
        assert 'results = "1 2"' in jax.jit(program).lower(X).as_text()
        assert_same_bits(jax.jit(program)(X), jax.jit(loop(body))(X))


TRANSFORMATIONS = {
    "grad": lambda f: jax.grad(lambda x: f(x)[0, 1]),
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x,)),
    "vmap": jax.vmap,
}


@pytest.mark.parametrize("transform", TRANSFORMATIONS.values(), ids=TRANSFORMATIONS)
def test_a_transformation_sees_the_function(transform, joining):
    expected = jax.jit(transform(chain))(X)
    for function in (jk.fuse(chain), jax.jit(jk.fuse(chain))):
        compiled = compile_for(transform(function), X)
        assert "fuse" not in kernels(compiled)
        assert_same_bits(compiled(X), expected)


@pytest.mark.parametrize(("tokens", "calls"), [("3", 1), ("tokens", 2)])
def test_export(tokens, calls, joining):
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"{tokens}, 8"), X.dtype)
    export = jax.export.export(jax.jit(jk.fuse(chain)), disabled_checks=jk.export_checks())
    assert len(custom_calls(export(shape).mlir_module())) == calls
    assert_same_bits(export(shape).call(X), chain(X))


def test_one_export_serves_the_cpu_and_a_gpu():
    options = {"platforms": ("cpu", "cuda"), "disabled_checks": jk.export_checks()}
    with pretend_built("cuda"):
        exported = jax.export.export(jax.jit(jk.fuse(chain)), **options)(X)
    assert sorted(custom_calls(exported.mlir_module())) == [["rms_norm"], CHAIN, ["softmax"]]


def test_donated_caches_are_updated_in_place(joining, rng):
    x, layers, _, table, pages = decode_arguments(rng, 1, 2)
    caches = [jax.eval_shape(lambda: jk.KVCache.zeros(512, 64, 2, 64))] * 2
    compiled = compile_for(jk.fuse(decode_step), x, layers, caches, table, pages, donate_argnums=2)
    one_array = caches[0].k.size * 2
    assert compiled.memory_analysis().alias_size_in_bytes == 4 * one_array
    assert compiled.memory_analysis().temp_size_in_bytes < one_array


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
        ({"0.op": "fuse"}, "is missing"),
        ({"steps": 2}, "is missing"),
    ],
)
def test_an_inconsistent_direct_call_is_an_error(changes, message):
    step = {"op": "rms_norm", "operands": "x", "results": "y", "buffers": [0, 1, 8, 1, 1, 8]}
    step |= {"eps": np.float32(0), "weight_offset": np.float32(0)}
    options = {f"0.{name}": value for name, value in step.items()} | {"steps": 1} | changes
    options = {n: np.int64(v) if isinstance(v, int | list) else v for n, v in options.items()}
    x = np.full(8, 3, np.float32)
    call = jax.ffi.ffi_call("jaxkernels_fuse", jax.ShapeDtypeStruct(x.shape, x.dtype))

    def run():
        return np.asarray(call(x, op="fuse", operands="0", results="1", **options))

    if message is None:
        np.testing.assert_allclose(run(), 1, rtol=1e-6)
    else:
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
            run()
