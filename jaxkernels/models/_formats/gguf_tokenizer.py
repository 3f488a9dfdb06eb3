"""A GGUF file's vocabulary, byte-level BPE or SentencePiece, rewritten as a `tokenizer.json`."""

import re
from pathlib import Path
from typing import Any

from gguf import TokenType

from jaxkernels.models._formats import gguf_file
from jaxkernels.models._formats.settings import Settings

_KEY = "tokenizer.ggml."
_SPACE = "▁"  # as SentencePiece writes it
# Limits on a SentencePiece vocabulary, whose merges take a search. The manual states them.
_MAX_PIECE, _MAX_CHARACTERS = 512, 1 << 23


def _bytes(*, use_regex: bool) -> dict[str, Any]:
    return dict(type="ByteLevel", add_prefix_space=False, trim_offsets=False, use_regex=use_regex)


def _splits(*patterns: str) -> list[dict[str, Any]]:
    split = dict(type="Split", behavior="Isolated", invert=False)
    return [*(split | {"pattern": {"Regex": p}} for p in patterns), _bytes(use_regex=False)]


_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _words(digits: str, letters: str = r"\p{L}") -> list[dict[str, Any]]:
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return _splits(f"{_SUFFIX}|{_LEAD}[{letters}]+|{digits}|{signs}|{_BLANKS}")


def _cased_words(digits: str, suffix: str = "") -> list[dict[str, Any]]:
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return _splits(rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}")


