"""Text to token ids and back, and chat templates."""

import collections
import itertools
import json
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from jaxkernels.models._formats import chat as _chat
from jaxkernels.models._formats import source as _source
from jaxkernels.models._formats.settings import Settings

_FILES = [
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
]
_MAX_DEFINITION_BYTES = 128 << 20  # Gemma's has 33 MB

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_MAX_UNFINISHED = 3  # bytes of a character, each of which may show as a replacement
_WINDOW = 16  # tokens: enough for that many replacements, and the character before them


class Tokenizer:
    """Turns text into a model's token ids, and back. `load_tokenizer` makes one.

    Its `chat_template` is the Jinja program with which `chat` lays out a conversation, or `None`.

    >>> from jaxkernels import models
    >>> tokenizer = models.load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")  # doctest: +SKIP
    >>> ids = tokenizer.chat([{"role": "user", "content": "Hi!"}])  # doctest: +SKIP
    >>> tokenizer.decode(ids).splitlines()[-3:]  # doctest: +SKIP
    ['user', 'Hi!', 'assistant']
    """

    def __init__(
        self,
        definition: Mapping[str, Any],
        chat_template: str | Mapping[str, str] | None,
        specials: Mapping[str, str],
    ):
        """`definition` is what `tokenizer.json` holds; `specials` are the template's variables."""
        text = json.dumps({**definition, "padding": None, "truncation": None})
        try:
            backend: Any = tokenizers.Tokenizer.from_str(text)
            # From version 1.0, a tokenizer must be compiled before it encodes.
            self._backend: Any = backend.compile() if hasattr(backend, "compile") else backend
        except Exception as error:  # tokenizers raises nothing narrower
            raise ValueError(f"invalid tokenizer: {_source.first_line(error)}") from None
        named = {"default": chat_template} if isinstance(chat_template, str) else chat_template
        self._templates = dict(named or {})
        self.chat_template = self._templates.get("default")
        self._specials = dict(specials)
        added = definition.get("added_tokens") or ()
        self._hidden = {token["content"] for token in added if token.get("special")}
        byte_ids = [self._backend.token_to_id(f"<0x{byte:02X}>") for byte in range(256)]
        falls_back = None not in byte_ids and self._backend.decode([byte_ids[ord("a")]]) == "a"
        self._byte_ids = byte_ids if falls_back else []
        self._bytes = {token: byte for byte, token in enumerate(self._byte_ids)}

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The list of ids for `text`, with any special tokens that the model puts around a text."""
        if not isinstance(text, str):
            raise TypeError(f"encode: expected text as a str, got {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"encode: text is not valid Unicode at index {error.start}") from None
        return list(self._backend.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of one sequence of `ids`, without special tokens."""
        return self._text([token for token in _checked_ids(ids) if self._is_shown(token)])

    def decode_stream(self, ids: Iterable[int], *, after: Sequence[int] = ()) -> Iterator[str]:
        """Yields pieces of text as `ids` arrive, and never a part of a character.

        The pieces add up to what `decode` gives. `after` is the ids of a prompt that they continue.
        """
        return self._stream(ids, [token for token in _checked_ids(after) if self._is_shown(token)])

    def chat(
        self,
        messages: Iterable[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        chat_template: str | None = None,
        continue_final_message: bool = False,
        return_assistant_tokens_mask: bool = False,
        **variables: Any,
    ) -> Any:
        """The list of ids for a conversation, laid out as the model was trained to see it.

        Args:
          messages: dictionaries such as `{"role": "user", "content": "Hi!"}`.
          add_generation_prompt: end with the start of the assistant's turn.
          chat_template: the name of another of the model's templates, or a template itself.
          continue_final_message: leave the last message open, for the model to go on with.
          return_assistant_tokens_mask: return a dict of three lists: `input_ids`, `attention_mask`,
            and `assistant_masks`, which is 1 at the assistant's tokens.
          variables: go to the template, as `tools` does.
        """
        messages = list(messages)
        if not all(isinstance(message, Mapping) for message in messages):
            raise TypeError("chat: expected messages as a list of {'role': ..., 'content': ...}")
        variables = self._specials | _chat.checked_variables(
            variables, return_assistant_tokens_mask
        )
        variables["messages"] = [dict(message) for message in messages]
        variables["add_generation_prompt"] = bool(add_generation_prompt)
        templates = self._templates
        if self.chat_template != templates.get("default"):  # The caller's replaces them all.
            templates = {} if self.chat_template is None else {"default": self.chat_template}
        template = _chat.choose_template(templates, chat_template, variables["tools"] is not None)

        if continue_final_message:
            if return_assistant_tokens_mask or isinstance(continue_final_message, str):
                raise ValueError(
                    "chat: continue_final_message must be a bool, and does not go with "
                    "return_assistant_tokens_mask"
                )
            text = _chat.render_unfinished(template, variables)
        else:
            text, blocks = _chat.render(template, variables)
        ids = self.encode(text, add_special_tokens=False)
        if not return_assistant_tokens_mask:
            return ids
        mask = [0] * len(ids)
        for start, end in _chat.assistant_spans(template, (text, blocks)):
            first, last = self._place(text[:start], ids)[0], self._place(text[:end], ids)[1]
            mask[first:last] = [1] * (last - first)
        return {"input_ids": ids, "attention_mask": [1] * len(ids), "assistant_masks": mask}

    def _is_shown(self, token: int) -> bool:
        text = self._backend.id_to_token(token)
        return text is not None and text not in self._hidden

    def _text(self, ids: list[int]) -> str:
        """For one bad byte, tokenizers would replace a whole run of byte tokens, which a stream
        has already shown. So bad bytes are replaced first, one by one, as sentencepiece does."""
        valid: list[int] = []
        for are_bytes, run in itertools.groupby(ids, self._bytes.__contains__):
            if are_bytes:
                text = bytes(map(self._bytes.__getitem__, run)).decode(errors="surrogateescape")
                text = "".join(_REPLACEMENT if "\udc80" <= c <= "\udcff" else c for c in text)
                valid += (self._byte_ids[byte] for byte in text.encode())
            else:
                valid += run
        return self._backend.decode(valid, skip_special_tokens=False)

    def _stream(self, ids: Iterable[int], prompt: list[int]) -> Iterator[str]:
        """A token's text is what it adds to the text of the few before it.

        tokenizers' `DecodeStream` repeats a prompt that ends inside a character, raises on a bad
        byte, and takes quadratic time over a run of bad bytes or of special tokens.
        """
        window = collections.deque(prompt, _WINDOW)
        held = inherited = _unfinished(self._text([*window]))
        for token in ids:
            if not self._is_shown(token := _checked_ids([token])[0]):
                continue
            shown = len(self._text([*window])) - held
            text = self._text([*window, token])[shown:]
            window.append(token)
            held = _unfinished(text)
            text = text[: len(text) - held]
            # Replacements that end the prompt, and did not become a character, are the prompt's.
            skipped = min(inherited, len(text) - len(text.lstrip(_REPLACEMENT)))
            inherited -= skipped
            if text := text[skipped:]:
                inherited = 0
                yield text
        if held > inherited:
            yield _REPLACEMENT * (held - inherited)

    def _place(self, prefix: str, ids: list[int]) -> tuple[int, int]:
        """How many of a text's `ids` lie wholly within its `prefix`, and how many begin there.

        From version 1.0, tokenizers gives no offsets.
        """
        own = self.encode(prefix, add_special_tokens=False)
        same = sum(itertools.takewhile(bool, map(operator.eq, own, ids)))
        start = max(same - _WINDOW, 0)
        wanted = self._text(own[start:])
        for count in range(same, len(ids) + 1):
            text = self._text(ids[start:count])
            if len(text.rstrip(_REPLACEMENT)) >= len(wanted) or text == wanted:
                return count - (len(text) > len(wanted)), count
        return len(ids), len(ids)


def _checked_ids(ids: Iterable[int]) -> list[int]:
    try:
        tokens = [operator.index(token) for token in ids]
    except TypeError:
        raise TypeError(f"decode: expected one list of token ids, got {ids!r:.60}") from None
    if not all(0 <= token < 2**32 for token in tokens):
        raise ValueError(f"decode: expected token ids, got {min(tokens)} to {max(tokens)}")
    return tokens


def _unfinished(text: str) -> int:
    """How many of the last characters may yet turn into one, when more bytes come."""
    return min(len(text) - len(text.rstrip(_REPLACEMENT)), _MAX_UNFINISHED)


def load_tokenizer(source: _source.Source) -> Tokenizer:
    """Reads the `Tokenizer` of a hub id, a folder or a GGUF file.

    >>> from jaxkernels import models
    >>> tokenizer = models.load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")  # doctest: +SKIP
    >>> tokenizer.encode("Hello world")  # doctest: +SKIP
    [19556, 905]
    """
    if _source.is_gguf(source):
        from jaxkernels.models._formats import gguf_tokenizer

        parts = gguf_tokenizer.read(_source.gguf_files(source, first_only=True)[0])
    else:
        parts = _read_folder(_source.folder(source, _FILES))
    try:
        return Tokenizer(*parts)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None


def _read_folder(folder: Path) -> tuple[dict[str, Any], dict[str, str], dict[str, str]]:
    definition = _source.read_json(folder / "tokenizer.json", limit=_MAX_DEFINITION_BYTES)
    values: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "chat_template.json", "tokenizer_config.json"):
        values |= Settings(_source.read_json(folder / name, optional=True), name).values

    settings = Settings(values, folder / "tokenizer_config.json")
    settings.only("split_special_tokens", False)
    _add_tokens(definition, settings)

    specials = {}
    for key, value in values.items():
        token = value.get("content") if isinstance(value, dict) else value
        if key.endswith("_token") and isinstance(token, str):
            specials[key] = token
    return definition, _read_templates(folder, settings), specials


