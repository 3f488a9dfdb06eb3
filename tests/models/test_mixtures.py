"""The layer of experts, and what is particular to the families that have it."""

import json

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import scipy.special
from flax import nnx

import jaxkernels as jk
from jaxkernels import cli, models
from jaxkernels.nnx import Experts, QuantizedWeight
from tests.models.model_files import (
    DATA,
    as_llama_cpp_stacks,
    read_folder,
    recorded,
    relative_error,
    stacked_experts,
    tiny,
    write_folder,
    write_gguf,
)
from tests.models.test_families import MIXTURES, forward
from tests.support import f64, normal, oracle

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def assert_same_logits(model, name, atol=1e-4):
    np.testing.assert_allclose(
        forward(model, recorded(name)["tokens"]), recorded(name)["logits"], atol=atol
    )


def test_the_layer_with_shared_experts_and_its_balance_loss(rng):
    layer = Experts(16, 8, 6, 2, shared_features=12, score="sigmoid", scale=2.0, rngs=nnx.Rngs(0))
    x = normal(rng, (7, 16))

    def network(gate_up, down):
        return oracle.activate(*np.split(f64(x) @ f64(gate_up).T, 2, 1), "swiglu") @ f64(down).T

    scores = scipy.special.expit(f64(x) @ f64(layer.router.weight[...]).T)
    chosen = scores * (scores >= np.sort(scores)[:, -2:-1])
    every = np.stack([*map(network, layer.gate_up_stack.weight[...], layer.down_stack.weight[...])])
    expected = np.einsum("te,etw->tw", 2 * chosen / chosen.sum(1, keepdims=True), every)
    expected += network(layer.shared.gate_up.weight[...], layer.shared.down.weight[...])
    assert relative_error(layer(x), expected) < 1e-5
    balance = 6 * (chosen > 0).mean(0) @ (scores / scores.sum(1, keepdims=True)).mean(0)
    assert layer.balance_loss(x) == pytest.approx(balance, rel=1e-5)
    with pytest.raises(TypeError, match="temperature"):
        Experts(16, 8, 6, 2, temperature=2, rngs=nnx.Rngs(0))


def test_a_layer_whose_experts_are_split(rng):
    x, mesh = (
        normal(rng, (7, 16)),
        jax.make_mesh((2,), ("experts",), devices=jax.devices("cpu")[:2]),
    )
    with jax.set_mesh(mesh):
        layer = Experts(16, 8, 6, 2, use_bias=True, expert_axis="experts", rngs=nnx.Rngs(0))
        y = layer(x)
    assert layer.down_stack.weight[...].addressable_shards[0].data.shape == (3, 16, 8)
    assert relative_error(y, Experts(16, 8, 6, 2, use_bias=True, rngs=nnx.Rngs(0))(x)) < 1e-5


@pytest.mark.parametrize("remat", [False, True])
def test_the_loss_and_its_gradients_equal_pytorch_s(remat):
    model, folder = (
        models.load(DATA / "granitemoe", dtype="f", remat=remat),
        DATA / "granitemoe-gradients",
    )
    tokens = recorded("granitemoe")["tokens"]
    loss, gradients = nnx.jit(nnx.value_and_grad(lambda m: m.loss(tokens, balance=0.5)))(model)
    assert loss == pytest.approx(json.loads((folder / "loss.json").read_text())[0], rel=1e-5)
    errors = jax.tree.map(relative_error, gradients, nnx.state(models.load(folder), nnx.Param))
    assert max(jax.tree.leaves(errors)) < 1e-4


def test_a_dense_model_takes_no_balance():
    with pytest.raises(ValueError, match="balance must be 0 for a model with no experts"):
        tiny("llama").loss(np.arange(4), balance=0.1)


@pytest.mark.parametrize("name", MIXTURES)
def test_gguf(name, tmp_path):
    config, weights = read_folder(DATA / name)
    write_gguf(tmp_path / "dense.gguf", config, as_llama_cpp_stacks(weights))
    assert_same_logits(models.load(tmp_path / "dense.gguf"), name)

    types = dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), "MXFP4")
    stored = write_gguf(tmp_path / "mixed.gguf", config, as_llama_cpp_stacks(weights), types)
    layer = models.load(tmp_path / "mixed.gguf").layers[1].feed_forward
    parts = [stored[f"model.layers.1.mlp.experts.{part}_proj.weight"] for part in ("gate", "up")]
    assert layer.gate_up_stack.weight.get_value().qtype == "MXFP4"
    np.testing.assert_array_equal(
        jk.dequantize(layer.gate_up_stack.weight.get_value()), np.hstack(parts)
    )
    assert layer.router.weight.dtype == jnp.bfloat16

    write_gguf(tmp_path / "odd.gguf", config, as_llama_cpp_stacks(weights), {"ffn_up_exps": "Q4_0"})
    with pytest.raises(ValueError, match=r"ffn_up_exps.weight \(Q4_0\) must have the same type"):
        models.load(tmp_path / "odd.gguf")


