"""Tokenizers and chat templates, against ids recorded from transformers."""

import json

import pytest

from jaxkernels import models
from tests.models.model_files import (
    DATA,
    SMOLLM2,
    edited_copy,
    read_folder,
    recorded,
    smollm2_folder,
    write_gguf,
)

HELLO = [{"role": "user", "content": "hello"}]


def assert_equals_transformers(tokenizer, expected):
    assert [tokenizer.encode(text) for text in expected["texts"]] == expected["ids"]
    assert [tokenizer.decode(ids) for ids in expected["ids"]] == expected["decoded"]
    assert tokenizer.chat(iter(expected["messages"])) == expected["chat"]


def with_template(tmp_path, template):
    folder = edited_copy("qwen3", tmp_path)
    (folder / "chat_template.jinja").write_text(template)
    return models.load_tokenizer(folder)


@pytest.mark.parametrize(("name", "pre"), [("llama", "llama-bpe"), ("qwen3", "qwen2")])
def test_folders_and_gguf_files(tmp_path, name, pre):
    assert_equals_transformers(models.load_tokenizer(DATA / name), recorded(name))
    write_gguf(tmp_path / "m.gguf", *read_folder(DATA / name), tokenizer=DATA / name, pre=pre)
    assert_equals_transformers(models.load_tokenizer(tmp_path / "m.gguf"), recorded(name))


def test_smollm2(tmp_path):
    folder, expected = smollm2_folder(), json.loads((DATA / "smollm2.json").read_text())
    assert_equals_transformers(models.load_tokenizer(SMOLLM2), expected)
    config = json.loads((folder / "config.json").read_text())
    write_gguf(tmp_path / "m.gguf", config, {}, tokenizer=folder, pre="smollm")
    assert_equals_transformers(models.load_tokenizer(tmp_path / "m.gguf"), expected)


def test_another_kind_of_gguf_tokenizer_says_what_to_do(tmp_path):
    config, _ = read_folder(DATA / "llama")
    write_gguf(tmp_path / "m.gguf", config, {}, edit=lambda w: w.add_tokenizer_model("llama"))
    with pytest.raises(ValueError, match=r"'llama'.*--tokenizer"):
        models.load_tokenizer(tmp_path / "m.gguf")


def test_old_style_files(tmp_path):
    folder = edited_copy("llama", tmp_path)
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").unlink()
    templates = [{"name": "tool_use", "template": ""}, {"name": "default", "template": template}]
    settings = {"bos_token": {"content": "<|endoftext|>"}, "chat_template": templates}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    definition = json.loads((folder / "tokenizer.json").read_text())
    definition["truncation"] = {"max_length": 2, "strategy": "LongestFirst", "stride": 0}
    (folder / "tokenizer.json").write_text(json.dumps(definition), encoding="utf-8-sig")
    assert_equals_transformers(models.load_tokenizer(folder), recorded("llama"))


def test_tokens_that_only_the_tokenizer_config_lists(tmp_path):
    path = edited_copy("qwen3", tmp_path) / "tokenizer_config.json"
    added = {"321": {"content": "<pad>", "special": True}, "320": {"content": "<think>"}}
    path.write_text(json.dumps({"added_tokens_decoder": added}))
    tokenizer = models.load_tokenizer(path.parent)
    assert tokenizer.encode("<think><pad><|im_end|>") == [320, 321, 2]
    assert tokenizer.decode([320, 321, 2]) == "<think>"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"split_special_tokens": True}, "split_special_tokens = True is not supported"),
        ({"added_tokens_decoder": {"first": {}}}, "invalid added tokens"),
    ],
)
def test_a_setting_is_refused_by_name(tmp_path, settings, message):
    folder = edited_copy("qwen3", tmp_path)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(ValueError, match=message):
        models.load_tokenizer(folder)


def test_streaming_never_splits_a_character():
    tokenizer = models.load_tokenizer(DATA / "qwen3")
    ids = tokenizer.encode("é日<|im_end|>本🙂")
    assert len(ids) == 13
    assert list(tokenizer.decode_stream(ids)) == ["é", "日", "本", "🙂"]
    assert "".join(tokenizer.decode_stream(ids[:-1])) == "é日本\N{REPLACEMENT CHARACTER}"


def test_template_helpers_and_variables(tmp_path):
    template = "{% generation %}{{ mood }}{% endgeneration %}{{ strftime_now('%%') }}{{ tools }}"
    tokenizer = with_template(tmp_path, template)
    assert tokenizer.decode(tokenizer.chat(HELLO, mood="calm")) == "calm%None"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "Expected an expression"),
        ("", "gave no text"),
    ],
)
def test_templates_run_in_the_sandbox(tmp_path, template, message):
    with pytest.raises(ValueError, match=message):
        with_template(tmp_path, template).chat(HELLO)


def test_bad_input(tmp_path):
    folder = edited_copy("qwen3", tmp_path)
    (folder / "chat_template.jinja").unlink()
    tokenizer = models.load_tokenizer(folder)
    with pytest.raises(ValueError, match="no chat template"):
        tokenizer.chat(HELLO)
    with pytest.raises(ValueError, match="not valid Unicode"):
        tokenizer.encode("a\udcff")
    with pytest.raises(ValueError, match="expected token ids"):
        tokenizer.decode([-1])
    with pytest.raises(TypeError, match="one list of token ids"):
        tokenizer.decode([[70, 71]])
    (folder / "tokenizer.json").write_text("{}")
    with pytest.raises(ValueError, match="invalid tokenizer"):
        models.load_tokenizer(folder)
    with pytest.raises(FileNotFoundError, match=r"tokenizer\.json is missing"):
        models.load_tokenizer(DATA / "qwen2")