def _read_templates(folder: Path, settings: Settings) -> dict[str, str]:
    """Each template by its name. As in transformers, those in files replace the settings'."""
    paths = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").is_file():
        paths["default"] = folder / "chat_template.jinja"
    stated = {} if "default" in paths else settings.values.get("chat_template", {})
    if isinstance(stated, str):
        stated = {"default": stated}
    elif isinstance(stated, list) and all(isinstance(entry, dict) for entry in stated):
        stated = {str(entry.get("name")): entry.get("template") for entry in stated}
    if not isinstance(stated, dict) or not all(isinstance(text, str) for text in stated.values()):
        raise ValueError(
            f"{settings.origin}: chat_template must be a template, or a list of "
            "{'name': ..., 'template': ...}"
        )
    return stated | {name: _source.read_text(path) for name, path in paths.items()}


def _add_tokens(definition: dict[str, Any], settings: Settings) -> None:
    """Some models list added tokens, such as Qwen3's `<think>`, only beside `tokenizer.json`."""
    flags = dict(single_word=False, lstrip=False, rstrip=False, normalized=False, special=False)
    try:
        tokens = {token["id"]: token for token in definition.get("added_tokens") or ()}
        for index, token in settings.get("added_tokens_decoder", dict, {}).items():
            stated = {name: token[name] for name in (*flags, "content") if name in token}
            tokens[int(index)] = flags | tokens.get(int(index), {}) | stated | {"id": int(index)}
        definition["added_tokens"] = [tokens[index] for index in sorted(tokens)]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{settings.origin}: invalid added tokens ({error!r})") from None
