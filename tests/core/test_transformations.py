"""Every op under every JAX transformation, against its reference or a loop of plain calls."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxkernels as jk
from tests import emulator
from tests.support import assert_same_bits, collectives, compile_for, f64, kernels
from tests.support.cases import all_cases

CASES = all_cases()
SMOOTH = [case for case in CASES if case.differentiable and not case.inference_only]
TOKENS = 4


def over(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


every_split = pytest.mark.parametrize(
    ("case", "split"),
    [pytest.param(c, split, id=f"{c.name}-{split}") for c in CASES for split in c.splits],
)


def assert_close(case, actual, expected, slack=1):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert np.linalg.norm(f64(a) - f64(b)) <= slack * case.tolerance * np.linalg.norm(f64(b))


def loops(lowered):
    return lowered.as_text().count("stablehlo.while")


def stack(trees, axis=0):
    return jax.tree.map(lambda *leaves: np.stack(leaves, axis), *trees)


def loss(case, implementation=None, wrap=lambda function: function):
    function = wrap(partial(case.function, implementation=implementation))
    return lambda *args: sum(
        jnp.sin(leaf.astype(jnp.float32)).sum() for leaf in jax.tree.leaves(function(*args))
    )


def gradient(case, *args, **kwargs):
    return jax.grad(loss(case, *args, **kwargs), case.differentiable)


@over(CASES)
def test_eager_and_jit_agree_with_the_reference_and_repeat(case, rng):
    args = case.arguments(rng, TOKENS)
    eager = case.function(*args, implementation="native")
    assert_same_bits(jax.jit(case.function)(*args), eager)
    assert_close(case, eager, case.function(*args, implementation="reference"))


@over(CASES)
def test_empty_token_axes(case, rng):
    args = case.arguments(rng, 0)
    expected = case.function(*args, implementation="reference")
    assert_same_bits(case.function(*args), expected)
    assert_same_bits(jax.jit(case.function)(*args), expected)
    if case in SMOOTH:
        assert not any(np.any(leaf) for leaf in jax.tree.leaves(jax.jit(gradient(case))(*args)))


@over(CASES)
def test_vmap_of_any_arguments(case, rng):
    draws = [case.arguments(rng, TOKENS) for _ in range(3)]
    every, plain = range(len(draws[0])), jax.jit(case.function).lower(*draws[0])
    with_tokens = tuple(i for i in every if case.token_axes[i] is not None)
    for mapped in {*((i,) for i in every), with_tokens, tuple(every)} - {()}:
        examples = [[draw[i] if i in mapped else draws[0][i] for i in every] for draw in draws]
        args = [stack([d[i] for d in draws], -1) if i in mapped else draws[0][i] for i in every]
        axes = jax.tree.map(lambda i: -1 if i in mapped else None, tuple(every))  # noqa: B023
        lowered = jax.jit(jax.vmap(case.function, axes)).lower(*args)
        compiled = lowered.compile()
        assert_close(case, compiled(*args), stack([case.function(*e) for e in examples]))
        assert loops(lowered) <= loops(plain)
        if set(mapped) <= set(with_tokens) and not returns_cache(case, draws[0]):
            assert kernels(compiled) == kernels(plain.compile())


@over([case for case in CASES if None in case.token_axes])
def test_native_keeps_the_kernel_over_mapped_weights_tables_and_caches(case, rng):
    draws = [case.arguments(rng, TOKENS) for _ in range(2)]
    native = partial(case.function, implementation="native")
    compiled = compile_for(jax.vmap(native), *stack(draws))
    assert kernels(compiled) == kernels(compile_for(native, *draws[0]))
    assert_close(case, compiled(*stack(draws)), stack([native(*draw) for draw in draws]))


def returns_cache(case, args):
    """Then each example needs a cache of its own, which is the reference's job."""
    results = jax.tree.leaves(jax.eval_shape(case.function, *args))
    shared = [a for a, axis in zip(args, case.token_axes, strict=True) if axis is None]
    shapes = {leaf.shape for leaf in jax.tree.leaves(shared)}
    return case.inference_only and any(result.shape in shapes for result in results)


@over(CASES)
def test_nested_vmap_and_scan(case, rng):
    draws = [case.arguments(rng, TOKENS) for _ in range(2)]
    fixed = [axis is None for axis in case.token_axes]
    draws[1] = tuple(draws[0][i] if f else draws[1][i] for i, f in enumerate(fixed))
    expected = stack([case.function(*draw) for draw in draws])
    scanned = jax.lax.scan(lambda _, args: (None, case.function(*args)), None, stack(draws))[1]
    assert_close(case, scanned, expected)

    axes = tuple(None if f else 0 for f in fixed)
    args = [draws[0][i] if f else stack([stack(draws)[i]] * 3) for i, f in enumerate(fixed)]
    nested = jax.jit(jax.vmap(jax.vmap(case.function, axes), axes))(*args)
    assert_close(case, nested, stack([expected] * 3))


@over(SMOOTH)
def test_gradients(case, rng):
    args = case.arguments(rng, TOKENS)
    expected = jax.jit(gradient(case, "reference"))(*args)
    assert_close(case, jax.jit(gradient(case))(*args), expected, slack=5)
    assert_close(case, jax.jit(gradient(case, wrap=jax.checkpoint))(*args), expected, slack=5)
    for i, one in zip(case.differentiable, expected, strict=True):
        assert_close(case, jax.jit(jax.grad(loss(case), i))(*args), one, slack=5)


