import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxkernels as jk
from tests import emulator
from tests.support import (
    assert_rows_close,
    assert_same_bits,
    both_implementations,
    compile_for,
    every_dtype,
    f64,
    normal,
)
from tests.support.quantized import every_qtype, random_weight

IDS = np.array([[3, 0, -1, 5], [6, 3, 2**31 - 1, -(2**31)]], np.int32)


def rows_or_nan(values, ids):
    valid = (ids >= 0) & (ids < len(values))
    return np.where(valid[..., None], values[np.where(valid, ids, 0)], np.nan)


@every_qtype
def test_quantised_rows(qtype, rng):
    weight, values = random_weight(rng, qtype, (6, 768))
    actual = jk.embedding(weight, IDS)
    assert actual.dtype == jnp.float32
    np.testing.assert_array_equal(actual, rows_or_nan(values, IDS))


@every_dtype
@both_implementations
def test_types(dtype, implementation, rng):
    dense = normal(rng, (6, 7), dtype)
    actual = jk.embedding(dense, IDS, implementation=implementation)
    assert actual.dtype == dense.dtype
    np.testing.assert_array_equal(f64(actual), rows_or_nan(f64(dense), IDS))
    assert jk.embedding(dense, np.uint8(5), jnp.float32).dtype == jnp.float32

    weight, values = random_weight(rng, "Q5_0", (6, 96))
    actual = jk.embedding(weight, IDS, dtype, implementation=implementation)
    np.testing.assert_array_equal(f64(actual), f64(rows_or_nan(values, IDS).astype(actual.dtype)))


@both_implementations
def test_a_scale_multiplies_rows_and_their_gradient(implementation, rng):
    weight, values = random_weight(rng, "Q4_1", (6, 96))

    def look_up(weight, dtype):
        return jk.embedding(weight, IDS, dtype, scale=2.7, implementation=implementation)

    assert_rows_close(look_up(weight, "float16"), 2.7 * rows_or_nan(values, IDS), "float16")
    rows, pull_back = jax.vjp(lambda dense: look_up(dense, "float32"), np.float32(values))
    assert_rows_close(rows, 2.7 * rows_or_nan(values, IDS), "float32")
    uses = np.array([1, 0, 0, 2, 0, 1])[:, None] * np.ones(96)
    assert_rows_close(pull_back(np.ones_like(rows))[0], 2.7 * uses, "float32")


def test_no_id_is_valid_in_an_empty_table(rng):
    for weight in (np.zeros((0, 32), np.float32), random_weight(rng, "Q8_0", (1, 32))[0][:0]):
        assert np.isnan(jk.embedding(weight, np.array([0, 2**32]))).all()


@every_dtype
def test_gradient_sums_repeats_in_float32_and_drops_bad_ids(dtype, rng):
    weight, ids = normal(rng, (5, 24), dtype), rng.integers(-1, 7, (3, 700))
    ids[ids == 2] = 3
    y_grad = normal(rng, (*ids.shape, 24), dtype) + np.ones((), jnp.dtype(dtype))
    pull_back = jax.jit(lambda w, g: jax.vjp(lambda w: jk.embedding(w, ids), w)[1](g)[0])
    expected = np.stack([f64(y_grad)[ids == row].sum(0) for row in range(5)])
    assert_rows_close(pull_back(weight, y_grad), expected, dtype)
    assert_same_bits(pull_back(weight, y_grad), pull_back(weight, y_grad))


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_bad_ids_with_rows_split_over_devices(axis_type, rng):
    weight, values = random_weight(rng, "Q4_0", (6, 64))
    mesh = jax.make_mesh((2,), ("x",), (axis_type,), devices=jax.devices("cpu")[:2])
    sharded = jax.device_put(weight, NamedSharding(mesh, P("x")))
    np.testing.assert_array_equal(jk.embedding(sharded, IDS), rows_or_nan(values, IDS))


def test_a_dense_table_is_not_copied():
    table = jax.ShapeDtypeStruct((2**15, 512), jnp.bfloat16)
    compiled = compile_for(lambda w, ids: jk.embedding(w, ids, jnp.float32), table, IDS)
    assert compiled.memory_analysis().temp_size_in_bytes < 2**20


@pytest.mark.skipif(bool(emulator.LANES), reason="gives a GPU's program to XLA's CPU compiler")
@every_dtype
def test_nor_for_a_loop_whose_ids_change(dtype):
    def decode(table, ids):
        return jax.lax.fori_loop(0, 4, lambda _, ids: jk.embedding(table, ids).argmax(-1), ids)

    compiled = compile_for(decode, jax.ShapeDtypeStruct((2**15, 512), dtype), IDS)
    assert compiled.memory_analysis().temp_size_in_bytes < 2**20


def test_bad_arguments():
    table = np.zeros((4, 8), np.float32)
    with pytest.raises(TypeError, match="embedding: ids must be integers"):
        jk.embedding(table, np.zeros(2, np.float32))
    with pytest.raises(ValueError, match="embedding: weight must be a matrix"):
        jk.embedding(table[0], 0)
    with pytest.raises(TypeError, match="embedding: dtype must be float32"):
        jk.embedding(table, 0, "int32")
