"""A decode loop of one's own on `model.step`, under `jk.fuse`, in each way that NNX offers."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxkernels as jk
from jaxkernels import blocks, models
from tests.models.model_files import tiny
from tests.support import assert_same_bits
from tests.support.fusion import custom_calls, joined_everywhere, pretend_built

TABLES = np.array([[0, 1]], np.int32)


def make_model():
    config = dataclasses.replace(tiny("qwen3").config, features=64, hidden_features=128)
    model = models.Decoder(config, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    model.init_cache(num_pages=2, page_size=16)
    return model


def next_token(model, token, position):
    return jk.argmax(model.step(token, position, blocks.Pages(position, TABLES, position + 1)))


def as_an_argument(model, wrap):
    step = nnx.jit(wrap(next_token))
    return step, lambda *args: step(model, *args), model


def closed_over(model, wrap):
    graph, state = nnx.split(model)

    @jax.jit
    def step(state, token, position):
        inner = nnx.merge(graph, state)
        return wrap(lambda: next_token(inner, token, position))(), nnx.state(inner, nnx.Cache)

    def run(*args):
        token, caches = step(nnx.state(model), *args)
        nnx.update(model, caches)
        return token

    return step, run, state


def decode(style, wrap):
    model, tokens = make_model(), [np.int32([5])]
    run = style(model, wrap)[1]
    for position in range(4):
        tokens.append(np.asarray(run(tokens[-1], np.int32([position]))))
    return tokens, nnx.state(model, nnx.Cache)


@pytest.fixture(scope="module")
def unfused():
    return decode(closed_over, lambda function: function)


@pytest.mark.parametrize("style", [as_an_argument, closed_over])
def test_the_step_is_one_call_and_fills_the_model_s_caches(style, unfused):
    model = make_model()
    step, _, first = style(model, jk.fuse)
    with pretend_built("cuda"):
        traced = step.trace(first, np.int32([0]), np.int32([0]))
        (call,) = custom_calls(traced.lower(lowering_platforms=("cuda",)).as_text())
    assert len(call) == 6 * model.config.num_layers + 2
    with joined_everywhere():
        assert_same_bits(decode(style, jk.fuse), unfused)
    assert all(np.any(cache) for cache in jax.tree.leaves(unfused[1]))