# A byte-level file names its way of splitting text, but does not hold it.
_LLAMA3, _TEKKEN = ("llama-bpe", "llama3", "llama-v3"), ("tekken", "pixtral")
_QWEN = ("qwen2", "deepseek-r1-qwen")
_SINGLE_DIGITS = [dict(type="Digits", individual_digits=True), _bytes(use_regex=True)]
_PRE_TOKENIZERS = {
    "gpt-2": [_bytes(use_regex=True)],
    **dict.fromkeys(("smollm", "refact", "starcoder"), _SINGLE_DIGITS),
    **dict.fromkeys((*_LLAMA3, "dbrx", "smaug-bpe"), _words(r"\p{N}{1,3}")),  # Phi-4's is "dbrx"
    **dict.fromkeys(_QWEN, _words(r"\p{N}")),
    "qwen35": _words(r"\p{N}", r"\p{L}\p{M}"),
    **dict.fromkeys(_TEKKEN, _cased_words(r"\p{N}")),
    "deepseek-v3": _splits(
        r"\p{N}{1,3}",
        r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
        + _BLANKS,
    ),
    "gpt-4o": _cased_words(r"\p{N}{1,3}", f"{_SUFFIX}?"),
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


def read(path: Path) -> tuple[dict[str, Any], dict[str, str], dict[str, str]]:
    """The arguments of `Tokenizer`."""
    settings, _ = gguf_file.read(path)
    model, pre = (settings.get(_KEY + key, str, None) for key in ("model", "pre"))
    if model != "llama" and (model != "gpt2" or pre not in _PRE_TOKENIZERS):
        raise ValueError(
            f"{path}: its tokenizer ({_KEY}model = {model!r:.40}, pre = {pre!r:.40}) is not "
            "supported; use the original model's hub id or folder for the tokenizer (--tokenizer)"
        )
    tokens, kinds = _vocabulary(settings)
    for index in end_tokens(settings):
        if 0 <= index < len(tokens) and tokens[index] in _END_TEXTS:
            kinds[index] = TokenType.CONTROL  # which some converters leave out

    special_ids = {}
    defaults = {"unk": 0, "bos": 1, "eos": 2} if model == "llama" else {}
    for name, key in (("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")):
        index = settings.get(f"{_KEY}{key}_token_id", int, defaults.get(name, -1))
        if 0 <= index < len(tokens):
            special_ids[name] = index

    if model == "llama":
        definition = _sentencepiece(settings, tokens, kinds)
    else:
        definition = _byte_level(settings, tokens, kinds, pre)
    adds_bos = model == "llama" or pre in _LLAMA3 + _TEKKEN
    definition["post_processor"] = _post_processor(settings, tokens, special_ids, adds_bos)
    specials = {f"{name}_token": tokens[index] for name, index in special_ids.items()}
    return {"version": "1.0", **definition}, _templates(settings), specials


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


def _templates(settings: Settings) -> dict[str, str]:
    keys = (re.fullmatch(r"tokenizer\.chat_template(?:\.(.+))?", key) for key in settings.values)
    return {key[1] or "default": settings.get(key[0], str) for key in keys if key}


def _added_tokens(tokens: list[str], kinds: list[int]) -> list[dict[str, Any]]:
    """Those that are found in the text before it is split and merged."""
    flags = dict(single_word=False, lstrip=False, rstrip=False, normalized=False)
    whole = {TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED}
    return [
        dict(flags, id=index, content=token, special=kind != TokenType.USER_DEFINED)
        for index, (token, kind) in enumerate(zip(tokens, kinds, strict=True))
        if kind in whole and token
    ]


def _byte_level(
    settings: Settings, tokens: list[str], kinds: list[int], pre: str
) -> dict[str, Any]:
    return {
        "added_tokens": _added_tokens(tokens, kinds),
        "normalizer": {"type": "NFC"} if pre in (*_QWEN, "qwen35") else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": _PRE_TOKENIZERS[pre]},
        "decoder": _bytes(use_regex=False),
        "model": {
            "type": "BPE",
            "vocab": {token: index for index, token in enumerate(tokens)},
            "merges": settings.get(_KEY + "merges", list),
            "ignore_merges": pre in _LLAMA3 + _TEKKEN,
        },
    }


def _sentencepiece(settings: Settings, tokens: list[str], kinds: list[int]) -> dict[str, Any]:
    """As in llama.cpp, a space is put before each stretch of text between added tokens."""
    settings.only(_KEY + "remove_extra_whitespaces", False)
    normalizers = [dict(type="Replace", pattern={"String": " "}, content=_SPACE)]
    decoders: list[dict[str, Any]] = [
        dict(type="Replace", pattern={"String": _SPACE}, content=" "),
        dict(type="ByteFallback"),
        dict(type="Fuse"),
    ]
    added = _added_tokens(tokens, kinds)
    if settings.get(_KEY + "add_space_prefix", bool, True):
        normalizers.insert(0, dict(type="Prepend", prepend=_SPACE))
        decoders.append(dict(type="Strip", content=" ", start=1, stop=0))
    else:  # Gemma's runs of spaces are added tokens, which files write with either kind of space.
        for token in added:
            token["normalized"] = not token["special"]
    # No key says that Phi-3's tokens swallow the white space after them, so llama.cpp goes by name.
    if re.search(r"phi[- ]?3", settings.get("general.name", str, ""), re.IGNORECASE):
        for token in added:
            token["rstrip"] = token["content"] not in ("<unk>", "<s>", "<|endoftext|>")
    unknown = tokens[kinds.index(TokenType.UNKNOWN)] if TokenType.UNKNOWN in kinds else None
    return {
        "added_tokens": added,
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE",
            "vocab": {token: index for index, token in enumerate(tokens)},
            "merges": _merges(settings, tokens, kinds),
            "byte_fallback": TokenType.BYTE in kinds,
            "unk_token": unknown,
            "fuse_unk": True,
        },
    }


def _merges(settings: Settings, tokens: list[str], kinds: list[int]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the piece with the highest score."""
    if max(map(len, tokens)) > _MAX_PIECE or sum(map(len, tokens)) > _MAX_CHARACTERS:
        raise ValueError(
            f"{settings.origin}: {_KEY}tokens is over the limit of {_MAX_PIECE} characters in a "
            f"piece, or {_MAX_CHARACTERS} in all"
        )
    scores = _for_each_token(settings, "scores", len(tokens), 0.0)
    merged = {TokenType.NORMAL, TokenType.USER_DEFINED}
    pieces = {
        token: score
        for token, score, kind in zip(tokens, scores, kinds, strict=True)
        if kind in merged
    }
    if len(set(pieces.values())) == 1:  # A converter had no scores, but pieces come in their order.
        pieces = {token: -index for index, token in enumerate(pieces)}
    # Of equal scores the leftmost pair wins, so a run of spaces grows: longest left part first.
    ranked = sorted(
        (-score, -cut, piece)
        for piece, score in pieces.items()
        for cut in range(1, len(piece))
        if piece[:cut] in pieces and piece[cut:] in pieces
    )
    return [(piece[:-minus_cut], piece[-minus_cut:]) for _, minus_cut, piece in ranked]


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