@over(SMOOTH)
def test_jvp_second_derivatives_and_per_example_gradients(case, rng):
    args, other = case.arguments(rng, TOKENS), case.arguments(rng, TOKENS)
    point, direction = ([a[i] for i in case.differentiable] for a in (args, other))

    def derivatives(implementation):
        def scalar(values):
            replaced = dict(zip(case.differentiable, values, strict=True))
            return loss(case, implementation)(*(replaced.get(i, a) for i, a in enumerate(args)))

        def slope(values):
            return jax.jvp(scalar, (values,), (direction,))[1]

        def curvature(values):
            return sum(jnp.abs(leaf * leaf).sum() for leaf in jax.grad(scalar)(values))

        return (
            jax.grad(slope)(point),
            jax.jvp(jax.grad(scalar), (point,), (direction,))[1],
            jax.grad(curvature)(point),
            jax.vmap(jax.grad(scalar))(stack([point, direction])),
            jax.vmap(slope)(stack([point, direction])),
        )

    run = jax.jit(derivatives, static_argnums=0)
    assert_close(case, run(None), run("reference"), slack=50)


@over([case for case in CASES if case.inference_only])
def test_cache_ops_refuse_derivatives(case, rng):
    args = case.arguments(rng, TOKENS)
    with pytest.raises(TypeError, match=r"no derivative.*to train, use"):
        gradient(case)(*args)
    with pytest.raises(TypeError, match=r"no derivative.*to train, use"):
        jax.eval_shape(gradient(case, wrap=jax.vmap), *stack([args]))


def place(case, split, args, axis_type):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (axis_type,) * 2, devices=jax.devices("cpu"))
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), case.splits[split])
    return mesh, jax.device_put(tuple(args), shardings)


@every_split
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
def test_sharded_jit(case, split, axis_type, rng):
    args = case.arguments(rng, TOKENS)
    mesh, sharded = place(case, split, args, axis_type)
    compiled = compile_for(case.function, *sharded)
    assert bool(kernels(compiled)) == case.has_kernel
    assert set(collectives(compiled)) <= ({"all-reduce"} if split in case.all_reduces else set())
    assert_close(case, compiled(*sharded), case.function(*args))
    assert_close(case, case.function(*sharded, implementation="reference"), case.function(*args))
    if case in SMOOTH:
        with jax.set_mesh(mesh):
            compiled = compile_for(gradient(case), *sharded)
            actual = compiled(*sharded)
        assert set(collectives(compiled)) <= {"all-reduce"}
        assert_close(case, actual, jax.jit(gradient(case))(*args), slack=5)


@over(CASES)
def test_shard_map(case, rng):
    """Each device has its own tokens, and all share the other arguments."""
    draws = [case.arguments(rng, TOKENS) for _ in range(2)]
    fixed = [axis is None for axis in case.token_axes]
    args = [draws[0][i] if f else stack(draws)[i] for i, f in enumerate(fixed)]
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])

    def on_devices(function):
        def body(*shards):
            pairs = zip(shards, fixed, strict=True)
            own = (x if f else jax.tree.map(lambda leaf: leaf[0], x) for x, f in pairs)
            return jax.tree.map(lambda leaf: leaf[None], function(*own))

        specs = tuple(P() if f else P("x") for f in fixed)
        return jax.shard_map(body, mesh=mesh, in_specs=specs, out_specs=P("x"))

    batched = partial(jax.vmap, in_axes=tuple(None if f else 0 for f in fixed))
    compiled = compile_for(on_devices(case.function), *args)
    assert bool(kernels(compiled)) == case.has_kernel and not collectives(compiled)
    assert_close(case, compiled(*args), jax.jit(batched(case.function))(*args))
    if case in SMOOTH:
        expected = jax.jit(gradient(case, wrap=batched))(*args)
        assert_close(case, jax.jit(gradient(case, wrap=on_devices))(*args), expected, slack=5)


@over(CASES)
def test_other_platforms_get_the_reference(case, rng):
    traced = jax.jit(case.function).trace(*case.arguments(rng, TOKENS))
    assert "@jaxkernels_" not in traced.lower(lowering_platforms=("tpu",)).as_text()


@over([case for case in CASES if not case.name.startswith(("paged_", "latent_"))])
def test_export_for_any_number_of_tokens(case, rng):
    if case.name == "linear_quantised" and (emulator.LANES or jax.default_backend() != "cpu"):
        pytest.skip("a GPU picks its kernel by the number of tokens")
    args, function = case.arguments(rng, TOKENS), jax.jit(case.function)
    shapes = tuple(None if axis is None else "_, " * axis + "n, ..." for axis in case.token_axes)
    export = jax.export.export(function, disabled_checks=jk.export_checks())
    exported = export(*jax.export.symbolic_args_specs(args, shapes))
    assert_close(case, exported.call(*args), function(*args))


@over(CASES)
def test_export(case, rng):
    args, function = case.arguments(rng, TOKENS), jax.jit(case.function)
    exported = jax.export.export(function, disabled_checks=jk.export_checks())(*args)
    assert_same_bits(exported.call(*args), function(*args))
    pytest.importorskip("flatbuffers")
    assert_same_bits(jax.export.deserialize(exported.serialize()).call(*args), function(*args))
