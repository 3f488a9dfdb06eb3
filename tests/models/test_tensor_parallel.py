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
from tests.models import sharded_run
from tests.models.model_files import DATA, read_folder, recorded, relative_error, write_gguf
from tests.models.programs import Programs
from tests.support import collectives, compile_for

axis_types = pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=str)


def make_mesh(kind, **sizes):
    devices = np.reshape(jax.devices("cpu")[:4], list(sizes.values()))
    return Mesh(devices, tuple(sizes), axis_types=(kind,) * len(sizes))


@functools.cache
def on_one_device(name):
    with jax.default_device(jax.devices("cpu")[0]):
        return sharded_run.train_then_generate(name, None)


def assert_equals_one_device(name, losses, ids, logprobs):
    np.testing.assert_allclose(losses, on_one_device(name)[0], rtol=1e-5)
    assert losses[1] < losses[0]
    assert ids == on_one_device(name)[1]
    np.testing.assert_allclose(logprobs, on_one_device(name)[2], atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "name", "sizes", "fsdp_axis"),
    [
        (AxisType.Explicit, "llama", {"data": 2, "model": 2}, None),
        (AxisType.Auto, "qwen3", {"tp": 4}, None),
        (AxisType.Explicit, "llama", {"data": 4}, None),
        (AxisType.Explicit, "qwen3", {"data": 2, "model": 2}, "data"),
        (AxisType.Auto, "llama", {"data": 2, "model": 2}, "data"),
    ],
)
def test_training_and_generation_equal_one_device(kind, name, sizes, fsdp_axis):
    mesh = make_mesh(kind, **sizes)
    assert_equals_one_device(name, *sharded_run.train_then_generate(name, mesh, fsdp_axis))


@axis_types
def test_fsdp_splits_weights_and_moments_and_moves_no_activation(kind):
    mesh = make_mesh(kind, data=4)
    model = models.load(DATA / "qwen3", dtype="float32", mesh=mesh, fsdp_axis="data")
    with jax.set_mesh(mesh):
        optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
        tokens = sharded_run.batch("qwen3", mesh)
        compiled = sharded_run.train_step.lower(model, optimizer, tokens).compile().compiled
        sharded_run.train_step(model, optimizer, tokens)
    matrices = [x for x in jax.tree.leaves((nnx.state(model, nnx.Param), optimizer)) if x.ndim == 2]
    assert len(matrices) == 3 * 9
    assert all(x.addressable_shards[0].data.size * 4 == x.size for x in matrices)
    assert set(collectives(compiled)) <= {"all-gather", "all-reduce", "reduce-scatter"}
    gathered = re.findall(r"\[([\d,]*)\]\S* all-gather", compiled.as_text())
    assert len(gathered) > 2 * 8  # Each pass gathers for itself, so neither holds the whole model.
    assert not any(str(tokens.shape[1]) in shape.split(",") for shape in gathered)


@pytest.mark.parametrize("fsdp_axis", [None, "data"])
def test_replicas_exchange_only_their_results_and_gather_each_layer_in_its_turn(fsdp_axis):
    mesh = make_mesh(AxisType.Auto, data=4)
    model = models.load(DATA / "qwen3", mesh=mesh, shard_axis=False, fsdp_axis=fsdp_axis)
    programs = Programs(model, rows=2, pages=4096)
    lowered, in_layers = programs.decode(4).lower(), 2 * 4 if fsdp_axis else 0
    assert lowered.as_text().count("optimization_barrier") == in_layers + 1  # the embedding's
    compiled = lowered.compile()
    assert collectives(compiled) == {"all-gather": 1 + in_layers + bool(fsdp_axis)}
    assert compiled.memory_analysis().temp_size_in_bytes < programs.state.caches[0].size / 8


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

    programs = Programs(model, rows=2, pages=16384)
    for traced in (programs.decode(4), programs.prefill()):
        compiled = traced.lower().compile()
        # Outside the layers: the embedding's rows are summed, and the logits gathered.
        assert collectives(compiled) == {"all-reduce": 2 * len(model.layers) + 1, "all-gather": 1}
        one_shard = programs.state.caches[0].size  # a quarter of its four bytes a value
        assert compiled.memory_analysis().temp_size_in_bytes < one_shard / 4


@axis_types
def test_a_training_step_gathers_nothing(kind):
    mesh = make_mesh(kind, data=2, model=2)
    model = models.load(DATA / "qwen2", dtype="float32", mesh=mesh)
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    with jax.set_mesh(mesh):
        step = sharded_run.train_step.lower(model, optimizer, sharded_run.batch("qwen2", mesh))
        found = collectives(step.compile().compiled)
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
    with pytest.raises(ValueError, match="fsdp_axis must be one of the mesh's axes"):
        models.load(DATA / "llama", mesh=mesh, fsdp_axis="data")


def test_two_processes_equal_one_device(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": ""}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", sharded_run.__name__, address, str(index), str(tmp_path)],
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
        by_tensor, by_data = re.findall(r"^\[\[.*", output, re.M)
        assert_equals_one_device("qwen3", *json.loads(by_tensor))
        assert_equals_one_device("qwen3", *json.loads(by_data))
    saved = models.load(tmp_path / "trained")
    assert_equals_one_device(
        "qwen3", on_one_device("qwen3")[0], *sharded_run.sample("qwen3", saved)
    )
