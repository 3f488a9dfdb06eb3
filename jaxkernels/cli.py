"""The `jaxkernels` command."""

import argparse
import contextlib
import io
import os
import re
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import jax

from jaxkernels import __version__, _demo
from jaxkernels._core import backends, gpus

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DEMO_PROMPT = "Explain in two sentences why the sky is blue."
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        with warnings.catch_warnings(), _exit_on_interrupt():
            warnings.showwarning = lambda message, *_: _note(f"jaxkernels: warning: {message}")
            args.run(args)
        print(end="", flush=True)  # Unlike sys.stdout.flush, this allows for having no stdout.
    except BrokenPipeError:
        # Python flushes stdout again as it exits, and would report the same error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ImportError, OSError, ValueError, MemoryError, jax.errors.JaxRuntimeError) as error:
        _note(f"jaxkernels: error: {str(error) or type(error).__name__}")
        return 1
    return 0


@contextlib.contextmanager
def _exit_on_interrupt() -> Iterator[None]:
    """A KeyboardInterrupt would be lost in JAX's garbage-collection hook, or wait for downloads."""

    def leave(*_: object) -> None:
        with contextlib.suppress(OSError):
            os.write(2, b"\n")
        os._exit(130)

    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, leave)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _parser() -> argparse.ArgumentParser:
    # An abbreviation would stop working when a later release adds an option.
    parser = argparse.ArgumentParser(
        prog="jaxkernels", description="LLM kernels for JAX.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"jaxkernels {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[..., None], text: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        subparser.set_defaults(run=run)
        return subparser

    command("info", _info, "Shows the devices, which back ends loaded, and what ops will use.")
    demo = command("demo", _run_demo, "Compares each kernel with plain JAX, then writes text.")
    generate = command("generate", _generate, "Streams a model's reply to a prompt.")
    for subparser in (demo, generate):
        subparser.add_argument(
            "--model",
            default=DEFAULT_MODEL,
            metavar="SOURCE",
            help="hub id, folder, or GGUF file (default: %(default)s)",
        )

    add = generate.add_argument
    add("prompt", metavar="PROMPT", help="the user's message, or with --raw the text to continue")
    add("--tokenizer", metavar="SOURCE", help="take the tokenizer from here, not the model")
    add("--raw", action="store_true", help="continue the text, with no chat template")
    add("--system", metavar="TEXT", help="the chat's system message")
    add("--max-positions", type=int, metavar="N", help="the context length (default: the model's)")
    for flag, default, metavar, text in (
        ("--max-new-tokens", 256, "N", "stop after this many"),
        ("--temperature", 0.0, "T", "0 is greedy"),
        ("--top-k", 0, "K", "keep the K most likely tokens; 0 keeps all"),
        ("--top-p", 1.0, "P", "keep this much probability"),
        ("--min-p", 0.0, "P", "drop tokens below P times the most likely"),
        ("--seed", 0, "N", "for sampling"),
    ):
        text += " (default: %(default)s)"
        add(flag, type=type(default), default=default, metavar=metavar, help=text)
    for flag, choices, text in (
        ("--dtype", ("float32", "bfloat16", "float16"), "of the activations and dense weights"),
        ("--quantize", ("q8_0", "q4_0"), "quantise on loading"),
    ):
        text += f": {', '.join(choices)}"
        add(flag, type=str.lower, choices=choices, metavar="TYPE", help=text)
    return parser


def _note(text: str) -> None:
    print(_visible(text), file=sys.stderr, flush=True)


def _visible(text: str) -> str:
    """A terminal would obey the control characters in a model's text, or in a quoted file."""
    return _CONTROLS.sub(lambda control: f"\\x{ord(control[0]):02x}", text)


def _info(args: argparse.Namespace) -> None:
    print(f"jaxkernels {__version__}, jax {jax.__version__}, Python {sys.version.split()[0]}")
    print(f"devices: {jax.device_count()} x {jax.devices()[0].device_kind}")
    for backend in backends.report():
        if backend.loaded:
            print(f"{backend.name}: loaded" + (f" ({backend.detail})" if backend.detail else ""))
        else:
            print(f"{backend.name}: not loaded, because {backend.detail}")
    print(_what_will_run())


def _what_will_run() -> str:
    platform = backends.default_platform()
    if platform not in backends.BACKENDS:
        return f"Ops will use plain jax.numpy: there are no kernels for {platform}."
    if not backends.BACKENDS[platform].loaded:
        return f"Ops will use plain jax.numpy, and be slower, until the {platform} back end loads."
    if platform == "cuda" and gpus.is_before_ampere():
        problem = "This GPU is too old for the cuda kernels, which need sm_80 (Ampere) or later"
        return f"{problem}. Set JAX_PLATFORMS=cpu to use the cpu kernels."
    verdict = f"Ops will use the {platform} kernels."
    driver = gpus.driver_cuda_version()
    if platform == "cpu" and driver and not os.environ.get("JAX_PLATFORMS"):
        extra = "cuda13" if driver[0] >= 13 else "cuda12"
        verdict += f" JAX sees no GPU; for an NVIDIA one, run `pip install 'jax[{extra}]'`."
    return verdict


def _run_demo(args: argparse.Namespace) -> None:
    _info(args)
    print()
    for line in _demo.compare_kernels():
        print(line, flush=True)
    print(f"\n{args.model}\n> {_DEMO_PROMPT}", flush=True)
    command = ["generate", f"--model={args.model}", "--max-new-tokens=64", _DEMO_PROMPT]
    try:
        _generate(_parser().parse_args(command))
    except (ImportError, OSError) as error:
        if isinstance(error, BrokenPipeError) or args.model != DEFAULT_MODEL:
            raise
        print(_visible(f"No text: {error}"))
        print("To use a model on disk: jaxkernels demo --model FOLDER")


def _generate(args: argparse.Namespace) -> None:
    from jaxkernels import models

    if args.raw and args.system is not None:
        raise ValueError("--system needs the chat template, which --raw turns off")
    _keep_compiled_programs()
    model = models.load(
        args.model, dtype=args.dtype, quantize=args.quantize, max_positions=args.max_positions
    )
    tokenizer = models.load_tokenizer(args.tokenizer or args.model)
    raw = args.raw or (tokenizer.chat_template is None and args.system is None)
    if raw:
        if not args.raw:
            _note("jaxkernels: this model has no chat template, so it will continue the text")
        prompt = tokenizer.encode(args.prompt)
    else:
        system = [] if args.system is None else [{"role": "system", "content": args.system}]
        prompt = tokenizer.chat([*system, {"role": "user", "content": args.prompt}])

    options = ("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "seed")
    steps = models.stream(model, [prompt], **{name: getattr(args, name) for name in options})
    times = [time.perf_counter()]

    def timed_tokens() -> Iterator[int]:
        for (token,) in steps:
            assert token is not None
            times.append(time.perf_counter())
            yield token

    to_terminal = sys.stdout is not None and sys.stdout.isatty()
    for text in tokenizer.decode_stream(timed_tokens(), after=prompt if raw else ()):
        print(_visible(text) if to_terminal else text, end="", flush=True)
    print(flush=True)
    if len(prompt) + len(times) - 1 == model.config.max_positions:
        _note(f"jaxkernels: the model's context of {model.config.max_positions} tokens is full")
    _note(_speed(len(prompt), times))


def _speed(prompt_length: int, times: list[float]) -> str:
    """`times` holds the start, then the arrival of each token."""
    count = len(times) - 1
    summary = f"{prompt_length} prompt tokens, {count} new"
    if count > 0:
        summary += f"; the first after {times[1] - times[0]:.1f} s"
    if count > 1:
        # The next few tokens wait for the decode step to compile.
        skipped = 5 if count > 8 else 1
        summary += f", then {(count - skipped) / (times[-1] - times[skipped]):.1f} tokens/s"
    return summary


def _keep_compiled_programs() -> None:
    """Turn on JAX's compilation cache, unless the user has set it up or it cannot be written."""
    if jax.config.jax_compilation_cache_dir is not None:  # type: ignore[attr-defined]
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxkernels"
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    except (OSError, RuntimeError):
        return
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
