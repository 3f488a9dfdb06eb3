"""`save`, and adapters to and from PEFT's folders.

With transformers and peft installed, the large tests load what we write with those.
"""

import dataclasses
import json
import os
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from jaxkernels import models
from jaxkernels.models._formats import transformers as format
from tests.models.model_files import (
    DATA,
    edited_copy,
    read_folder,
    recorded,
    relative_error,
    tiny,
    write_gguf,
)
from tests.models.test_families import NAMES, forward

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
TOKENS = np.arange(20)


def with_adapters(name, targets, **options):
    model = models.load(DATA / name, dtype="float32", **options)
    init = nnx.initializers.normal(0.1)
    models.add_lora(model, 2, targets=targets, alpha=3, b_initializer=init, rngs=nnx.Rngs(0))
    return model


def contents(folder):
    return {path: path.is_dir() or path.read_bytes() for path in folder.rglob("*")}


def two_shards():
    return jax.make_mesh((2,), ("model",), devices=jax.devices("cpu")[:2])


@pytest.mark.parametrize("name", [*NAMES, "llama-biased", "deepseek_v3-direct"])
def test_a_saved_model_has_the_tensors_and_settings_that_it_came_with(name, tmp_path):
    models.save(models.load(DATA / name), tmp_path / "new" / "folder")
    saved, original = (read_folder(f)[1] for f in (tmp_path / "new" / "folder", DATA / name))
    jax.tree.map(np.testing.assert_array_equal, saved, original)
    assert models.load(tmp_path / "new" / "folder").config == tiny(name).config


@pytest.mark.parametrize("name", ["llama", "phi3"])
def test_split_weights_are_saved_in_shards_of_the_usual_order(name, tmp_path, monkeypatch):
    monkeypatch.setattr(format, "_SHARD_BYTES", 30_000)
    models.save(models.load(DATA / name, mesh=two_shards()), tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    jax.tree.map(
        np.testing.assert_array_equal, read_folder(tmp_path)[1], read_folder(DATA / name)[1]
    )
    assert models.load(tmp_path).config == tiny(name).config


def from_gguf(name, folder):
    path = folder / "model.gguf"
    stored = write_gguf(path, *read_folder(DATA / name), {"attn_v": "Q5_0", "ffn_up": "F32"})
    return models.load(path, dtype="float32"), stored


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_gguf_model_is_saved_dequantised(name, tmp_path):
    model, stored = from_gguf(name, tmp_path)
    models.save(model, tmp_path)
    jax.tree.map(np.testing.assert_array_equal, read_folder(tmp_path)[1], stored)
    saved = models.load(tmp_path)
    assert saved.config.family == name
    np.testing.assert_allclose(saved.rope.table[...], model.rope.table[...], atol=1e-4)


def test_a_model_that_transformers_lacks_is_refused(tmp_path):
    config = dataclasses.replace(tiny("qwen3").config, mlp_bias=True)
    with pytest.raises(ValueError, match="save: no model of transformers"):
        models.save(nnx.eval_shape(lambda: models.Decoder(config, rngs=nnx.Rngs(0))), tmp_path)


def test_a_folder_that_holds_a_model_is_replaced_only_if_asked(tmp_path):
    folder = shutil.copytree(DATA / "llama", tmp_path / "model")
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=r"already holds config\.json.*overwrite=True"):
        models.save(tiny("qwen3"), folder)
    assert contents(tmp_path) == before
    models.save(tiny("qwen3"), folder, overwrite=True)
    assert [path.name for path in folder.glob("model*")] == ["model.safetensors"]
    assert (folder / "tokenizer.json").read_bytes() == before[folder / "tokenizer.json"]
    assert models.load(folder).config == tiny("qwen3").config and os.listdir(tmp_path) == ["model"]


