"""The API reference, from the code. `python -m tests.api_page` writes docs/api.md."""

import inspect
import re
import textwrap
from pathlib import Path

import flax.linen
import flax.nnx

import jaxkernels as jk
from jaxkernels import blocks, cli, linen, models, nnx

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
MODULES = [jk, jk.dsv4, blocks, nnx, linen, models]
# Functions make these, and their constructors are not public.
NO_CONSTRUCTOR = [jk.QuantizedTensor, models.Tokenizer]
PREFACE = """\
# API reference

What is on this page is public, and so are the [stored forms](checkpoints.md) and the environment
variables in the README. Later releases may add names and keyword arguments, but will not remove or
rename these, or change their order or defaults. Everything else, `jaxkernels.ops` and
`jaxkernels.reference` included, may change. [The rules for every op](ops.md) cover types, errors
and `implementation`.

In shapes, `H` is the number of query heads, `G` that of KV heads, `D` the head size, `T` a number
of tokens, and `...` any leading axes, such as batch and time. The examples start from
`import jax, jax.numpy as jnp, numpy as np, jaxkernels as jk`, and show floats to three decimals.
A test runs them.

`python -m tests.api_page` writes this page from the code, and a test fails if the two differ.
"""


def is_a(thing, base):
    return inspect.isclass(thing) and issubclass(thing, base)


def default(value):
    if inspect.isclass(value):
        return f"jnp.{value.__name__}"
    if callable(value):
        return "zeros" if value.__name__ == "zeros" else "lecun_normal()"
    return repr(value).replace("'", '"')


def parameters(thing):
    """Without annotations, or what a Linen layer has from Flax's class."""
    function = thing.__init__ if is_a(thing, flax.nnx.Module) else thing
    listed = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    if is_a(thing, flax.linen.Module):
        own = inspect.get_annotations(thing).keys() - {"name", "parent"}
        if thing.__base__ is not flax.linen.Module:
            yield "..."
        listed = [p for p in listed if p.name in own]
    keywords = False
    for p in listed:
        if p.kind is p.KEYWORD_ONLY and not keywords:
            keywords = True
            yield "*"
        name = {p.VAR_KEYWORD: "**", p.VAR_POSITIONAL: "*"}.get(p.kind, "") + p.name
        yield name if p.default is p.empty else f"{name}={default(p.default)}"


def signature(name, thing):
    text = f"{name}({', '.join(parameters(thing))})"
    return f"```text\n{textwrap.fill(text, 100, subsequent_indent='    ')}\n```"


def paragraph(text):
    """One paragraph of a docstring, as Markdown."""
    text = re.sub(r"^(Args|Examples?):\n", "", text)
    if text.lstrip().startswith(">>>"):
        return f"```text\n{textwrap.dedent(text).replace('  # doctest: +SKIP', '')}\n```"
    text = re.sub(r"^Returns:\n +", "Returns: ", text)
    text = re.sub(r"^ {2,4}(\w+): ", r"- `\1`: ", text, flags=re.M)
    return re.sub(r"^ +", "  ", text, flags=re.M)


def prose(thing):
    text = inspect.cleandoc(thing.__doc__ or "")
    if inspect.isclass(thing) and text.startswith(f"{thing.__name__}("):  # Python wrote it.
        return ""
    return "\n\n".join(map(paragraph, text.split("\n\n")))


def members(cls):
    """A member is public if it has a docstring. So is every `__call__`."""
    for name, raw in vars(cls).items():
        member = getattr(cls, name, None)
        if name.startswith("_") and name not in ("__call__", "__getitem__"):
            continue
        if name in inspect.get_annotations(cls):  # a field, whose default may be a function
            continue
        if isinstance(raw, property) and raw.__doc__:
            yield f"`{cls.__name__}.{name}`: {prose(raw)}"
        elif inspect.isroutine(member) and (member.__doc__ or name == "__call__"):
            yield signature(f"{cls.__name__}.{name}", member)
            yield prose(member)


def entries(module):
    yield f"## `{module.__name__}`"
    yield prose(module)
    for name in module.__all__:
        if inspect.ismodule(thing := getattr(module, name)):
            continue
        yield f"### `{name}`"
        if thing not in NO_CONSTRUCTOR and not is_a(thing, flax.nnx.Variable):
            yield signature(name, thing)
        yield prose(thing)
        if inspect.isclass(thing):
            yield from members(thing)


def commands():
    yield "## The command"
    yield (
        "`jaxkernels` is also `python -m jaxkernels`, and takes `--version`. Its exit status is 1\n"
        "after an error, 2 after a wrong option, 130 after Ctrl-C and 141 after a closed pipe."
    )
    for name, parser in cli._parser()._actions[-1].choices.items():
        yield f"### `jaxkernels {name}`"
        rows = [
            f"| `{' '.join(filter(None, [*a.option_strings, a.metavar]))}` | {a.help % vars(a)} |"
            for a in parser._actions[1:]
        ]
        yield parser.description
        yield "\n".join(["| argument | meaning |", "|---|---|", *rows]) if rows else ""


def render():
    parts = [PREFACE.strip(), *(part for m in MODULES for part in entries(m)), *commands()]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
