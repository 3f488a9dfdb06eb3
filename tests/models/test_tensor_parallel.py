"""Models on four CPU devices, in one process and in two."""

import functools
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

from jaxkernels import linen as jkl
from jaxkernels import models
from jaxkernels import nnx as jkn
from jaxkernels.models._engine import steps as _steps
from tests.models import sharded_run
from tests.models.model_files import DATA, read_folder, recorded, relative_error, write_gguf
from tests.support import collectives, compile_for

axis_types = pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=str)


def make_mesh(kind, **sizes):
    devices = np.reshape(jax.devices("cpu")[:4], list(sizes.values()))
    return Mesh(devices, tuple(sizes), axis_types=(kind,) * len(sizes))


@functools.cache
def on_one_device(name):
    with jax.default_device(jax.devices("cpu")[0]):
        return sharded_run.train_then_generate(name, None)


def assert_equals_one_device(name, losses, ids):
    np.testing.assert_allclose(losses, on_one_device(name)[0], rtol=1e-5)
    assert losses[1] < losses[0]
    assert ids == on_one_device(name)[1]


@pytest.mark.parametrize(
    ("kind", "name", "sizes"),
    [
        (AxisType.Explicit, "llama", {"data": 2, "model": 2}),
        (AxisType.Auto, "qwen3", {"tp": 4}),
        pytest.param(AxisType.Auto, "llama", {"data": 2, "model": 2}, marks=pytest.mark.large),
    ],
)
def test_training_and_generation_equal_one_device(kind, name, sizes):
    assert_equals_one_device(name, *sharded_run.train_then_generate(name, make_mesh(kind, **sizes)))


@axis_types
def test_a_model_that_is_not_on_the_callers_mesh_generates(kind):
    expected = recorded("qwen3")
    with jax.set_mesh(make_mesh(kind, data=4)):
        model = models.load(DATA / "qwen3", dtype="float32")
        ids = models.generate(model, expected["prompts"], max_new_tokens=20, stop_ids=())
    assert ids == expected["greedy"]


@axis_types
def test_generation_has_two_all_reduces_a_layer_and_copies_no_cache(kind):
    mesh = make_mesh(kind, model=4)
    model = models.load(DATA / "qwen3", dtype="float32", mesh=mesh)
    attention = model.layers[0].attention
    assert attention.qkv.weight.get_value().addressable_shards[0].data.shape == (64, 64)
    assert attention.out.weight.get_value().addressable_shards[0].data.shape == (64, 32)

    steps, weights = _steps.steps_for(model)
    pair, rows = np.zeros(2, np.int32), np.zeros(16, np.int32)
    request = _steps.Request(np.zeros((2, 4), np.int32), pair, pair, None)
    chunk = _steps.Chunk(rows, rows, rows, np.zeros(3, np.int32), pair, pair > 0)
    with jax.set_mesh(mesh):
        state = steps.start(weights, 2, 16384, jnp.dtype("float32"))
        for program, extra in ((steps.decode, 4), (steps.prefill, steps.put(chunk))):
            compiled = program.lower(weights, state, steps.put(request), extra).compile()
            # Outside the layers: the embedding's rows are summed, and the logits gathered.
            assert collectives(compiled) == {
                "all-reduce": 2 * len(model.layers) + 1,
                "all-gather": 1,
            }
            one_shard = state.caches[0].nbytes // 4
            assert compiled.memory_analysis().temp_size_in_bytes < one_shard / 4


@axis_types
def test_a_training_step_gathers_only_the_logits(kind):
    mesh = make_mesh(kind, data=2, model=2)
    model = models.load(DATA / "qwen2", dtype="float32", mesh=mesh)
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    with jax.set_mesh(mesh):
        step = sharded_run.train_step.lower(model, optimizer, sharded_run.batch("qwen2", mesh))
        found = collectives(step.compile().compiled)
    assert found.pop("all-gather", 0) <= 1
    assert set(found) == {"all-reduce"}


@axis_types
def test_mixed_quantised_types_with_biases_and_adapters(tmp_path, kind):
    path, tokens = tmp_path / "model.gguf", recorded("llama-biased")["tokens"]
    write_gguf(path, *read_folder(DATA / "llama-biased"), {"attn_v": "Q5_0", "ffn_up": "F32"})

    def run(mesh):
        model = models.load(path, dtype="float32", mesh=mesh)
        models.add_lora(model, 2, b_initializer=nnx.initializers.constant(0.1), rngs=nnx.Rngs(0))
        logits = nnx.jit(lambda model: model(tokens))(model)
        return logits, models.generate(model, tokens, max_new_tokens=3)

    with jax.default_device(jax.devices("cpu")[0]):
        (logits, ids), (expected, expected_ids) = run(make_mesh(kind, data=2, model=2)), run(None)
    assert relative_error(logits, expected) < 5e-3  # a rounding to int8 may fall the other way
    assert ids == expected_ids


def test_layers_shard_themselves_as_they_are_made():
    with jax.set_mesh(make_mesh(AxisType.Explicit, model=4)):
        block = jkn.DecoderBlock(32, 64, 4, shards=4, shard_axis="model", rngs=nnx.Rngs(0))
        block.attention.init_cache(2, 4)
    assert block.feed_forward.gate_up.weight.get_value().sharding.spec == P("model", None)
    assert block.feed_forward.down.weight.get_value().sharding.spec == P(None, "model")
    assert block.attention.cache.get_value().k.sharding.spec[0] == "model"


@axis_types
def test_linen_attention_splits_its_heads(kind):
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x):
            attention = jkl.Attention(4, 2, qkv_bias=True, shards=2, shard_axis="model")
            return attention(x, jkl.RotaryEmbedding(8, 16))

    def value_and_gradients(variables, x):
        return jax.value_and_grad(lambda own: jnp.sin(Layer().apply(own, x)).sum())(variables)

    x = np.random.default_rng(0).standard_normal((2, 6, 32), np.float32)
    mesh = make_mesh(kind, data=2, model=2)
    with jax.set_mesh(mesh):
        boxed = jax.jit(Layer().init)(jax.random.key(0), x)
        args = jax.device_put((nn.unbox(boxed), x), (nn.get_sharding(boxed, mesh), P("data")))
        actual = jax.jit(value_and_gradients)(*args)
        assert collectives(compile_for(Layer().apply, *args)) == {"all-reduce": 1}
    expected = jax.jit(value_and_gradients)(*jax.device_get(args))
    assert max(jax.tree.leaves(jax.tree.map(relative_error, actual, expected))) < 1e-5


def test_a_mesh_that_does_not_fit_is_refused():
    mesh = make_mesh(AxisType.Explicit, model=4)
    with pytest.raises(ValueError, match=r"size 4.*2 KV heads"):
        models.load(DATA / "llama", mesh=mesh)


def test_two_processes_equal_one_device():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": ""}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", sharded_run.__name__, address, str(index)],
            cwd=Path(__file__).parents[2],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for index in range(2)
    ]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    for output in outputs:
        (line,) = re.findall(r"^\[\[.*", output, re.M)
        assert_equals_one_device("qwen3", *json.loads(line))