@pytest.mark.parametrize("is_new", [False, True])
def test_a_save_that_is_interrupted_at_any_point_changes_nothing(is_new, tmp_path, monkeypatch):
    folder = tmp_path / "model"
    if not is_new:
        shutil.copytree(DATA / "llama", folder)
    before, countdown = contents(tmp_path), [0]

    def interruptible(function):
        def call(*args):
            countdown[0] -= 1
            if countdown[0] == 0:
                raise KeyboardInterrupt
            return function(*args)

        return call

    for module, name in ((os, "replace"), (safetensors.numpy, "save_file")):
        monkeypatch.setattr(module, name, interruptible(getattr(module, name)))
    for countdown[0] in range(1, 30):
        try:
            models.save(tiny("qwen3"), folder, overwrite=True)
            break
        except KeyboardInterrupt:
            assert contents(tmp_path) == before
    assert models.load(folder).config == tiny("qwen3").config


@pytest.mark.parametrize("name", ["qwen3", "phi3", "deepseek_v3", "qwen3_5"])
@pytest.mark.parametrize("split", [False, True])
def test_an_adapter_that_peft_wrote_gives_its_logits(name, split):
    folder, mesh = DATA / f"{name}-adapter", two_shards() if split else None
    model = models.load(DATA / name, dtype="float32", adapter=folder, mesh=mesh)
    with jax.set_mesh(mesh):
        np.testing.assert_allclose(
            forward(model, TOKENS)[-2:], np.load(folder / "logits.npy"), atol=1e-4
        )


def test_an_adapter_in_a_models_folder_or_naming_its_model_is_used(tmp_path, monkeypatch):
    folder = shutil.copytree(
        DATA / "qwen3-adapter", edited_copy("qwen3", tmp_path), dirs_exist_ok=True
    )
    monkeypatch.chdir(DATA)
    for source in (folder, "qwen3-adapter"):
        logits = forward(models.load(source, dtype="float32"), TOKENS)
        np.testing.assert_allclose(logits[-2:], np.load(folder / "logits.npy"), atol=1e-4)
    with pytest.raises(FileExistsError, match="whose adapter would be put on the saved model"):
        models.save(tiny("qwen3"), folder, overwrite=True)


ADAPTED = [
    ("llama", ["qkv", "up_proj", "o_proj"]),
    ("phi3", ["q_proj", "v_proj", "gate_up"]),
    ("qwen3_5", ["qkv", "in_proj_a", "out"]),
]


@pytest.mark.parametrize(("name", "targets"), ADAPTED)
def test_adapters_saved_apart_or_merged_give_the_same_logits(name, targets, tmp_path):
    model = with_adapters(name, targets, mesh=two_shards())
    models.save_adapter(model, tmp_path / "apart")
    models.save(model, tmp_path / "merged")
    with jax.set_mesh(two_shards()):
        expected = forward(model, TOKENS)
    apart = models.load(DATA / name, dtype="float32", adapter=tmp_path / "apart")
    for loaded in (apart, models.load(tmp_path / "merged")):
        np.testing.assert_allclose(forward(loaded, TOKENS), expected, atol=1e-4)
    assert relative_error(forward(tiny(name), TOKENS), expected) > 0.1
    for folder in ("apart", "merged"):  # The second would then apply the adapters twice.
        with pytest.raises(FileExistsError, match=r"save_adapter: .*overwrite=True"):
            models.save_adapter(model, tmp_path / folder)


def test_target_modules_names_no_more_than_has_an_adapter(tmp_path):
    def targets(model):
        models.save_adapter(model, tmp_path, overwrite=True)
        return json.loads((tmp_path / "adapter_config.json").read_text())["target_modules"]

    model = with_adapters("qwen3", ["down_proj"])
    assert targets(model) == ["down_proj"]
    model.layers[1].feed_forward.down = model.layers[1].feed_forward.down.base_module
    assert targets(model) == ["model.layers.0.mlp.down_proj"]
    assert targets(with_adapters("deepseek_v3", ["down_proj"])) == [
        "model.layers.0.mlp.down_proj",
        "model.layers.1.mlp.shared_experts.down_proj",
    ]
    with pytest.raises(NotADirectoryError, match="this is a file; name its folder"):
        models.load_adapter(model, tmp_path / "adapter_model.safetensors")


