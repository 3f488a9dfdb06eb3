"""Text to token ids and back, and chat templates."""

import datetime
import functools
import json
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
import tokenizers

from jaxkernels.models._formats import source as _source
from jaxkernels.models._formats.settings import Settings

_FILES = [
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json"),
]


class Tokenizer:
    """A model's tokenizer, with its `chat_template` or None. `load_tokenizer` makes one."""

    def __init__(
        self, definition: Mapping[str, Any], chat_template: str | None, specials: Mapping[str, str]
    ):
        """`definition` is what `tokenizer.json` holds; `specials` are the template's variables."""
        text = json.dumps({**definition, "padding": None, "truncation": None})
        try:
            backend = tokenizers.Tokenizer.from_str(text)
            # From version 1.0, a tokenizer must be compiled before it encodes.
            self._backend: Any = backend.compile() if hasattr(backend, "compile") else backend
        except Exception as error:  # tokenizers raises nothing narrower
            raise ValueError(f"invalid tokenizer: {_source.first_line(error)}") from None
        self.chat_template = chat_template
        self._specials = dict(specials)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids of `text`, with the special tokens that the tokenizer's files ask for."""
        if not isinstance(text, str):
            raise TypeError(f"encode: expected text as a str, got {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"encode: text is not valid Unicode at index {error.start}") from None
        return list(self._backend.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, without special tokens."""
        try:
            tokens = [operator.index(token) for token in ids]
        except TypeError:
            raise TypeError(f"decode: expected one list of token ids, got {ids!r:.60}") from None
        if not all(0 <= token < 2**32 for token in tokens):
            raise ValueError(f"decode: expected token ids, got {min(tokens)} to {max(tokens)}")
        return self._backend.decode(tokens, skip_special_tokens=True)

    def decode_stream(self, ids: Iterable[int], *, after: Sequence[int] = ()) -> Iterator[str]:
        """Text as the ids arrive, in whole characters. `after` is a prompt that they continue."""
        # A token's text can depend on the one before (a leading space), so both are decoded.
        context, pending = list(after[-8:]), []
        for token in ids:
            pending.append(token)
            text = self.decode(context + pending)[len(self.decode(context)) :]
            if text and not text.endswith("\N{REPLACEMENT CHARACTER}"):
                yield text
                context, pending = pending, []
        if text := self.decode(context + pending)[len(self.decode(context)) :]:
            yield text

    def chat(
        self,
        messages: Iterable[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        **variables: Any,
    ) -> list[int]:
        """The ids of a conversation. `variables`, such as `tools`, go to the template."""
        if self.chat_template is None:
            raise ValueError("chat: this tokenizer has no chat template; use encode")
        messages = list(messages)
        if not all(isinstance(message, Mapping) for message in messages):
            raise TypeError("chat: expected messages as a list of {'role': ..., 'content': ...}")
        try:
            text = _compile(self.chat_template).render(
                {"tools": None, "documents": None, **self._specials, **variables},
                messages=messages,
                add_generation_prompt=add_generation_prompt,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise ValueError(f"chat: the template failed: {_source.first_line(error)}") from error
        if not text:
            raise ValueError("chat: the template gave no text; is its file empty?")
        return self.encode(text, add_special_tokens=False)


class _GenerationTag(jinja2.ext.Extension):
    """transformers' `{% generation %}` block marks text for training, and changes none of it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@functools.lru_cache(maxsize=8)
def _compile(template: str) -> jinja2.Template:
    """Jinja's sandbox, with the settings and helpers that chat templates are written for."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return environment.from_string(template)


def load_tokenizer(source: _source.Source) -> Tokenizer:
    """The tokenizer of a hub id, a folder or a GGUF file."""
    if _source.is_gguf(source):
        from jaxkernels.models._formats import gguf_tokenizer

        parts = gguf_tokenizer.read(_source.gguf_files(source, first_only=True)[0])
    else:
        parts = _read_folder(_source.folder(source, _FILES))
    try:
        return Tokenizer(*parts)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None


def _read_folder(folder: Path) -> tuple[dict[str, Any], str | None, dict[str, str]]:
    definition = _source.read_json(folder / "tokenizer.json")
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

    template = values.get("chat_template")
    if (folder / "chat_template.jinja").is_file():
        template = _source.read_text(folder / "chat_template.jinja")
    elif isinstance(template, list):
        named = (entry for entry in template if isinstance(entry, dict))
        template = next((e.get("template") for e in named if e.get("name") == "default"), None)
    return definition, template, specials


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
