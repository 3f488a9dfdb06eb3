"""From a conversation to its text: the choice of template, and transformers' keywords."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from jaxkernels.models._formats import template as _template
from jaxkernels.models._formats.source import first_line

# Keywords of transformers' `apply_chat_template`, which must not pass for template variables:
# the values that ask for what `chat` does anyway, and what to do in place of the others.
_NOT_VARIABLES: dict[str, tuple[tuple[Any, ...], str]] = {
    "tokenize": ((True,), "the result is always ids"),
    "return_dict": ((False,), "the result is a dict only with return_assistant_tokens_mask"),
    "return_tensors": ((), "make an array of the result"),
    "padding": ((False, "do_not_pad"), "pad the result"),
    "truncation": ((False, "do_not_truncate"), "slice the result"),
    "max_length": ((), "slice the result"),
    "tokenizer_kwargs": (({},), "leave it out"),
    "sanitize_control_tokens": ((False,), "remove special tokens' text from the messages"),
}
_END_OF_MESSAGE = "JAXKERNELS_END_OF_MESSAGE"


def choose_template(templates: Mapping[str, str], choice: str | None, has_tools: bool) -> str:
    """`choice` is the name of one of the model's templates, or a template itself."""
    if choice is None:
        choice = "tool_use" if has_tools and "tool_use" in templates else "default"
    if not isinstance(choice, str):
        raise TypeError(f"chat: chat_template must be a name or a template, got {choice!r:.60}")
    if choice in templates:
        return templates[choice]
    if "{" in choice:
        return choice
    if not templates:
        raise ValueError("chat: this tokenizer has no chat template; use encode")
    raise ValueError(
        f"chat: this tokenizer has no chat template named {choice!r}; set chat_template to one of "
        f"{sorted(templates)}"
    )


def checked_variables(variables: dict[str, Any], returns_dict: bool) -> dict[str, Any]:
    variables = {"tools": None, "documents": None} | variables
    if returns_dict and not variables.pop("return_dict", True):
        raise ValueError("chat: return_assistant_tokens_mask gives a dict, against return_dict")
    for name, (neutral, remedy) in _NOT_VARIABLES.items():
        if (value := variables.pop(name, None)) is not None and value not in neutral:
            raise ValueError(f"chat: {name}={value!r:.60} is not supported; {remedy}")
    for name in ("tools", "documents"):
        if isinstance(variables[name], Iterable) and not isinstance(variables[name], str | Mapping):
            variables[name] = list(variables[name])
    tools = variables["tools"]
    if any(map(callable, tools if isinstance(tools, list) else [tools])):
        raise TypeError(
            "chat: tools must be JSON schemas, not Python functions; describe each in a dict, "
            "as transformers.utils.get_json_schema(function) does"
        )
    return variables


def render(template: str, variables: dict[str, Any]) -> _template.Rendered:
    try:
        text, blocks = _template.render(template, variables)
    except _template.TemplateError as error:
        raise ValueError(f"chat: the template failed: {first_line(error)}") from None
    if not text:
        raise ValueError("chat: the template gave no text; is its file empty?")
    return text, blocks


def render_unfinished(template: str, variables: dict[str, Any]) -> str:
    """The text as far as the last message's content, for the model to go on with."""
    *earlier, last = variables["messages"] or [{}]
    if variables["add_generation_prompt"] or not isinstance(last.get("content"), str):
        raise ValueError(
            "chat: continue_final_message needs add_generation_prompt=False, and a last message "
            "whose content is a str"
        )
    # The space after the mark shows whether the template trims the content.
    marked = {**last, "content": f"{last['content']}{_END_OF_MESSAGE} "}
    whole, _ = render(template, variables | {"messages": [*earlier, marked]})
    text, found, rest = whole.rpartition(_END_OF_MESSAGE)
    if not found:
        raise ValueError("chat: continue_final_message needs a template that keeps that message")
    return text if rest.startswith(" ") else text.rstrip()


def assistant_spans(template: str, rendered: _template.Rendered) -> list[tuple[int, int]]:
    """Where each `{% generation %}` block lies in the text."""
    text, blocks = rendered
    has_tag = re.search(r"\{%[-+]?\s*generation\b", template)
    if not has_tag or not all(text.startswith(block, start) for start, block in blocks):
        raise ValueError(
            "chat: return_assistant_tokens_mask needs a template that puts the assistant's text "
            "in {% generation %} blocks, outside any macro; give one as chat_template"
        )
    return [(start, start + len(block)) for start, block in blocks if block]
