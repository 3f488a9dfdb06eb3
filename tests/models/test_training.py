"""Loaded models under Flax's transformations, Optax and Orbax, and the examples."""

import functools
import runpy
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx

from jaxkernels import models
from jaxkernels import nnx as jkn
from tests.models.model_files import DATA, recorded, relative_error, tiny

EXAMPLES = Path(__file__).parents[2] / "examples"
TOKENS = recorded("qwen3")["tokens"]


def loss(model):
    logits = model(TOKENS[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, TOKENS[:, 1:]).mean()


gradients = nnx.jit(nnx.grad(loss))


@pytest.mark.parametrize("remat", [False, True])
def test_gradients_match_the_reference(remat):
    reference = models.load(DATA / "qwen3", dtype="float32", implementation="reference")
    model = models.load(DATA / "qwen3", dtype="float32", remat=remat)
    errors = jax.tree.map(relative_error, gradients(model), gradients(reference))
    assert max(jax.tree.leaves(errors)) < 1e-4
    assert len(jax.tree.leaves(errors)) == 2 + 2 * 8
    program = str(jax.make_jaxpr(loss)(model))
    assert ("remat" in program or "checkpoint" in program) == remat


def test_remat_takes_state_that_jax_closes_over():
    def adapter_gradients(remat):
        model = models.load(DATA / "qwen3", dtype="float32", quantize="q8_0", remat=remat)
        models.add_lora(model, 2, targets=["down"], rngs=nnx.Rngs(0))
        graph, adapters, frozen = nnx.split(model, nnx.LoRAParam, ...)
        return jax.jit(jax.grad(lambda own: loss(nnx.merge(graph, own, frozen))))(adapters)

    close = functools.partial(np.testing.assert_allclose, atol=1e-5)
    jax.tree.map(close, adapter_gradients(True), adapter_gradients(False))


def test_tables_caches_and_quantised_weights_are_not_parameters():
    model = models.load(DATA / "qwen3", quantize="q8_0")
    model.init_cache(2, 4)
    kinds = (nnx.Param, jkn.RopeTable, jkn.PagedCache, jkn.QuantizedWeight)
    graph, *states = nnx.split(model, *kinds)
    assert [len(nnx.to_flat_state(state)) for state in states] == [9, 1, 2, 9]
    assert {path[-1] for path, _ in nnx.to_flat_state(gradients(model))} == {"scale"}
    np.testing.assert_array_equal(nnx.merge(graph, *states)(TOKENS), model(TOKENS))


def test_lora_changes_generation_and_copies_no_weight():
    model, prompt = nnx.clone(tiny("qwen3")), TOKENS[0].tolist()
    before = models.generate(model, [prompt], max_new_tokens=6, stop_ids=())
    weight = model.layers[0].attention.qkv.weight.get_value()
    init = nnx.initializers.normal(0.3)
    models.add_lora(model, 2, b_initializer=init, rngs=nnx.Rngs(0))
    assert model.layers[0].attention.qkv.base_module.weight.get_value() is weight

    merged = nnx.clone(tiny("qwen3"))
    for (_, adapter), (_, linear) in zip(
        [item for item in nnx.iter_modules(model) if isinstance(item[1], nnx.LoRA)],
        [item for item in nnx.iter_modules(merged) if isinstance(item[1], jkn.Linear)],
        strict=True,
    ):
        update = np.asarray(adapter.lora_a.get_value()) @ np.asarray(adapter.lora_b.get_value())
        linear.weight.set_value(linear.weight.get_value() + update.T)
    with jax.default_matmul_precision("highest"):
        after = models.generate(model, [prompt], max_new_tokens=6, stop_ids=())
    assert before != after == models.generate(merged, [prompt], max_new_tokens=6, stop_ids=())
    with pytest.raises(ValueError, match="targets"):
        models.add_lora(model, 2, targets=["q_proj"], rngs=nnx.Rngs(0))


@pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax")
def test_orbax_round_trip(tmp_path):
    import orbax.checkpoint as ocp

    model = models.load(DATA / "llama", quantize="q4_0")
    models.add_lora(model, 2, b_initializer=nnx.initializers.ones, rngs=nnx.Rngs(0))
    graph, state = nnx.split(model)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", state)
        checkpointer.wait_until_finished()
        blank = jax.tree.map(ocp.utils.to_shape_dtype_struct, state)
        restored = nnx.merge(graph, checkpointer.restore(tmp_path / "saved", blank))
    np.testing.assert_array_equal(restored(TOKENS), model(TOKENS))


def test_a_tpu_program_holds_no_kernel_of_ours():
    def lowered(platform):
        step = jax.jit(nnx.grad(loss)).trace(tiny("qwen3"))
        return step.lower(lowering_platforms=(platform,)).as_text()

    assert "custom_call @jaxkernels" in lowered("cpu")
    assert "custom_call @jaxkernels" not in lowered("tpu")


def test_the_example_of_ones_own_model_learns():
    losses = runpy.run_path(EXAMPLES / "own_model.py")["main"](["--steps", "30", "--width", "32"])
    assert losses[-1] < 0.7 * losses[0]


def test_the_lora_example_learns(capsys):
    arguments = ["--model", str(DATA / "qwen3"), "--steps", "30", "--learning-rate", "0.01"]
    losses = runpy.run_path(EXAMPLES / "lora.py")["main"](arguments)
    assert losses[-1] < 0.7 * losses[0]
    assert "after:" in capsys.readouterr().out


def test_a_second_adapter_is_refused_and_changes_nothing():
    model = models.load(DATA / "qwen3")
    models.add_lora(model, 2, targets=["down"], rngs=nnx.Rngs(0))
    before = jax.tree.structure(model)
    with pytest.raises(ValueError, match="add_lora: down already has an adapter"):
        models.add_lora(model, 2, rngs=nnx.Rngs(0))
    assert jax.tree.structure(model) == before


def test_remat_follows_a_policy():
    def saved_values(remat):
        model = models.load(DATA / "qwen3", dtype="float32", remat=remat)
        return len(jax.tree.leaves(jax.eval_shape(lambda m: jax.vjp(loss, m)[1], model)))

    policies = jax.checkpoint_policies
    assert saved_values(True) == saved_values(policies.nothing_saveable)
    assert saved_values(True) < saved_values(policies.everything_saveable)
    with pytest.raises(TypeError, match="load: remat must be a bool or"):
        models.load(DATA / "qwen3", remat="full")