def test_gpt_oss_in_mxfp4(tmp_path, rng):
    config, dense = read_folder(DATA / "gpt_oss")
    packed, levels = dict(dense), np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in [name for name in dense if name.endswith("_proj")]:
        experts, inputs, outputs = packed.pop(name).shape
        codes = rng.integers(0, 16, (experts, outputs, inputs // 32, 32), np.uint8)
        scales = rng.integers(121, 124, codes.shape[:-1], np.uint8)
        packed |= {
            f"{name}_blocks": codes[..., ::2] | codes[..., 1::2] << 4,
            f"{name}_scales": scales,
        }
        values = levels[codes % 8] * np.where(codes < 8, 1, -1) * 2.0 ** (scales[..., None] - 127.0)
        dense[name] = np.ascontiguousarray(values.reshape(experts, outputs, inputs).mT, "f")
    hub = {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}}
    hub |= {"experts_per_token": 2, "initial_context_length": 64}
    model = models.load(write_folder(tmp_path / "packed", config | hub, packed))
    assert isinstance(model.layers[0].feed_forward.down_stack.weight, QuantizedWeight)
    models.save(model, tmp_path / "saved")
    np.testing.assert_equal(read_folder(tmp_path / "saved")[1], dense)
    assert np.isfinite(forward(model, np.arange(9))).all()

    del packed["model.layers.1.mlp.experts.down_proj_scales"]
    with pytest.raises(ValueError, match=r"down_proj_blocks must be uint8 .* scales"):
        models.load(write_folder(tmp_path / "broken", config | hub, packed))


def test_experts_in_fp8_or_quantised_on_the_way(tmp_path):
    config, weights = read_folder(DATA / "qwen3_moe")
    for name in [name for name in weights if ".experts." in name]:
        weights[name] = (weights[name] * 256).astype(ml_dtypes.float8_e4m3fn)
        weights[name + "_scale_inv"] = np.full((1, 1), 1 / 256, np.float32)
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    fp8 = models.load(write_folder(tmp_path, config, weights))
    q8 = models.load(DATA / "qwen3_moe", dtype="f", quantize="Q8_0")
    exact = tiny("qwen3_moe").layers[1].feed_forward
    for model, qtype in (fp8, "FP8"), (q8, "Q8_0"):
        layer = model.layers[1].feed_forward
        stack = layer.gate_up_stack.weight.get_value()
        assert stack.qtype == qtype and isinstance(layer.router.weight, nnx.Param)
        assert relative_error(jk.dequantize(stack), exact.gate_up_stack.weight[...]) < 0.04


def test_the_layouts_that_transformers_5_has_in_memory(tmp_path):
    config, weights = read_folder(DATA / "qwen3_moe")
    weights = stacked_experts(weights)
    assert_same_logits(models.load(write_folder(tmp_path / "qwen", config, weights)), "qwen3_moe")

    config, weights = read_folder(DATA / "granitemoe")
    for old, new in (
        (".layer.", "."),
        ("input_linear.weight", "experts.gate_up_proj"),
        ("output_linear.weight", "experts.down_proj"),
    ):
        weights = {name.replace(old, new): weight for name, weight in weights.items()}
    assert_same_logits(
        models.load(write_folder(tmp_path / "granite", config, weights)), "granitemoe"
    )


@pytest.mark.parametrize(
    ("expert", "replacement", "message"),
    [
        (2, None, r"experts\.2\.up_proj\.weight is missing"),
        (5, None, r"experts\.\*\.up_proj\.weight has shape \(5, 32, 32\)"),
        (3, np.zeros((32, 8), "f"), "differ in shape or type"),
    ],
)
def test_an_expert_that_is_missing_or_misshapen(expert, replacement, message, tmp_path):
    config, weights = read_folder(DATA / "qwen3_moe")
    weights[f"model.layers.1.mlp.experts.{expert}.up_proj.weight"] = replacement
    folder = write_folder(tmp_path, config, {k: v for k, v in weights.items() if v is not None})
    with pytest.raises(ValueError, match=message):
        models.load(folder)


def test_adapters_train_on_quantised_experts():
    model = models.load(DATA / "gpt_oss", dtype="f", quantize="Q8_0")
    models.add_lora(model, 2, rngs=nnx.Rngs(0))
    gradient = nnx.grad(lambda m: m.loss(np.arange(20)), argnums=nnx.DiffState(0, nnx.LoRAParam))
    first = nnx.jit(gradient)(model)["layers"][0]
    assert (
        set(first) == {"attention"} and np.abs(first["attention"]["qkv"]["lora_b"][...]).max() > 0
    )


@pytest.mark.large
def test_granite_answers_as_in_transformers(capsys):
    expected = json.loads((DATA / "granite.json").read_text())
    assert models.load_tokenizer(GRANITE).chat(expected["messages"]) == expected["prompts"][1]
    model = models.load(GRANITE, dtype="float32", max_positions=256)
    ids = models.generate(model, expected["prompts"], max_new_tokens=24, stop_ids=())
    assert ids == expected["greedy"]
    del model
    cli.main(["generate", "--model", GRANITE, "What is the capital of France?"])
    assert "Paris" in capsys.readouterr().out
