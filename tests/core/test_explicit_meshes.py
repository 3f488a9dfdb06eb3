"""On Explicit meshes: `vmap` over a sharded axis, and weights that are sharded or `reduced`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxkernels as jk
from tests.core.test_transformations import CASES, SMOOTH, TOKENS, assert_close, loss, over, stack
from tests.support import assert_rows_close, collectives, compile_for, kernels, normal

both_implementations = pytest.mark.parametrize("implementation", [None, "reference"])


@pytest.fixture
def mesh():
    return jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices("cpu"))


def put(mesh, tree, spec):
    return jax.device_put(tree, NamedSharding(mesh, spec))


def spec_of(array):
    return jax.typeof(array).sharding.spec


def results_and_gradients(case, implementation):
    def function(*args):
        results = case.function(*args, implementation=implementation)
        if case not in SMOOTH:
            return results
        return results, jax.grad(loss(case, implementation), case.differentiable)(*args)

    return function


def mapped_calls(case, implementation, examples):
    """With the weights, tables and caches shared and then mapped: a function and its arguments."""
    for shared in {tuple(axis is None for axis in case.token_axes), (False,) * len(examples[0])}:
        axes = tuple(None if is_shared else 0 for is_shared in shared)
        args = [examples[0][i] if s else stack(examples)[i] for i, s in enumerate(shared)]
        yield jax.vmap(results_and_gradients(case, implementation), axes), args, shared


@over(CASES)
def test_vmap_over_a_sharded_axis_gives_each_examples_results_and_gradients(case, mesh, rng):
    examples = [case.arguments(rng, TOKENS) for _ in range(2)]
    one = jax.jit(results_and_gradients(case, "reference"))
    for implementation in (None, "native", "reference"):
        for function, args, shared in mapped_calls(case, implementation, examples):
            sharded = [
                x if s else put(mesh, x, P("data")) for x, s in zip(args, shared, strict=True)
            ]
            compiled = compile_for(function, *sharded)
            results = compiled(*sharded)
            own = [[examples[0 if s else e][i] for i, s in enumerate(shared)] for e in range(2)]
            assert_close(case, results, stack([one(*example) for example in own]), slack=5)
            assert all(spec_of(leaf)[0] == "data" for leaf in jax.tree.leaves(results))
            if implementation == "native":
                assert bool(kernels(compiled)) == case.has_kernel and not collectives(compiled)


def plain_linear(x, weight, bias):
    return x @ weight.T + bias


def value_and_gradients(function, *args):
    def scalar(*args):
        y = function(*args)
        return jnp.sin(y).sum(), y

    smooth = [i for i, x in enumerate(args) if x.dtype == np.float32]
    gradients, y = jax.grad(scalar, smooth, has_aux=True)(*args)
    return y, *gradients


def check_against_plain(mesh, ours, plain, args, specs, result_spec):
    """Values as on one device; the result as `result_spec`, and gradients as their operands."""
    expected = jax.jit(partial(value_and_gradients, plain))(*args)
    with jax.set_mesh(mesh):
        sharded = [put(mesh, x, spec) for x, spec in zip(args, specs, strict=True)]
        compiled = compile_for(partial(value_and_gradients, ours), *sharded)
        y, *gradients = compiled(*sharded)
        for actual, wanted in zip((y, *gradients), expected, strict=True):
            assert_rows_close(jax.reshard(actual, P()), wanted, slack=5)
    assert spec_of(y) == result_spec
    operands = [spec_of(x) for x in sharded if x.dtype == np.float32]
    assert [spec_of(g) for g in gradients] == [
        P(*s.partitions, unreduced=s.reduced) for s in operands
    ]
    return compiled


REDUCED = P(reduced={"data"})


@both_implementations
@pytest.mark.parametrize(
    ("x", "weight", "bias", "result"),
    [
        (P("data"), P(None, "data"), P(), P("data", None)),
        (P("data"), P("data", None), P("data"), P("data", None)),
        (P("data"), P("model", "data"), P("model"), P("data", "model")),
        (P("data", "model"), P("data", "model"), P(), P("data", None)),
        (P("data"), P(("data", "model")), P(), P("data", "model")),
        (P(None, "model"), P("model", None), P(), P(None, "model")),
        (P("data"), P("model", reduced={"data"}), REDUCED, P("data", "model")),
        (P(), REDUCED, P(), P(None, None)),
    ],
    ids=str,
)
def test_linear_takes_sharded_and_reduced_weights(
    x, weight, bias, result, implementation, mesh, rng
):
    args = normal(rng, (4, 16)), normal(rng, (8, 16)) / 4, normal(rng, 8)
    ours = partial(jk.linear, implementation=implementation)
    check_against_plain(mesh, ours, plain_linear, args, (x, weight, bias), result)


def plain_norm(x, weight):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * weight


@both_implementations
@pytest.mark.parametrize("spec", [P("data"), REDUCED], ids=["sharded", "reduced"])
def test_other_weights_and_tables_may_be_sharded_or_reduced(spec, implementation, mesh, rng):
    def ours(ids, rows, weight, table):
        x = jk.embedding(rows, ids, implementation=implementation)
        x = jk.rms_norm(x, weight, implementation=implementation)
        return jk.rope(x[:, None], None, ids, table, implementation=implementation)[0]

    def plain(ids, rows, weight, table):
        a, b = jnp.split(plain_norm(rows[ids], weight), 2, -1)
        cos, sin = jnp.split(table[ids], 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)[:, None]

    args = np.int32([5, 0, 2, 5]), normal(rng, (6, 8)), normal(rng, 8), normal(rng, (6, 8))
    specs = P("data"), spec, spec, spec
    check_against_plain(mesh, ours, plain, args, specs, P("data", None, None))


def test_the_gradients_of_reduced_weights_wait_to_be_summed(mesh, rng):
    def block(norm, product, x, scale, weight):
        return product(norm(x, scale), weight, np.zeros(8, "float32"))

    args = normal(rng, (4, 16)), normal(rng, 16), normal(rng, (8, 16)) / 4
    ours, plain = partial(block, jk.rms_norm, jk.linear), partial(block, plain_norm, plain_linear)
    specs = P("data"), REDUCED, REDUCED
    compiled = check_against_plain(mesh, ours, plain, args, specs, P("data", None))
    assert kernels(compiled) and not collectives(compiled)


def test_a_reduced_weight_in_a_shard_map(mesh, rng):
    args, specs = (normal(rng, (4, 16)), normal(rng, 16)), (P("data"), REDUCED)
    ours = jax.shard_map(jk.rms_norm, in_specs=specs, out_specs=P("data"))
    check_against_plain(mesh, ours, plain_norm, args, specs, P("data", None))


@pytest.mark.parametrize("implementation", [None, "native", "reference"])
def test_vmap_over_the_axis_that_also_shards_the_weight(implementation, mesh, rng):
    def gradients(product, x, weight):
        def scalar(weight, x):
            return jnp.sin(product(x, weight, np.zeros(8, "float32"))).sum()

        whole = jax.grad(lambda weight: jax.vmap(partial(scalar, weight))(x).sum())(weight)
        return jax.vmap(jax.grad(partial(scalar, weight)))(x), whole

    x, weight = normal(rng, (2, 3, 16)), normal(rng, (8, 16)) / 4
    ours = partial(jk.linear, implementation=implementation)
    expected = jax.jit(partial(gradients, plain_linear))(x, weight)
    with jax.set_mesh(mesh):
        args = put(mesh, x, P("data")), put(mesh, weight, P("model", "data"))
        actual = jax.jit(partial(gradients, ours))(*args)
    jax.tree.map(partial(assert_rows_close, slack=5), actual, expected)
    assert list(map(spec_of, actual)) == list(map(spec_of, args))


def test_a_sharded_weight_is_saved_as_it_is(mesh, rng):
    x, weight = (
        put(mesh, normal(rng, (4, 16)), P("data")),
        put(mesh, normal(rng, (8, 16)), P("data")),
    )
    saved = jax.tree.leaves(jax.jit(lambda *args: jax.vjp(jk.linear, *args)[1])(x, weight))
    assert [spec_of(leaf) for leaf in saved if leaf.shape == weight.shape] == [P("data", None)]


def test_a_cache_is_never_gathered(mesh, rng):
    cache = put(mesh, jk.KVCache.zeros(2, 4, 1, 8, "float32"), P(None, "data"))
    with pytest.raises(ValueError, match=r"axis 1 of k_cache .* must be whole"):
        jk.paged_attention(normal(rng, (1, 1, 8)), cache, np.array([[0]]), np.array([1]))


def test_a_reduced_weight_on_a_mesh_of_one_device(rng):
    mesh = jax.make_mesh((1,), ("data",), devices=jax.devices("cpu")[:1])
    args, specs = (normal(rng, (4, 16)), normal(rng, 16)), (P("data"), REDUCED)
    check_against_plain(mesh, jk.rms_norm, plain_norm, args, specs, P("data", None))
