import jax
import numpy as np
import pytest
import scipy.special

import jaxkernels as jk
from tests.support import assert_rows_close, both_implementations, every_dtype, f64, normal


def oracle(logits, top_k, score="softmax", renormalize=True, choice_bias=0, scale=1.0, **groups):
    """Complex logits give derivatives."""
    shifted = np.exp(logits - logits.real.max(-1, keepdims=True))
    scores = shifted / shifted.sum(-1, keepdims=True)
    scores = 1 / (1 + np.exp(-logits)) if score == "sigmoid" else scores
    values = (scores.real + f64(choice_bias)).reshape(len(logits), groups.get("num_groups", 1), -1)
    places = np.argsort(np.argsort(-np.sort(values)[..., -2:].sum(-1), kind="stable"))
    values = np.where(places[..., None] < groups.get("top_groups", 1), values, -np.inf)
    ids = np.argsort(-values.reshape(logits.shape), kind="stable")[:, :top_k]
    chosen = np.take_along_axis(scores, ids, 1)
    return scale * chosen / (chosen.sum(1, keepdims=True) if renormalize else 1), ids


@every_dtype
@pytest.mark.parametrize(
    ("experts", "top_k", "options"),
    [
        (128, 8, {}),
        (300, 10, {"renormalize": False}),
        (1500, 70, {"renormalize": False}),
        (96, 6, {"score": "sigmoid", "num_groups": 8, "top_groups": 3, "scale": 2.5}),
    ],
)
def test_weights_ids_and_gradient(dtype, experts, top_k, options, rng):
    logits, weights_grad = normal(rng, (9, experts), dtype), normal(rng, (9, top_k))
    if "score" in options:
        options = options | {"choice_bias": normal(rng, experts) / 8}
    weights, pull_back, ids = jax.vjp(lambda z: jk.route(z, top_k, **options), logits, has_aux=True)
    expected = oracle(f64(logits), top_k, **options)
    np.testing.assert_array_equal(ids, expected[1])
    assert_rows_close(weights, expected[0], "float32")
    steps = (oracle(f64(logits) + 1e-30j * step, top_k, **options)[0] for step in np.eye(experts))
    gradient = np.stack([(step.imag * weights_grad).sum(1) for step in steps], 1) * 1e30
    assert_rows_close(pull_back(weights_grad)[0], gradient, dtype, slack=3)


@both_implementations
def test_ties_nan_and_scores_that_underflow(implementation):
    logits = np.zeros((4, 40), np.float32)
    logits[1], logits[2, 7], logits[3] = np.nan, np.nan, -200
    for score in ("softmax", "sigmoid"):
        weights, ids = jk.route(logits, 5, score=score, implementation=implementation)
        np.testing.assert_array_equal(ids[0], range(5))
        assert all(len(set(row)) == 5 and set(row) <= set(range(40)) for row in ids.tolist())
        np.testing.assert_array_equal(np.isnan(weights).all(1), [False, True, True, False])


@both_implementations
def test_negative_scores_never_open_an_unchosen_group(implementation, rng):
    logits, bias = normal(rng, (20, 32)), normal(rng, 32) - 9
    options = dict(score="sigmoid", choice_bias=bias, num_groups=8, top_groups=2)
    _, ids = jk.route(logits, 8, **options, implementation=implementation)
    values = (scipy.special.expit(f64(logits)) + bias).reshape(20, 8, 4)
    best = np.sort(np.argsort(np.sort(values)[..., 2:].sum(-1))[:, -2:])
    np.testing.assert_array_equal(np.sort(ids // 4), np.repeat(best, 4, 1))


def test_the_reference_takes_more_experts_than_the_kernel(rng):
    logits = normal(rng, (2, 4097))
    weights, ids = jk.route(logits, 3, implementation="reference")
    expected = oracle(f64(logits), 3)
    assert_rows_close(weights, expected[0], "float32")
    np.testing.assert_array_equal(ids, expected[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 9}, "top_k must be at most the 8 experts"),
        ({"top_k": 5, "num_groups": 2, "top_groups": 1}, "top_k must be at most the 4 experts"),
        ({"top_k": 0}, "top_k must be at least 1"),
        ({"num_groups": 3}, "num_groups must divide"),
        ({"top_groups": 2}, "top_groups must be at most"),
        ({"score": "relu"}, "score must be one of"),
        ({"choice_bias": np.zeros(3, "f")}, "choice_bias must have shape"),
        ({"logits": np.zeros(4097, "f")}, "logits must have a last axis of 1 to 4096"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=f"route: {message}"):
        jk.route(**{"logits": np.zeros((2, 8), "f"), "top_k": 2} | options)
