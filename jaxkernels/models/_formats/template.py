"""Runs a chat template, which is a stranger's program, within limits.

Jinja's sandbox keeps a template from Python's internals, but one expression can still take hours
or all memory, and only the operating system can stop that. So templates run in a helper process.
It runs this file, which therefore imports nothing from jaxkernels.
"""

import atexit
import collections
import contextlib
import datetime
import functools
import io
import json
import os
import pickle
import resource
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.sandbox

# Limits, which the manual states. Real templates have under 20,000 characters.
_MAX_SECONDS = 3
_MAX_MEMORY = 512 << 20
_MAX_SOURCE = 1 << 20
_MAX_OUTPUT, _MAX_GROWTH = 1 << 21, 4  # characters, and more for each one that it is given

Rendered = tuple[str, list[tuple[int, str]]]  # the text; each generation block's start and text

# By process id, so that a fork starts its own. A thread takes a helper out while it uses it.
_idle: dict[int, list[subprocess.Popen[bytes]]] = collections.defaultdict(list)


class TemplateError(Exception):
    """What a template did wrong."""


def render(source: str, variables: dict[str, Any]) -> Rendered:
    if len(source) > _MAX_SOURCE:
        raise TemplateError(f"its length is over the limit of {_MAX_SOURCE} characters")
    try:
        _PlainPickler(request := io.BytesIO()).dump((source, variables))
    except pickle.PicklingError:
        reply = _attempt(source, variables)  # The caller's own objects cannot leave its process.
    else:
        reply = _ask_helper(request.getvalue())
    if isinstance(reply, str):
        raise TemplateError(reply)
    return reply


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> NoReturn:
        raise pickle.PicklingError  # Only what is not of a built-in type comes here.


def _ask_helper(request: bytes) -> Rendered | str:
    helper: Any = _take_helper()
    try:
        helper.stdin.write(request)
        helper.stdin.flush()
        reply = pickle.load(helper.stdout)
    except (BrokenPipeError, EOFError, pickle.UnpicklingError):
        if (status := _stop(helper)) == -signal.SIGPROF:
            return f"it ran past the time limit of {_MAX_SECONDS} seconds"
        return f"its process ({sys.executable}) ended with status {status}"
    except BaseException:
        _stop(helper)
        raise
    _idle[os.getpid()].append(helper)
    return reply


def _take_helper() -> subprocess.Popen[bytes]:
    with contextlib.suppress(IndexError):
        while (helper := _idle[os.getpid()].pop()).poll() is not None:
            _stop(helper)
        return helper
    return subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        start_new_session=True,  # out of Ctrl-C's reach
    )


def _stop(helper: subprocess.Popen[bytes]) -> int:
    with contextlib.suppress(BrokenPipeError), helper:
        helper.kill()
    return helper.wait()


@atexit.register
def _stop_idle() -> None:
    for helper in _idle.pop(os.getpid(), ()):
        _stop(helper)


def _serve() -> None:
    """The helper's life, which ends with its parent's."""
    with contextlib.suppress(ValueError):  # if a lower limit is already set
        resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY, _MAX_MEMORY))
    for fatal in (signal.SIGPROF, signal.SIGPIPE):
        signal.signal(fatal, signal.SIG_DFL)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        request = pickle.load(sys.stdin.buffer)
        signal.setitimer(signal.ITIMER_PROF, _MAX_SECONDS)  # of CPU time, however busy the machine
        pickle.dump(_attempt(*request), sys.stdout.buffer)
        sys.stdout.buffer.flush()
        signal.setitimer(signal.ITIMER_PROF, 0)


def _attempt(source: str, variables: dict[str, Any]) -> Rendered | str:
    """The result, or why there is none."""
    limit = _MAX_OUTPUT + _MAX_GROWTH * len(repr(variables))
    text, blocks = io.StringIO(), []

    def note_block(caller: Callable[[], str]) -> str:
        blocks.append((text.tell(), block := caller()))
        return block

    try:
        for piece in _compile(source).generate(variables, _note_block=note_block):
            if text.tell() + len(piece) > limit:
                return f"its output is over the limit of {limit} characters"
            text.write(piece)
    except MemoryError:
        return f"it needs more memory than the limit of {_MAX_MEMORY >> 20} MiB"
    except Exception as error:  # a template is a program, and can raise anything
        return str(error)[:1000] or type(error).__name__
    return text.getvalue(), blocks


class _GenerationTag(jinja2.ext.Extension):
    """transformers' `{% generation %}` block marks the assistant's text, for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        call = jinja2.nodes.Call(jinja2.nodes.Name("_note_block", "load"), [], [], None, None)
        return jinja2.nodes.CallBlock(call, [], [], body).set_lineno(line)


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    """Jinja's sandbox, with the settings and helpers that chat templates are written for."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return environment.from_string(source)


if __name__ == "__main__":
    _serve()