def test_lora_disabled_gives_the_base_model_and_then_the_adapters_back():
    model = with_adapters("qwen3", "all-linear")
    before = jax.tree.structure(model)
    assert len(jax.tree.leaves(nnx.state(model, nnx.LoRAParam))) == 2 * 7 * 2
    with pytest.raises(ZeroDivisionError), models.lora_disabled(model):
        expected = recorded("qwen3")
        np.testing.assert_allclose(
            forward(model, expected["tokens"]), expected["logits"], atol=1e-4
        )
        raise ZeroDivisionError
    assert jax.tree.structure(model) == before


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen3", {"use_dora": True}, "use_dora = True is not supported"),
        ("qwen3", {"peft_type": "IA3"}, "peft_type = 'IA3' is not supported"),
        ("qwen3", {"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ("qwen3", {"init_lora_weights": "pissa"}, "init_lora_weights"),
        ("qwen3", {"alpha_pattern": {"(": 1}}, "not a regular expression"),
        ("llama", {}, "trained on another model"),
        ("phi3", {}, "trained on another model"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused_and_changes_nothing(
    name, changes, message, tmp_path
):
    path = shutil.copytree(DATA / "qwen3-adapter", tmp_path / "adapter") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes), "utf-8-sig")
    model = nnx.clone(tiny(name))
    with pytest.raises(ValueError, match=message):
        models.load_adapter(model, path.parent)
    assert jax.tree.structure(model) == jax.tree.structure(tiny(name))


def without_v_proj(tmp_path):
    path = shutil.copytree(DATA / "qwen3-adapter", tmp_path / "adapter") / "adapter_config.json"
    path.write_text(path.read_text().replace(', "v_proj"]', "]"))
    with pytest.warns(UserWarning, match=r"target_modules does not name .*\.v_proj"):
        return models.load(DATA / "qwen3", dtype="float32", adapter=path.parent)


def test_a_module_taken_out_of_target_modules_gets_no_adapter(tmp_path):
    assert list(without_v_proj(tmp_path).layers[0].attention.qkv.adapters) == ["q_proj"]


def logits_of_transformers(folder, adapter=None):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    if adapter:
        model = pytest.importorskip("peft").PeftModel.from_pretrained(model, adapter)
    return model(torch.tensor(TOKENS[None])).logits[0].detach().numpy()


@pytest.mark.large
@pytest.mark.parametrize("name", [*NAMES, "llama-biased", "llama as GGUF", "mistral as GGUF"])
def test_transformers_loads_what_save_wrote(name, tmp_path):
    model = from_gguf(name.split()[0], tmp_path)[0] if "GGUF" in name else tiny(name)
    models.save(model, tmp_path)
    expected = forward(models.load(tmp_path) if "GGUF" in name else model, TOKENS)
    np.testing.assert_allclose(logits_of_transformers(tmp_path), expected, atol=1e-4)


@pytest.mark.large
@pytest.mark.parametrize(("name", "targets"), [*ADAPTED, *((name, "all-linear") for name in NAMES)])
def test_peft_loads_what_save_adapter_wrote(name, targets, tmp_path):
    model = with_adapters(name, targets)
    models.save_adapter(model, tmp_path)
    logits = logits_of_transformers(DATA / name, tmp_path)
    np.testing.assert_allclose(logits, forward(model, TOKENS), atol=1e-4)


@pytest.mark.large
def test_peft_leaves_that_module_out_too(tmp_path):
    ours = forward(without_v_proj(tmp_path), TOKENS)
    with pytest.warns(UserWarning, match="unexpected adapter keys"):
        theirs = logits_of_transformers(DATA / "qwen3", tmp_path / "adapter")
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
