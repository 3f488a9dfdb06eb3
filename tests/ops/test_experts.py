"""`experts` and `ragged_dot`, against float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxkernels as jk
from tests.support import (
    SEEDS,
    TOLERANCE,
    assert_same_bits,
    both_implementations,
    collectives,
    compile_for,
    every_dtype,
    f64,
    kernels,
    normal,
    oracle,
)
from tests.support.quantized import random_fp8, random_weight

FLOATS = ("x", "gate_up", "down", "weights", "gate_up_bias", "down_bias")


def layer_oracle(y_grad, ids, activation="swiglu", shards=1, **arrays):
    """The result, and the gradient of each array. One expert at a time, in float64."""
    x, gate_up, down, weights, first_bias, second_bias = (f64(arrays.get(name)) for name in FLOATS)
    y, grads = np.zeros_like(x), {name: np.zeros(array.shape) for name, array in arrays.items()}
    for e in np.intersect1d(ids, range(len(down))):
        tokens, k = np.nonzero(ids == e)
        halves = x[tokens] @ gate_up[e].T + (0 if first_bias is None else first_bias[e])
        gate, up = halves.reshape(len(tokens), shards, 2, -1).transpose(2, 0, 1, 3)
        hidden = oracle.activate(gate, up, activation).reshape(len(tokens), -1)
        out = hidden @ down[e].T + (0 if second_bias is None else second_bias[e])
        np.add.at(y, tokens, out * weights[tokens, k, None])

        out_grad = f64(y_grad)[tokens] * weights[tokens, k, None]
        hidden_grad = (out_grad @ down[e]).reshape(gate.shape)
        steps = (gate + 1e-30j, up), (gate, up + 1e-30j)
        slopes = [oracle.activate(*step, activation).imag * 1e30 for step in steps]
        halves_grad = np.stack([hidden_grad * slope for slope in slopes], 2).reshape(halves.shape)
        np.add.at(grads["x"], tokens, halves_grad @ gate_up[e])
        grads["weights"][tokens, k] = (out * f64(y_grad)[tokens]).sum(1)
        grads["gate_up"][e], grads["down"][e] = halves_grad.T @ x[tokens], out_grad.T @ hidden
        for name, rows in ("gate_up_bias", halves_grad), ("down_bias", out_grad):
            if name in grads:
                grads[name][e] = rows.sum(0)
    y[((ids < -1) | (ids >= len(down))).any(1)] = np.nan
    return y, grads


def assert_close(actual, expected, tolerance, name=""):
    """As a whole, and with no single value far off."""
    assert actual.shape == expected.shape
    np.testing.assert_array_equal(np.isnan(f64(actual)), np.isnan(expected), name)
    error, expected = np.nan_to_num(f64(actual) - expected), np.nan_to_num(expected)
    assert np.linalg.norm(error) <= tolerance * np.linalg.norm(expected), name
    assert np.abs(error).max() <= 4 * tolerance * np.abs(expected).max(), name


def stack(rng, kind, shape):
    """Matrices of a float type or a qtype, and their values."""
    if kind in TOLERANCE:
        values = (normal(rng, shape) * shape[2] ** -0.5).astype(jnp.dtype(kind))
        return values, values
    if kind == "FP8":
        return random_fp8(rng, shape)
    weight, values = random_weight(rng, kind, (shape[0] * shape[1], shape[2]))
    by_expert = jax.tree.map(
        lambda p: np.reshape(np.asarray(p), (*shape[:2], *p.shape[1:])), weight
    )
    return by_expert, values.reshape(shape)


def draw_ids(rng, routing, tokens, choices, experts):
    """Skewed routing gives one expert most rows, and leaves the last with none."""
    if routing == "balanced":
        return np.argsort(rng.random((tokens, experts)))[:, :choices].astype(np.int32)
    ids = rng.integers(0, experts - 1, (tokens, choices), np.int32)
    ids[rng.random(ids.shape) < 0.5] = 1
    if routing == "padded":
        ids[rng.random(ids.shape) < 0.2] = -1
        ids[tokens // 2 + 1 :: 7, 0] = rng.choice([-2, experts, 2**31 - 1])
    return ids


def check_layer(rng, ids, sizes, kind, dtype, biases=False, **options):
    """`sizes` is E, W and F. Whatever is not used holds NaN."""
    (experts, width, features), is_dense = sizes, kind in TOLERANCE
    gate_up, first = stack(rng, kind, (experts, 2 * features, width))
    down, second = stack(rng, kind, (experts, width, features))
    x = (normal(rng, (len(ids), width)) / (f64(first).std() * width**0.5)).astype(jnp.dtype(dtype))
    arrays = {"x": x, "weights": np.where(ids == -1, np.nan, rng.random(ids.shape)).astype("f")}
    if biases:
        arrays["gate_up_bias"] = normal(rng, (experts, 2 * features), dtype)
        arrays["down_bias"] = normal(rng, (experts, width), dtype)
    frozen = {} if is_dense else {"gate_up": gate_up, "down": down}
    arrays |= {"gate_up": gate_up, "down": down} if is_dense else {}
    for name in arrays.keys() - {"x", "weights"}:
        arrays[name][np.setdiff1d(range(experts), ids)] = np.nan
    y_grad = normal(rng, x.shape, dtype)

    @jax.jit
    def run(arrays, frozen, ids):
        layer = functools.partial(jk.experts, **frozen, ids=ids, **options, implementation="native")
        y, pull_back = jax.vjp(lambda arrays: layer(**arrays), arrays)
        return y, pull_back(y_grad)[0]

    y, grads = run(arrays, frozen, ids)
    expected = layer_oracle(y_grad, ids, **arrays | {"gate_up": first, "down": second}, **options)
    tolerance = max(TOLERANCE[dtype], TOLERANCE[kind]) if is_dense else 0.02
    assert y.dtype == x.dtype
    assert_close(y, expected[0], tolerance)
    for name, grad in grads.items():
        assert grad.dtype == arrays[name].dtype
        assert_close(grad, expected[1][name], 3 * tolerance, name)
    assert_same_bits(run(arrays, frozen, ids), (y, grads))


@pytest.mark.parametrize("seed", SEEDS[::3])
@pytest.mark.parametrize("kind", [*TOLERANCE, *jk.QuantizedTensor.QTYPES, "FP8"])
def test_any_routing_and_type(kind, seed, rng):
    rng = np.random.default_rng([seed, rng.integers(2**32)])
    step = 256 if kind[-1] in "KS" else 32 if kind[0] in "QIM" else rng.choice([3, 8, 40])
    most = 1 if step == 256 else 5
    width, features = (int(step * n) for n in rng.integers(1, most + 1, 2))
    experts, tokens = int(rng.integers(3, 9)), rng.choice([1, 2, 7, 30, 90])
    ids = draw_ids(rng, rng.choice(["balanced", "skewed", "padded"]), tokens, 3, experts)
    dtype = kind if kind in TOLERANCE else str(rng.choice(["bfloat16", "bfloat16", "float32"]))
    activation = ["swiglu", "geglu", jk.SwiGLU(7.0, 1.702, 1.0)][rng.integers(3)]
    options = {
        "activation": activation,
        "shards": 1 + int(features % 2 == 0 and rng.random() < 0.5),
    }
    check_layer(rng, ids, (experts, width, features), kind, dtype, rng.random() < 0.5, **options)


@pytest.mark.parametrize("kind", ["bfloat16", "MXFP4"])
@pytest.mark.parametrize("routing", ["balanced", "skewed", "padded"])
def test_more_experts_than_a_warp_has_lanes(kind, routing, rng):
    check_layer(rng, draw_ids(rng, routing, 40, 4, 70), (70, 32, 32), kind, "bfloat16", True)


@pytest.mark.parametrize("kind", ["bfloat16", "float32", "Q8_0"])
def test_groups_around_a_tile_and_every_token_on_one_expert(kind, rng):
    sizes, dtype = (5, 96, 160), "float32" if kind == "float32" else "bfloat16"
    ids = rng.permutation(np.repeat(np.int32([0, 2, 3]), [1, 127, 129]))[:, None]
    check_layer(rng, ids, sizes, kind, dtype)
    check_layer(rng, np.full((1200, 1), 4, np.int32), (5, 32, 32), kind, dtype)


@pytest.mark.parametrize("kind", ["bfloat16", "MXFP4"])
def test_the_width_of_gpt_oss(kind, rng):
    check_layer(rng, np.int32([[1, 0], [0, -1]]), (2, 64, 2880), kind, "bfloat16", True)


def test_float32_weights_under_bfloat16(rng):
    for tokens in (2, 40):
        check_layer(rng, draw_ids(rng, "skewed", tokens, 2, 4), (4, 40, 24), "float32", "bfloat16")


@pytest.mark.parametrize("kind", ["bfloat16", "float16", "Q4_K", "Q8_0"])
@pytest.mark.parametrize(("tokens", "biases"), [(100, True), (300, False), (1500, True)])
def test_enough_tiles_for_every_multiprocessor(kind, tokens, biases, rng):
    if jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    sizes = (12, 1280, 768) if kind == "Q4_K" else (12, 1184, 800)
    dtype = kind if kind in TOLERANCE else "bfloat16"
    check_layer(rng, draw_ids(rng, "padded", tokens, 4, 12), sizes, kind, dtype, biases)


def small_layer(rng, tokens=8):
    arrays = normal(rng, (tokens, 16)), normal(rng, (4, 24, 16)) / 4, normal(rng, (4, 16, 12)) / 4
    return *arrays, draw_ids(rng, "padded", tokens, 2, 4), rng.random((tokens, 2), np.float32)


def test_the_backward_pass_saves_only_the_first_product(rng):
    *arrays, ids, weights = small_layer(rng, 64)
    _, pull_back = jax.vjp(lambda *arrays: jk.experts(*arrays, ids, weights), *arrays)
    given = {array.shape for array in (*arrays, ids)}
    assert {saved.shape for saved in jax.tree.leaves(pull_back)} - given == {(64, 2, 24)}


@pytest.mark.parametrize("tokens", [1, 40])
def test_exact_results_are_the_same_under_a_gradient(tokens, rng):
    """The forward pass then also writes out its first product."""
    *arrays, ids, weights = small_layer(rng, tokens)
    arrays = [array.astype(jnp.bfloat16) for array in arrays]
    run = functools.partial(jk.experts, ids=ids, weights=weights, exact=True)
    assert_same_bits(jax.vjp(run, *arrays)[0], run(*arrays))


def test_one_token_is_not_sorted(rng):
    assert kernels(compile_for(jk.experts, *small_layer(rng, 1))) == {
        "grouped_product": 2,
        "combine": 1,
    }


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize("split", ["experts", "width"])
def test_split_tokens_with_split_experts_or_width(axis_type, split, rng):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2, devices=jax.devices("cpu"))
    *arrays, ids, weights = small_layer(rng)
    arrays = dict(
        zip(FLOATS, (*arrays, weights, normal(rng, (4, 24)), normal(rng, (4, 16))), strict=True)
    )
    specs = dict.fromkeys(FLOATS, P("model")) | dict.fromkeys(("x", "weights"), P("data"))
    if split == "width":
        specs.update(gate_up=P(None, "model"), down=P(None, None, "model"))
        specs.update(gate_up_bias=P(None, "model"), down_bias=P())
    placed = {
        name: jax.device_put(a, NamedSharding(mesh, specs[name])) for name, a in arrays.items()
    }
    layer, y_grad = (lambda arrays: jk.experts(**arrays, ids=ids, shards=2)), normal(rng, (8, 16))
    forward = compile_for(layer, placed)
    assert collectives(forward) == {"all-reduce": 1}
    grads = jax.jit(jax.grad(lambda arrays: (layer(arrays) * y_grad).sum()))(placed)
    y, expected = layer_oracle(y_grad, ids, shards=2, **arrays)
    assert_close(forward(placed), y, 2e-5)
    for name in FLOATS:
        assert_close(grads[name], expected[name], 6e-5, name)


@pytest.mark.large
def test_weights_past_element_2_to_the_31(rng):
    gate_up, down = (
        stack(rng, "bfloat16", shape)[0] for shape in ((1, 2048, 2048), (1, 2048, 1024))
    )
    x, ids, weights = (
        normal(rng, (40, 2048), "bfloat16"),
        np.zeros((40, 1), np.int32),
        np.ones((40, 1), "f"),
    )
    y, _ = layer_oracle(x, ids, x=x, gate_up=gate_up, down=down, weights=weights)
    last = [jnp.pad(matrix, ((513, 0), (0, 0), (0, 0))) for matrix in (gate_up, down)]
    for n in (1, 40):
        assert_close(jk.experts(x[:n], *last, ids[:n] + 513, weights[:n]), y[:n], 6e-3)


ONE_MATRIX = jk.QuantizedTensor(
    np.zeros((16, 1, 32), "u1"), None, np.zeros((16, 1, 2), "u1"), "Q8_0"
)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gate_up": np.zeros((24, 16), "f")}, r"gate_up must be \[E, out, in\]"),
        ({"gate_up": np.zeros((4, 24, 15), "f")}, r"gate_up must be \[E, 2F, 16\]"),
        ({"down": ONE_MATRIX}, r"down must be \[E, out, in\]"),
        ({"shards": 5}, "gate_up must be .* divisible by 10"),
        ({"down": np.zeros((4, 12, 16), "f")}, r"down must have shape \(4, 16, 12\)"),
        ({"ids": np.zeros((7, 2), int)}, r"ids must be \[..., K\]"),
        ({"weights": np.zeros((8, 3), "f")}, r"weights must have shape \(8, 2\)"),
        ({"down_bias": np.zeros(16, "f")}, r"down_bias must have shape \(4, 16\)"),
    ],
)
def test_bad_arguments(changes, message, rng):
    arguments = dict(zip(("x", "gate_up", "down", "ids", "weights"), small_layer(rng), strict=True))
    with pytest.raises(ValueError, match=f"experts: {message}"):
        jk.experts(**arguments | changes)


def ragged_results(lhs, rhs, sizes, y_grad, **options):
    y, pull_back = jax.vjp(lambda *both: jk.ragged_dot(*both, sizes, **options), lhs, rhs)
    return y, *pull_back(y_grad)


@every_dtype
@pytest.mark.parametrize(
    ("sizes", "inputs", "outputs"),
    [((1, 0, 127, 129, 0), 72, 136), ((3, 0, 2), 33, 7), ((700, 0, 1500, 420), 1088, 1160)],
)
def test_ragged_dot_and_its_gradients(dtype, sizes, inputs, outputs, rng):
    if inputs > 1000 and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    starts = np.cumsum([0, *sizes])
    lhs, y_grad = (normal(rng, (starts[-1] + 9, n), dtype) for n in (inputs, outputs))
    rhs = normal(rng, (len(sizes), inputs, outputs), dtype)
    lhs[starts[-1] :] = rhs[1] = np.nan
    expected = [np.zeros(array.shape) for array in (y_grad, lhs, rhs)]
    for g, rows in enumerate(map(slice, starts[:-1], starts[1:])):
        expected[0][rows] = f64(lhs[rows]) @ f64(rhs[g])
        expected[1][rows] = f64(y_grad[rows]) @ f64(rhs[g]).T
        expected[2][g] = f64(lhs[rows]).T @ f64(y_grad[rows])
    results, again = (jax.jit(ragged_results)(lhs, rhs, np.int32(sizes), y_grad) for _ in range(2))
    assert_same_bits(again, results)
    for actual, wanted in zip(results, expected, strict=True):
        assert actual.dtype == lhs.dtype
        assert_close(actual, wanted, TOLERANCE[dtype])
    wide = jk.ragged_dot(lhs, rhs, np.int32(sizes), preferred_element_type=jnp.float32)
    assert_close(wide, expected[0], TOLERANCE["float32"])


@both_implementations
def test_ragged_dot_equals_jax_s_and_bad_sizes_give_nan(implementation, rng):
    lhs, rhs, y_grad = normal(rng, (9, 8)), normal(rng, (3, 8, 8)), normal(rng, (9, 8))
    run = jax.jit(functools.partial(ragged_results, implementation=implementation))
    sizes = np.int32([2, 0, 5])
    assert_close(run(lhs, rhs, sizes, y_grad)[0], f64(jax.lax.ragged_dot(lhs, rhs, sizes)), 2e-5)
    for sizes in ([4, -1, 2], [4, 4, 2], [2**31 - 1, 2**31 - 1, 3]):
        y, *gradients = run(lhs, rhs, np.int32(sizes), y_grad)
        assert np.isnan(y).all() and not any(map(np.any, gradients))
