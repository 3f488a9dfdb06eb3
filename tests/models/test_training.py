"""Loaded models under Flax's transformations, Optax and Orbax, and the examples."""

import functools
import gc
import runpy
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import scipy.special
from flax import nnx

from jaxkernels import blocks, models
from jaxkernels import nnx as jkn
from tests.models.model_files import DATA, recorded, relative_error, tiny
from tests.models.programs import compilations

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


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"targets": ["query"]}, ValueError, "targets must be .* some of .*q_proj"),
        ({"targets": "q_proj"}, ValueError, "targets must be .* a list"),
        ({"targets": ["q_proj", "down_proj"]}, ValueError, "the model has no .* for down_proj"),
        ({"targets": ["qkv", "k_proj"]}, ValueError, "targets names both qkv and a part"),
        ({"rank": 1.5}, TypeError, "rank must be a Python integer"),
        ({"alpha": 0}, ValueError, "alpha must be positive"),
    ],
)
def test_adapters_that_cannot_be_added_are_refused(options, kind, message):
    model = nnx.clone(tiny("qwen3_moe"))
    with pytest.raises(kind, match=f"add_lora: {message}"):
        models.add_lora(model, **{"rank": 2} | options, rngs=nnx.Rngs(0))
    assert not nnx.state(model, nnx.LoRAParam)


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


def test_the_lora_example_learns_and_saves(capsys, tmp_path):
    arguments = ["--model", str(DATA / "qwen3"), "--steps", "30", "--learning-rate", "0.01"]
    losses = runpy.run_path(EXAMPLES / "lora.py")["main"]([*arguments, "--save", str(tmp_path)])
    assert losses[-1] < 0.7 * losses[0]
    assert "after:" in capsys.readouterr().out
    assert models.load(tmp_path).config == tiny("qwen3").config


def test_a_second_iteration_of_the_grpo_example_compiles_and_copies_nothing():
    example = runpy.run_path(EXAMPLES / "grpo.py")
    model, tokenizer = (
        models.load(DATA / "qwen3", exact=True),
        models.load_tokenizer(DATA / "qwen3"),
    )
    iterations = example["train"](
        model, tokenizer, learning_rate=0.01, reward=lambda _, text: len(text)
    )

    def snapshot():
        assert next(iterations)[1] == 0  # Every importance ratio is exactly 1.
        gc.collect()
        frozen = jax.tree.leaves(nnx.state(model, nnx.Not(nnx.LoRAParam)))
        return [x.unsafe_buffer_pointer() for x in frozen], sum(x.nbytes for x in jax.live_arrays())

    first, adapters = snapshot(), jax.tree.map(np.array, nnx.state(model, nnx.LoRAParam))
    with compilations() as compiled:
        assert snapshot() == first == snapshot()
    assert not compiled
    changes = jax.tree.map(relative_error, adapters, nnx.state(model, nnx.LoRAParam))
    assert min(jax.tree.leaves(changes)) > 0


@pytest.mark.large
def test_the_grpo_example_raises_the_reward_of_smollm2(capsys):
    rewards = runpy.run_path(EXAMPLES / "grpo.py")["main"]([])
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.3
    assert capsys.readouterr().out.count("ratios 1 ± 0\n") == len(rewards)


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_hidden_logprobs_and_loss_follow_from_the_recorded_logits(name):
    model, expected = tiny(name), recorded(name)
    tokens, temperature = expected["tokens"], np.float32([[0.5], [2.0]])

    def chosen(logits):
        every = scipy.special.log_softmax(logits[:, :-1].astype(np.float64), -1)
        return np.pad(np.take_along_axis(every, tokens[:, 1:, None], -1)[..., 0], [(0, 0), (1, 0)])

    packed, segments = tokens.reshape(1, 40), np.repeat([[7, 3]], 20, -1)
    mask = np.arange(40) % 3 > 0

    @jax.jit
    def run(model):
        return (
            model.hidden(tokens),
            model.logprobs(tokens, temperature=temperature),
            model.logprobs(packed, segment_ids=segments),
            model.loss(packed, segment_ids=segments, mask=(mask * 2**32).tolist()),
            model.logprobs(np.array([[1, 2, -1], [1, 2, 2**32 + 1]])),
        )

    hidden, heated, in_one_row, mean, bad = run(model)
    head = (model.embedding if model.head is None else model.head.weight).get_value()
    np.testing.assert_allclose(hidden @ head.T, expected["logits"], atol=1e-4)
    np.testing.assert_allclose(
        heated, chosen(expected["logits"] / temperature[..., None]), atol=2e-4
    )
    np.testing.assert_allclose(
        in_one_row[0], plain := chosen(expected["logits"]).ravel(), atol=1e-4
    )
    np.testing.assert_allclose(mean, -plain[mask & (np.arange(40) % 20 > 0)].mean(), atol=1e-4)
    assert np.isnan(bad[:, 2]).all()
    with pytest.raises(ValueError, match=r"Decoder: segment_ids must broadcast to \(1, 40\)"):
        model.loss(packed, segment_ids=segments[:, 1:])


def test_float32_weights_train_under_bfloat16_activations():
    model = models.load(DATA / "qwen3", param_dtype="float32")
    assert jax.eval_shape(models.Decoder.hidden, model, TOKENS).dtype == "bfloat16"
    found = nnx.jit(nnx.grad(lambda model: model.loss(TOKENS)))(model)
    assert {x.dtype.name for x in jax.tree.leaves((model, found))} == {"float32"}
    assert max(jax.tree.leaves(jax.tree.map(relative_error, found, gradients(tiny("qwen3"))))) < 0.1


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("with_update", [False, True])
def test_a_stream_is_a_scans_carry(tokens, with_update):
    model, x = tiny("qwen3"), np.random.default_rng(0).standard_normal((tokens, 64), "f")
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *model.layers)
    stream = blocks.Stream(x / 2, x / 2) if with_update else blocks.Stream(x)
    scanned, _ = jax.lax.scan(lambda s, layer: (layer(s, model.rope), None), stream, stacked)
    unrolled = jax.jit(lambda x: model.layers[1](model.layers[0](x, model.rope), model.rope))
    np.testing.assert_allclose(scanned.total(), unrolled(x), atol=1e-4)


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
