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
from tests.models.tokenizer_files import sentencepiece_tokenizer

HELLO = [{"role": "user", "content": "hello"}]
REPLACEMENT = "\N{REPLACEMENT CHARACTER}"


def assert_equals_transformers(tokenizer, expected):
    assert [tokenizer.encode(text) for text in expected["texts"]] == expected["ids"]
    assert [tokenizer.decode(ids) for ids in expected["ids"]] == expected["decoded"]
    assert tokenizer.chat(iter(expected["messages"])) == expected["chat"]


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


@pytest.fixture(params=["byte-level", "byte fallback"])
def tokenizer(request, tmp_path):
    if request.param == "byte-level":
        return models.load_tokenizer(DATA / "qwen3")
    return sentencepiece_tokenizer(tmp_path, add_bos_token=False)


def test_streaming_continues_a_prompt_wherever_it_ends(tokenizer):
    text = "ok鱻麤龘\n🦐 ok  é"
    ids = tokenizer.encode(text)
    for cut in range(len(ids) + 1):
        whole_characters = tokenizer.decode(ids[:cut]).rstrip(REPLACEMENT)
        pieces = tokenizer.decode_stream(ids[cut:], after=ids[:cut])
        assert whole_characters + "".join(pieces) == text


def test_streaming_any_ids_equals_decoding_them(tokenizer, rng):
    words = [tokenizer.encode(text) for text in ("🦐", "é", " the", REPLACEMENT * 5)]
    for _ in range(80):
        # Whole and broken characters, runs of special tokens, and ids beyond the vocabulary.
        parts = [*words, *(word[:-1] for word in words), [2] * 20, rng.integers(0, 450, 4)]
        ids = [token for index in rng.integers(0, len(parts), 8) for token in parts[index]]
        assert "".join(tokenizer.decode_stream(ids)) == tokenizer.decode(ids)
        prompt = [*words[2], *words[0][:-1]]
        continued = "".join(tokenizer.decode_stream([*words[2], *ids], after=prompt))
        assert tokenizer.decode(prompt) + continued == tokenizer.decode([*prompt, *words[2], *ids])


def test_a_bad_byte_spoils_no_other_character(tokenizer):
    assert tokenizer.decode(tokenizer.encode("鱻麤龘")[:-2]) == "鱻麤" + REPLACEMENT


def test_streaming_does_bounded_work_for_each_token(tokenizer, monkeypatch):
    sizes, decode = [], tokenizer._text
    monkeypatch.setattr(tokenizer, "_text", lambda ids: sizes.append(len(ids)) or decode(ids))
    ids = tokenizer.encode("é")[-1:] * 500 + [2] * 500
    assert "".join(tokenizer.decode_stream(ids, after=ids)) == REPLACEMENT * 500
    assert max(sizes) < 20 and len(sizes) < 2 * len(ids)


def test_streaming_reads_the_prompt_at_once(tokenizer):
    *prompt, last = tokenizer.encode("é")
    pieces = tokenizer.decode_stream([last], after=prompt)
    prompt.clear()
    assert list(pieces) == ["é"]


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
