"""The rules on types, shapes and errors that every op follows."""

import dataclasses
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkernels as jk
from jaxkernels._core.backends import BACKENDS
from tests.core.test_transformations import (
    CASES,
    SMOOTH,
    TOKENS,
    assert_close,
    gradient,
    loss,
    over,
)
from tests.support import (
    assert_rows_close,
    assert_same_bits,
    both_implementations,
    f64,
    normal,
    strict_promotion,
)

BY_NAME = {case.name: case for case in CASES}
# The arguments that are segment ids, which may be booleans, and are no indices.
LABELS = {"attention": 3, "causal_conv1d": 3, "gated_delta_rule": 5}


def converted(args, old, new):
    """The arguments, with the arrays of one type in another."""

    def convert(leaf):
        return np.asarray(leaf, new) if leaf.dtype == old else leaf

    return jax.tree.map(convert, args)


def is_indices(leaf):
    return leaf.dtype == np.int32


@over(CASES)
def test_x64_changes_nothing_for_float32_and_takes_any_index_type(case, rng):
    args = case.arguments(rng, TOKENS)
    expected = case.function(*args)
    native = jax.jit(partial(case.function, implementation="native"))
    with jax.enable_x64():
        assert_same_bits(native(*converted(args, "int32", "int64")), expected)
        if any(map(is_indices, jax.tree.leaves(args))):
            assert_same_bits(native(*converted(args, "int32", "uint8")), expected)


@over(CASES)
@both_implementations
def test_strict_promotion_changes_nothing(case, implementation, rng):
    pairs = zip(case.arguments(rng, TOKENS), case.token_axes, strict=True)
    args = [x if axis is None else converted(x, "float32", "bfloat16") for x, axis in pairs]
    args = converted(args, "float32", "bfloat16") if case.inference_only else args
    function = partial(case.function, implementation=implementation)
    function = gradient(case, implementation) if case in SMOOTH else function
    expected = jax.jit(function).lower(*args).as_text()
    with strict_promotion():
        assert jax.jit(function).lower(*args).as_text() == expected


@over([case for case in CASES if case.name not in LABELS])
def test_an_index_beyond_int32_is_out_of_range(case, rng):
    args = case.arguments(rng, TOKENS)
    if any(map(is_indices, jax.tree.leaves(args))):
        largest = jax.tree.map(lambda x: np.full_like(x, 2**31 - 1) if is_indices(x) else x, args)
        beyond = jax.tree.map(lambda x: x + np.int64(2**32) if is_indices(x) else x, args)
        expected = case.function(*largest)
        assert_same_bits(case.function(*beyond), expected)
        with jax.enable_x64():
            assert_same_bits(jax.jit(case.function)(*beyond), expected)


@over(CASES)
def test_float64_runs_the_reference_in_float64(case, rng):
    args = case.arguments(rng, TOKENS)
    wide = converted(args, "float32", "float64")
    if all(leaf.dtype != np.float64 for leaf in jax.tree.leaves(wide)):
        return
    expected = case.function(*args)
    with jax.enable_x64():
        traced = jax.jit(case.function).trace(*wide)
        results = traced.lower().compile()(*wide)
        with pytest.raises(TypeError, match="take no float64"):
            case.function(*wide, implementation="native")
    assert_close(case, converted(jax.tree.map(np.asarray, results), "float64", "float32"), expected)
    if case in SMOOTH and case.name not in ("dsv4_indexer_q", "linear_quantised"):
        # Changes far below float32's precision must reach the results, in proportion.
        with jax.enable_x64():
            step = jax.tree.map(lambda x: x * (1 + 1e-11) if x.dtype == np.float64 else x, wide)
            moved = jax.jit(case.function)(*step)
        for a, b in zip(jax.tree.leaves(moved), jax.tree.leaves(results), strict=True):
            assert a.dtype == np.float64 and 0 < np.abs(f64(a) - f64(b)).max() < 1e-8


