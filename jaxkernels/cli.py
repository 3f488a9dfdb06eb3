"""The `jaxkernels` command."""

import argparse
import io
import os
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax

from jaxkernels import __version__, _demo
from jaxkernels._core import backends

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DEMO_PROMPT = "Explain in two sentences why the sky is blue."


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _note(f"jaxkernels: warning: {message}")
            args.run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        _note("")
        return 130
    except BrokenPipeError:
        # Python flushes stdout again as it exits, and would report the same error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ImportError, OSError, ValueError, MemoryError, jax.errors.JaxRuntimeError) as error:
        _note(f"jaxkernels: error: {str(error) or type(error).__name__}")
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxkernels", description="LLM kernels for JAX.")
    parser.add_argument("--version", action="version", version=f"jaxkernels {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    info = commands.add_parser("info", help="show the devices, and which back ends loaded")
    info.set_defaults(run=_info)
    demo = commands.add_parser("demo", help="compare each kernel with plain JAX, then write text")
    demo.set_defaults(run=_run_demo, prompt=_DEMO_PROMPT)
    generate = commands.add_parser("generate", help="stream a model's reply to a prompt")
    generate.set_defaults(run=_generate)
    generate.add_argument("prompt", metavar="PROMPT")

    for command, max_new_tokens in ((demo, 64), (generate, 256)):
        add = command.add_argument
        add(
            "--model",
            default=DEFAULT_MODEL,
            metavar="SOURCE",
            help="hub id, folder, or GGUF file (default: %(default)s)",
        )
        add("--tokenizer", metavar="SOURCE", help="take the tokenizer from here, not the model")
        add("--raw", action="store_true", help="continue the text, with no chat template")
        add("--system", metavar="TEXT", help="the chat's system message")
        add(
            "--max-new-tokens",
            type=int,
            default=max_new_tokens,
            metavar="N",
            help="default: %(default)s",
        )
        add("--temperature", type=float, default=0.0, metavar="T", help="default: 0, greedy")
        add("--top-k", type=int, default=0, metavar="K", help="keep the K most likely tokens")
        add("--top-p", type=float, default=1.0, metavar="P", help="keep this much probability")
        add("--min-p", type=float, default=0.0, metavar="P", help="relative to the most likely")
        add("--seed", type=int, default=0, metavar="N", help="for sampling")
        add("--dtype", choices=["float32", "bfloat16", "float16"], help="default: the model's")
        add("--quantize", type=str.lower, choices=["q8_0", "q4_0"], help="quantise on loading")
    return parser


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _info(args: argparse.Namespace) -> None:
    print(f"jaxkernels {__version__}, jax {jax.__version__}, Python {sys.version.split()[0]}")
    print(f"devices: {jax.device_count()} x {jax.devices()[0].device_kind}")
    for backend in backends.report():
        print(f"{backend.name}: {'loaded' if backend.loaded else 'not loaded'} ({backend.detail})")


def _run_demo(args: argparse.Namespace) -> None:
    _info(args)
    print()
    for line in _demo.compare_kernels():
        print(line, flush=True)
    print(f"\n{args.model}\n> {args.prompt}", flush=True)
    try:
        _generate(args)
    except (ImportError, OSError) as error:
        if isinstance(error, BrokenPipeError) or args.model != DEFAULT_MODEL:
            raise
        print(f"No text: {error}")
        print("To use a model on disk: jaxkernels demo --model FOLDER")


def _generate(args: argparse.Namespace) -> None:
    from jaxkernels import models

    if args.raw and args.system is not None:
        raise ValueError("--system needs the chat template, which --raw turns off")
    _keep_compiled_programs()
    model = models.load(args.model, dtype=args.dtype, quantize=args.quantize)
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

    for text in tokenizer.decode_stream(timed_tokens(), after=prompt if raw else ()):
        print(text, end="", flush=True)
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
