"""A GGUF file's byte-level BPE vocabulary, rewritten as a `tokenizer.json`."""

from pathlib import Path
from typing import Any

from gguf import TokenType

from jaxkernels.models._formats import gguf_file
from jaxkernels.models._formats.settings import Settings

_KEY = "tokenizer.ggml."


def _byte_level(*, use_regex: bool) -> dict[str, Any]:
    return dict(type="ByteLevel", add_prefix_space=False, trim_offsets=False, use_regex=use_regex)


def _words(digits: str) -> list[dict[str, Any]]:
    pattern = (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    split = dict(type="Split", pattern={"Regex": pattern}, behavior="Isolated", invert=False)
    return [split, _byte_level(use_regex=False)]


# The file names its way of splitting text, but does not hold it.
_LLAMA3, _QWEN = ("llama-bpe", "llama3", "llama-v3"), ("qwen2", "deepseek-r1-qwen")
_PRE_TOKENIZERS = {
    "gpt-2": [_byte_level(use_regex=True)],
    "smollm": [dict(type="Digits", individual_digits=True), _byte_level(use_regex=True)],
    **dict.fromkeys(_LLAMA3, _words(r"\p{N}{1,3}")),
    **dict.fromkeys(_QWEN, _words(r"\p{N}")),
}

# Files name one end token and leave out the others, so llama.cpp knows them by their text.
_END_TEXTS = {
    *("<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>", "<eos>", "[EOS]"),
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<|return|>", "<|call|>"),
    *("<end_of_turn>", "<turn|>", "<end_of_utterance>", "<EOT>", "_<EOT>", "[EOT]"),
    *("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<|fim_repo|>", "<|repo_name|>", "<fim-repo>"),
    *("<reponame>", "<|file_sep|>"),
}


def end_tokens(settings: Settings) -> tuple[int, ...]:
    """The ids that end a reply: those that the file names, then those with a known text."""
    roles = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
    named = [index for role in roles for index in settings.ids(f"{_KEY}{role}_token_id")]
    tokens, kinds = _vocabulary(settings) if _KEY + "tokens" in settings.values else ([], [])
    known = {
        token: index
        for index, token in enumerate(tokens)
        # To Qwen and Gemma, </s> is a piece of HTML.
        if token in _END_TEXTS or (token == "</s>" and kinds[index] == TokenType.CONTROL)
    }
    if "<|return|>" in known and "<|call|>" in known:
        known.pop("<|end|>", None)  # In gpt-oss's format, it ends only one part of a reply.
    return tuple(dict.fromkeys([*named, *known.values()]))


def _vocabulary(settings: Settings) -> tuple[list[str], list[int]]:
    """Each token's text and type."""
    tokens = settings.get(_KEY + "tokens", list)
    if not tokens or type(tokens[0]) is not str:
        raise ValueError(f"{settings.origin}: {_KEY}tokens must hold strings")
    return tokens, _for_each_token(settings, "token_type", len(tokens), TokenType.NORMAL)


def _for_each_token(settings: Settings, key: str, count: int, default: Any) -> list[Any]:
    values = settings.get(_KEY + key, list, [default] * count)
    if len(values) != count or type(values[0]) is str:
        raise ValueError(
            f"{settings.origin}: {_KEY}{key} must hold a number for each of {count} tokens"
        )
    return values


def read(path: Path) -> tuple[dict[str, Any], str | None, dict[str, str]]:
    """The arguments of `Tokenizer`."""
    settings, _ = gguf_file.read(path)
    model, pre = (settings.get(_KEY + key, str, None) for key in ("model", "pre"))
    if model != "gpt2" or pre not in _PRE_TOKENIZERS:
        raise ValueError(
            f"{path}: its tokenizer ({_KEY}model = {model!r}, pre = {pre!r}) is not supported; "
            "use the original model's hub id or folder for the tokenizer (--tokenizer)"
        )
    tokens, kinds = _vocabulary(settings)
    special_ids = {}
    for name, key in (("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")):
        index = settings.get(f"{_KEY}{key}_token_id", int, None)
        if index is not None and 0 <= index < len(tokens):
            special_ids[name] = index

    flags = dict(single_word=False, lstrip=False, rstrip=False, normalized=False)
    definition = {
        "version": "1.0",
        "added_tokens": [
            dict(flags, id=index, content=token, special=kind == TokenType.CONTROL)
            for index, (token, kind) in enumerate(zip(tokens, kinds, strict=True))
            if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
        ],
        "normalizer": {"type": "NFC"} if pre in _QWEN else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": _PRE_TOKENIZERS[pre]},
        "post_processor": _post_processor(settings, tokens, special_ids, pre in _LLAMA3),
        "decoder": _byte_level(use_regex=False),
        "model": {
            "type": "BPE",
            "vocab": {token: index for index, token in enumerate(tokens)},
            "merges": settings.get(_KEY + "merges", list),
            "ignore_merges": pre in _LLAMA3,
        },
    }
    specials = {f"{name}_token": tokens[index] for name, index in special_ids.items()}
    return definition, settings.get("tokenizer.chat_template", str, None), specials


def _post_processor(
    settings: Settings, tokens: list[str], special_ids: dict[str, int], adds_bos: bool
) -> dict[str, Any] | None:
    added = {}
    for name, default in (("bos", adds_bos), ("eos", False)):
        if settings.get(f"{_KEY}add_{name}_token", bool, default):
            if name not in special_ids:
                raise ValueError(f"{settings.origin}: {_KEY}{name}_token_id is missing or invalid")
            index = special_ids[name]
            added[name] = {"id": name, "ids": [index], "tokens": [tokens[index]]}
    if not added:
        return None

    def around(text: str) -> list[dict[str, Any]]:
        return [
            {"Sequence" if piece == text else "SpecialToken": {"id": piece, "type_id": 0}}
            for piece in ("bos", text, "eos")
            if piece == text or piece in added
        ]

    return {
        "type": "TemplateProcessing",
        "single": around("A"),
        "pair": around("A") + around("B"),
        "special_tokens": added,
    }