@over(CASES)
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_float32_products_never_become_tf32(case, platform, rng, monkeypatch):
    monkeypatch.setitem(BACKENDS, "cuda", dataclasses.replace(BACKENDS["cpu"], name="cuda"))
    function = (
        jax.value_and_grad(loss(case), case.differentiable) if case in SMOOTH else case.function
    )
    with jax.default_matmul_precision("default"):
        traced = jax.jit(function).trace(*case.arguments(rng, TOKENS))
        program = traced.lower(lowering_platforms=(platform,)).as_text()
    for product in re.findall(r"dot_general.*: \(tensor<[\dx]*f32>.*", program):
        assert "precision = [HIGHEST, HIGHEST]" in product


# These always have a token axis.
WITH_ROWS = ("paged_attention", "paged_attention_prefill", "quantize_dequantize")
WITH_ROWS += ("latent_attention", "recurrent_steps")


@over([case for case in CASES if case.name not in WITH_ROWS])
def test_no_token_axes_or_several(case, rng):
    def reshaped(args, tokens):
        def one(x, axis):
            return x if axis is None else x.reshape(x.shape[:axis] + tokens + x.shape[axis + 1 :])

        return map(one, args, case.token_axes)

    for tokens in ((), (2, 1, 2)):
        args = case.arguments(rng, int(np.prod(tokens)))
        results = case.function(*reshaped(args, tokens))
        flat = case.function(*args)
        assert_close(case, jax.tree.map(lambda a, b: a.reshape(b.shape), results, flat), flat)


@over(CASES)
def test_a_wrong_type_is_an_error_that_names_the_op_and_the_type(case, rng):
    args = case.arguments(rng, TOKENS)
    for i, array in enumerate(args):
        if isinstance(array, np.ndarray) and (case.name, i) != ("attention_masked", 3):  # any type
            dtype = "float32" if LABELS.get(case.name) == i else "bool"
            wrong = (*args[:i], array.astype(dtype), *args[i + 1 :])
            with pytest.raises(TypeError, match=rf"^[\w.]+: \S+ must .*, got {dtype}"):
                jax.eval_shape(case.function, *wrong)


@pytest.mark.parametrize(
    ("name", "others"),
    [
        ("add_rms_norm", [1]),
        ("swiglu_up", [1]),
        ("apply_rotary", [1]),
        ("qk_norm_rope", [1, 6, 7]),
        ("attention", [1, 2]),
        ("write_kv", [2]),
    ],
)
def test_the_activations_of_one_call_share_one_type(name, others, rng):
    args = BY_NAME[name].arguments(rng, TOKENS)
    for i in others:
        with pytest.raises(TypeError, match="must be float32 like the others, got float16"):
            BY_NAME[name].function(*args[:i], args[i].astype("float16"), *args[i + 1 :])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_weights_and_tables_may_have_another_type_than_the_activations(dtype, rng):
    """They are exact in float32, so they must give what their float32 copies give."""
    for name in ("add_rms_norm", "qk_norm_rope", "rope_qkv_norm", "dsv4_indexer_q", "linear"):
        case, other = BY_NAME[name], "float16" if dtype == "bfloat16" else "bfloat16"
        pairs = zip(case.arguments(rng, TOKENS), case.token_axes, strict=True)
        args = [converted(x, "float32", other if axis is None else dtype) for x, axis in pairs]
        wide = converted(args, jnp.dtype(other), "float32")
        jax.tree.map(assert_rows_close, case.function(*args), case.function(*wide))


def test_fp8_results_and_quantised_weights_pass_no_gradient(rng):
    def loss(x):
        q_fp8, _ = jk.dsv4.indexer_q(x, x[:, 0], 0, jk.rope_table(8, 1))
        return q_fp8.astype("float32").sum() + jk.dequantize(jk.quantize(x, "Q8_0")).sum()

    assert not np.any(jax.jit(jax.grad(loss))(normal(rng, (2, 128))))


def test_bad_options(rng):
    with pytest.raises(TypeError, match="rms_norm: eps must be a static Python value"):
        jax.jit(lambda x, eps: jk.rms_norm(x, eps=eps))(normal(rng, 8), 1e-6)
    with pytest.raises(ValueError, match="rope: interleaved must be one of"):
        jk.rope(normal(rng, (1, 8)), None, 0, jk.rope_table(8, 1), interleaved="neox")
    with pytest.raises(ValueError, match="softmax: scale must be finite in float32"):
        jk.softmax(normal(rng, 8), scale=1e300)
