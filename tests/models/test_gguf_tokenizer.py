"""Tokenizers and end tokens from GGUF files."""

import pytest

from jaxkernels import models
from jaxkernels.models._formats import gguf_file, gguf_tokenizer
from tests.models.model_files import DATA, read_folder, write_gguf
from tests.models.tokenizer_files import SENTENCEPIECE, sentencepiece_tokenizer, write_vocabulary

NORMAL, CONTROL, USER_DEFINED = 1, 3, 4
LLAMA = SENTENCEPIECE["llama"]


@pytest.mark.parametrize("kind", SENTENCEPIECE)
def test_ids_equal_sentencepiece(tmp_path, kind):
    tokenizer, expected = sentencepiece_tokenizer(tmp_path, kind), SENTENCEPIECE[kind]
    for text, ids, decoded in zip(*map(expected.get, ("texts", "ids", "decoded")), strict=True):
        assert tokenizer.encode(text) == [1, *ids]
        assert tokenizer.decode([1, *ids, 2]) == decoded.replace(" ⁇ ", "")  # its sign for <unk>


def test_user_defined_spaces_as_the_converter_writes_them(tmp_path):
    gemma = SENTENCEPIECE["gemma"]
    tokens = [t.replace("▁", " ") if t in ("▁▁", "▁▁▁") else t for t in gemma["tokens"]]
    tokenizer = sentencepiece_tokenizer(tmp_path, "gemma", tokens=tokens, add_bos_token=False)
    assert [tokenizer.encode(text) for text in gemma["texts"]] == gemma["ids"]


def test_without_scores_pieces_merge_in_their_order(tmp_path):
    tokenizer = sentencepiece_tokenizer(tmp_path, scores=[-1000.0] * len(LLAMA["tokens"]))
    (tmp_path / "scored").mkdir()
    text = "Redistribution of the Derivative Works, including any other conditions"
    assert tokenizer.encode(text) == sentencepiece_tokenizer(tmp_path / "scored").encode(text)


@pytest.mark.parametrize(("name", "after"), [("Mistral", "\n the"), ("Phi 3 Mini", "the")])
def test_text_after_a_control_token(tmp_path, name, after):
    tokenizer = sentencepiece_tokenizer(
        tmp_path,
        tokens=[*LLAMA["tokens"][:-1], "<|user|>"],
        token_type=[*LLAMA["token_type"][:-1], CONTROL],
        add_eos_token=True,
        other_keys={"general.name": name},
    )
    assert tokenizer.encode("<|user|>\n the") == [1, 419, *tokenizer.encode(after)[1:-1], 2]


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("dbrx", "getHTTP|'s| |123|4|!\n|/x"),
        ("qwen35", "getHTTP|'s| |1|2|3|4|!\n|/x"),
        ("deepseek-v3", "getHTTP|'s| |123|4|!\n|/x"),
        ("tekken", "get|HTTP|'s| |1|2|3|4|!\n/|x"),
        ("gpt-4o", "get|HTTP's| |123|4|!\n/|x"),
        ("refact", "getHTTP|'s| |1|2|3|4|!|\n|/|x"),
    ],
)
def test_ways_of_splitting_text(tmp_path, pre, words):
    """Every stretch of the text is a token, so that each word becomes one."""
    text = words.replace("|", "")
    stored = text.replace(" ", "Ġ").replace("\n", "Ċ")
    pieces = {stored[i:j] for j in range(len(text) + 1) for i in range(j)}
    alphabet = {chr(c) for c in (*range(33, 127), *range(161, 173), *range(174, 324))}
    tokens = sorted(pieces | alphabet)
    merges = [f"{t[:cut]} {t[cut:]}" for t in tokens for cut in range(1, len(t))]
    keys = dict(model="gpt2", pre=pre, tokens=tokens, merges=merges, bos_token_id=0)
    tokenizer = models.load_tokenizer(write_vocabulary(tmp_path / "m.gguf", **keys))
    ids = tokenizer.encode(text, add_special_tokens=False)
    assert [tokenizer.decode([token]) for token in ids] == words.split("|")
    assert tokenizer.encode(text) == [0] * (pre == "tekken") + ids


@pytest.mark.parametrize(
    ("vocabulary", "ends"),
    [
        ({"<|im_end|>": CONTROL, "</s>": NORMAL, "<|endoftext|>": CONTROL, "<s>": CONTROL}, (0, 2)),
        ({"<eos>": CONTROL, "<end_of_turn>": USER_DEFINED, "</s>": USER_DEFINED}, (0, 1)),
        ({"<|endoftext|>": CONTROL, "<|end|>": CONTROL, "</s>": CONTROL}, (0, 1, 2)),
        ({"<|return|>": CONTROL, "<|end|>": CONTROL, "<|call|>": CONTROL}, (0, 2)),
    ],
    ids=["qwen", "gemma", "phi", "gpt-oss"],
)
def test_end_tokens_are_known_by_their_text(tmp_path, vocabulary, ends):
    keys = dict(tokens=[*vocabulary], token_type=[*vocabulary.values()], eos_token_id=0)
    settings, _ = gguf_file.read(write_vocabulary(tmp_path / "m.gguf", **keys))
    assert gguf_tokenizer.end_tokens(settings) == ends


def test_a_model_stops_on_each_end_token(tmp_path):
    write_gguf(
        tmp_path / "m.gguf", *read_folder(DATA / "qwen3"), tokenizer=DATA / "qwen3", pre="qwen2"
    )
    assert models.load(tmp_path / "m.gguf").config.stop_ids == (2, 0)  # and <|endoftext|>


def test_an_end_token_is_never_shown(tmp_path):
    tokenizer = sentencepiece_tokenizer(tmp_path, tokens=[*LLAMA["tokens"][:-1], "<end_of_turn>"])
    assert tokenizer.encode("<end_of_turn>") == [1, 419]
    assert tokenizer.decode([419]) == ""


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(model="t5"), r"'t5'.*--tokenizer"),
        (dict(model="gpt2", pre="unheard-of"), r"'unheard-of'.*--tokenizer"),
        (dict(tokens=[1, 2]), "tokens must hold strings"),
        (dict(scores=[0.0]), "scores must hold a number for each of 420 tokens"),
        (dict(token_type=LLAMA["tokens"]), "token_type must hold a number"),
        (dict(tokens=[*LLAMA["tokens"][:-1], "a" * 10**6]), "limit of 512 characters"),
        (dict(remove_extra_whitespaces=True), "remove_extra_whitespaces = True is not supported"),
    ],
)
def test_a_bad_vocabulary_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        sentencepiece_tokenizer(tmp_path, **changes)
