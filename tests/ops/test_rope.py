"""rope, apply_rotary and qk_norm_rope."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxkernels as jk
from tests.support import (
    assert_rows_close,
    assert_same_bits,
    both_implementations,
    compile_for,
    every_dtype,
    f64,
    kernels,
    normal,
    oracle,
)

ROWS = 50
MROPE = {"mrope_section": (11, 11, 10), "mrope_interleaved": True}


class Setup(NamedTuple):
    tokens: tuple
    heads: int
    kv_heads: int
    head_dim: int
    rotary: int
    table_dtype: str
    options: dict

    def draw(self, rng, dtype):
        q, k = (normal(rng, (*self.tokens, n, self.head_dim), dtype) for n in self[1:3])
        axes = (3,) if "mrope_section" in self.options else ()
        angles = rng.uniform(-np.pi, np.pi, (ROWS, self.rotary // 2))
        table = np.concatenate([np.cos(angles), np.sin(angles)], 1)
        if self.table_dtype == "complex64":
            table = np.exp(1j * angles)
        positions = rng.integers(0, ROWS, (*axes, *self.tokens))
        return q, k, positions, table.astype(jnp.dtype(self.table_dtype))


SETUPS = [
    Setup((2, 5), 14, 2, 128, 128, "float32", {}),
    Setup((), 200, 3, 64, 64, "complex64", {"interleaved": True}),
    Setup((7,), 3, 1, 256, 64, "bfloat16", MROPE),
    Setup((3,), 5, 2, 88, 48, "float16", {"interleaved": True, "rotary_last": True}),
    Setup((4,), 2, 2, 96, 96, "complex64", {"mrope_section": (14, 17, 17), "inverse": True}),
    Setup((5,), 2, 1, 64, 64, "float32", {**MROPE, "interleaved": True}),
    Setup((3,), 3, 2, 37, 22, "float32", {"rotary_last": True, "mrope_section": (3, 0, 8)}),
    Setup((2,), 2, 1, 15, 6, "complex64", {"interleaved": True, "inverse": True}),
    Setup((2,), 2, 1, 1100, 1040, "float32", {}),
    Setup((2,), 1, 1, 600, 530, "bfloat16", {"interleaved": True, "rotary_last": True}),
]
every_setup = pytest.mark.parametrize("setup", SETUPS, ids=lambda s: f"D{s.head_dim}-R{s.rotary}")


def turned_back(grad, positions, table, options):
    return oracle.rope(grad, positions, table, **options | {"inverse": "inverse" not in options})


@partial(jax.jit, static_argnums=0)
def with_gradients(function, cotangents, primals, *constants):
    results, pull_back = jax.vjp(lambda p: function(*p, *constants), primals)
    return results, pull_back(cotangents)[0]


@every_dtype
@every_setup
def test_rope(setup, dtype, rng):
    q, k, positions, table = setup.draw(rng, dtype)
    grads = setup.draw(rng, dtype)[:2]
    function = partial(jk.rope, **setup.options)
    results, gradients = with_gradients(function, grads, (q, k), positions, table)
    for x, y, y_grad, x_grad in zip((q, k), results, grads, gradients, strict=True):
        assert_rows_close(y, oracle.rope(x, positions, table, **setup.options), dtype)
        assert_rows_close(x_grad, turned_back(y_grad, positions, table, setup.options), dtype)


def check_qk_norm_rope(setup, dtype, rng, add):
    q, k, positions, table = setup.draw(rng, dtype)
    residual, grads, sum_grads = (setup.draw(rng, dtype)[:2] for _ in range(3))
    weights = normal(rng, setup.head_dim), normal(rng, setup.head_dim, "bfloat16")
    norm = {"eps": 1e-5, "weight_offset": 0.5}

    def function(q, k, weights, residual, *rotation):
        return jk.qk_norm_rope(
            q, k, *rotation, *weights, residual=residual, **norm, **setup.options
        )

    primals = q, k, weights, residual if add else None
    cotangents = grads + sum_grads if add else grads
    results, gradients = with_gradients(function, cotangents, primals, positions, table)
    for i, x in enumerate((q, k)):
        if add:
            x = oracle.rounded_sum(x, residual[i])
            assert_same_bits(results[2 + i], x)
            assert_same_bits(gradients[3][i], gradients[i])
        y = oracle.rope(oracle.rms_norm(x, weights[i], **norm), positions, table, **setup.options)
        assert_rows_close(results[i], y, dtype)
        back = turned_back(grads[i], positions, table, setup.options)
        x_grad, weight_grad = oracle.rms_norm_grads(back, x, weights[i], **norm)
        assert_rows_close(gradients[i], x_grad + f64(sum_grads[i]) * add, dtype)
        assert_rows_close(gradients[2][i], weight_grad, weights[i].dtype)
    assert_same_bits(with_gradients(function, cotangents, primals, positions, table)[1], gradients)


@every_dtype
@every_setup
def test_qk_norm_rope(setup, dtype, rng):
    check_qk_norm_rope(setup, dtype, rng, add=dtype != "float16")


@pytest.mark.parametrize("options", [{}, {"interleaved": True}])
def test_enough_tokens_for_threads_to_take_runs_of_heads(options, rng):
    tokens = 22000 if jax.default_backend() == "gpu" else 300
    check_qk_norm_rope(Setup((tokens,), 11, 3, 96, 64, "float32", options), "bfloat16", rng, True)


@every_dtype
@pytest.mark.parametrize(("head_dim", "size"), [(128, 128), (80, 32), (21, 10)])
def test_apply_rotary_with_unequal_halves(head_dim, size, dtype, rng):
    q, k, q_grad, k_grad = (normal(rng, (2, 3, n, head_dim), dtype) for n in (4, 1, 4, 1))
    cos, sin = normal(rng, (3, size), dtype), normal(rng, (1, 3, size))
    eye = np.eye(size)
    rotate_half = np.concatenate([-eye[:, size // 2 :], eye[:, : size // 2]], 1)
    matrices = np.tile(np.eye(head_dim), (3, 1, 1))
    matrices[:, :size, :size] = eye * f64(cos)[:, None] + rotate_half * f64(sin)[0, :, None]
    results, gradients = with_gradients(jk.apply_rotary, (q_grad, k_grad), (q, k), cos, sin)
    for x, y, y_grad, x_grad in zip((q, k), results, (q_grad, k_grad), gradients, strict=True):
        assert_rows_close(y, f64(x) @ matrices, dtype)
        assert_rows_close(x_grad, f64(y_grad) @ matrices.mT, dtype)


@both_implementations
@pytest.mark.parametrize("setup", [SETUPS[i] for i in (0, 2, 4, 6)], ids=str)
def test_a_bad_position_gives_nan_only_in_what_it_turns(setup, implementation, rng):
    q, k, positions, table = setup.draw(rng, "float32")
    positions.flat[[0, 4, -1]] = -1, ROWS, 2**32 + 1
    k.flat[5] = np.nan
    results = jk.rope(q, k, positions, table, implementation=implementation, **setup.options)
    for x, y in zip((q, k), results, strict=True):
        assert_rows_close(y, oracle.rope(x, positions, table, **setup.options))


@pytest.mark.parametrize("index", ["int8", "uint8", "uint32", "int64", "uint64"])
def test_any_integer_type_and_no_wrapping(index, rng):
    q, table = normal(rng, (2, 1, 16)), normal(rng, (ROWS, 16))
    positions = np.array([3, np.iinfo(index).max // 2 + 4], index)
    with jax.enable_x64():
        out, none = jk.rope(q, None, jnp.asarray(positions), table)
    assert none is None and np.isnan(out[1]).all()
    assert_rows_close(out[0], oracle.rope(q[0], 3, table))


@pytest.mark.parametrize(
    "position", [2**32 + 1, np.int64(2**32 + 1), np.uint64(2**32 + 1)], ids=repr
)
def test_a_large_scalar_position_does_not_wrap(position):
    assert np.isnan(jk.rope(jnp.ones((1, 2)), None, position, jk.rope_table(2, 2))[0]).all()


@pytest.mark.parametrize("dtype", ["complex64", "bfloat16"])
def test_a_table_is_read_where_it_lies(dtype):
    q, table = np.ones((3, 2, 16), "float32"), jax.ShapeDtypeStruct((2**20, 8), dtype)
    compiled = compile_for(lambda q, table: jk.rope(q, None, 1, table), q, table)
    assert compiled.memory_analysis().temp_size_in_bytes < 2**20


def test_alternating_cosines_and_sines_viewed_as_complex(rng):
    q, pairs, positions = normal(rng, (3, 2, 8)), normal(rng, (ROWS, 4, 2)), np.arange(3)

    def loss(table):
        return jnp.sin(jk.rope(q, None, positions, table)[0]).sum()

    viewed = jax.value_and_grad(lambda pairs: loss(pairs.reshape(ROWS, 8).view(jnp.complex64)))
    real = jax.value_and_grad(lambda pairs: loss(pairs.mT.reshape(ROWS, 8)))
    for ours, theirs in zip(viewed(pairs), real(pairs), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_positions_broadcast(rng):
    q, table, positions = normal(rng, (2, 3, 1, 8)), normal(rng, (ROWS, 8)), np.arange(3)
    assert_rows_close(jk.rope(q, None, positions, table)[0], oracle.rope(q, positions, table))


def test_angles_are_not_rounded_to_bfloat16():
    q = jnp.array([[1, 0]], jnp.bfloat16)
    out, _ = jk.rope(q, None, 257, jk.rope_table(2, 300, dtype=jnp.bfloat16))
    assert float(out[0, 0]) == pytest.approx(0.8203, abs=1e-4)


def test_products_are_not_rounded():
    q, table = jnp.array([[91, 91.5]], jnp.bfloat16), jnp.full((1, 2), 0.70703125, jnp.bfloat16)
    assert float(jk.rope(q, None, 0, table)[0][0, 0]) == pytest.approx(-0.3535, abs=1e-4)


def test_a_shared_key_is_rotated_once():
    _, k = jk.rope(jnp.ones((2, 2)), jnp.array([[1.0, 0.0]]), 1, jk.rope_table(2, 2))
    np.testing.assert_allclose(k, [[0.540, 0.841]], atol=1e-3)


def test_interleaved_mrope_takes_the_axes_in_turn():
    table, q = jk.rope_table(64, 10), jnp.ones((1, 256))
    out, _ = jk.qk_norm_rope(q, q, np.array([0, 5, 9]), table, None, None, eps=0.0, **MROPE)
    pairs = np.arange(32)
    rows = f64(table)[np.array([0, 5, 9])[pairs % 3]]
    cos, sin = rows[pairs, pairs], rows[pairs, pairs + 32]
    np.testing.assert_allclose(out[0], np.r_[cos - sin, cos + sin, np.ones(192)], atol=1e-6)


def test_float16_zeros_with_a_tiny_eps():
    q = np.zeros((2, 3, 64), "float16")
    assert not np.any(jk.qk_norm_rope(q, q, 1, jk.rope_table(64, 2), None, None, eps=1e-8))


DIFFERENTIABLE = {
    "rope": lambda q, k, table, w: jk.rope(q, k, np.arange(3), table),
    "apply_rotary": lambda q, k, table, w: jk.apply_rotary(q, k, table, table[::-1]),
    "qk_norm_rope": lambda q, k, table, w: jk.qk_norm_rope(q, k, np.arange(3), table, w, 2 * w),
    "dsv4_q_norm_rope": lambda q, k, table, w: [jk.dsv4.q_norm_rope(q, np.arange(3), table)],
    "rope_qkv": lambda q, k, table, w: jk.rope_qkv(
        jnp.hstack([q, k, k]).reshape(3, -1),
        np.arange(3),
        table,
        num_heads=2,
        num_kv_heads=1,
        qk_norm=(w, None),
    ),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_derivatives_are_native_and_match_differences(name, rng):
    args = tuple(normal(rng, shape) for shape in ((3, 2, 16), (3, 1, 16), (3, 8), (16,)))
    check_grads(jax.jit(DIFFERENTIABLE[name]), args, order=2, eps=1e-3, atol=3e-2, rtol=3e-2)
    gradient = jax.grad(lambda *a: sum((y**2).sum() for y in DIFFERENTIABLE[name](*a)), (0, 1, 3))
    assert kernels(compile_for(gradient, *args)) == {name: 1, f"{name}_backward": 1}


def test_rope_saves_no_activations_and_is_its_own_transpose(rng):
    q, table = normal(rng, (5, 3, 16)), jk.rope_table(16, 5)

    def turn(q, **options):
        return jk.rope(q, None, np.arange(5), table, **options)[0]

    assert all(leaf.shape != q.shape for leaf in jax.tree.leaves(jax.vjp(turn, q)[1]))
    assert_rows_close(jax.linear_transpose(turn, q)(q)[0], turn(q, inverse=True))


Q, TABLE, THREE = np.ones((2, 3, 8), "float32"), np.ones((4, 8), "float32"), np.zeros((3, 2), int)


@pytest.mark.parametrize(
    "op", [jk.rope, partial(jk.qk_norm_rope, q_weight=None, k_weight=None)], ids=["rope", "norm"]
)
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"table": np.ones((4, 10), "float32")}, ValueError, "rope: table must .* 8, got 10"),
        ({"table": np.ones((4, 5), "complex64")}, ValueError, "table must .* 8, got 10"),
        ({"table": TABLE[:, :3]}, ValueError, "table must have an even"),
        ({"table": TABLE.astype("int32")}, TypeError, "table must be float32"),
        ({"positions": THREE, "mrope_section": [1, 1, 1]}, ValueError, "must sum to R/2 = 4"),
        ({"mrope_section": (2, 1, 1)}, ValueError, r"positions must have shape \(3, 2\)"),
        ({"positions": THREE}, ValueError, r"positions must broadcast to \(2,\)"),
        ({"positions": 1.0}, TypeError, "positions must be integers"),
        ({"k": Q[:1]}, ValueError, "k must have shape"),
        ({"k": Q.astype("float16")}, TypeError, "k must be float32"),
    ],
)
def test_bad_arguments(op, change, error, message):
    with pytest.raises(error, match=message):
        op(**{"q": Q, "k": Q, "positions": THREE[0], "table": TABLE} | change)


@pytest.mark.parametrize("residual", [(Q, Q[:, :1]), (Q[:1], Q), Q])
def test_a_residual_of_another_shape(residual):
    with pytest.raises(ValueError, match="qk_norm_rope: residual"):
        jk.qk_norm_rope(Q, Q, 0, TABLE, None, None, residual=residual)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "complex64"])
def test_a_table_gradient_sums_repeated_positions_in_float32_and_repeats(dtype, rng):
    q, out_grad = normal(rng, (2, 3000, 1, 16))
    positions = rng.integers(0, 3, 3000, np.int32)
    table = (
        normal(rng, (3, 16)).view(dtype) if dtype == "complex64" else normal(rng, (3, 16), dtype)
    )
    gradient = jax.jit(jax.grad(lambda t: (jk.rope(q, None, positions, t)[0] * out_grad).sum()))

    (a, b), (a_grad, b_grad) = (np.split(f64(x[:, 0]), 2, -1) for x in (q, out_grad))
    expected = np.zeros((3, 16))
    np.add.at(expected, positions, np.hstack([a * a_grad + b * b_grad, a * b_grad - b * a_grad]))
    actual = gradient(table)
    assert_same_bits([gradient(table) for _ in range(5)], [actual] * 5)
    if dtype == "complex64":  # JAX's gradient is the conjugate.
        actual = jnp.hstack([actual.real, -actual.imag])
    assert_rows_close(actual, expected)
