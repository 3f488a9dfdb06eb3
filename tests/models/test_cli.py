"""The `jaxkernels` command."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest

import jaxkernels
from jaxkernels import _demo, cli, models
from jaxkernels._core import backends, gpus
from jaxkernels.models._formats import hub
from tests.models.model_files import DATA, edited_copy, read_folder, tiny, write_gguf

MODEL = ["--model", str(DATA / "qwen3"), "--dtype", "float32"]
# python -m jaxkernels, but not inheriting the ignored SIGINT of a test run in the background.
RUN_MODULE = (
    "import runpy, signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
    "runpy.run_module('jaxkernels', run_name='__main__')"
)


@pytest.fixture(autouse=True)
def keep_this_process_uncached(monkeypatch):
    monkeypatch.setattr(cli, "_keep_compiled_programs", lambda: None)


def expected_text(encode, count):
    tokenizer = models.load_tokenizer(DATA / "qwen3")
    (ids,) = models.generate(tiny("qwen3"), [encode(tokenizer)], max_new_tokens=count)
    return tokenizer.decode(ids) + "\n"


def test_info(capsys):
    assert cli.main(["info"]) == 0
    out = capsys.readouterr().out
    assert re.search(r"^cpu: loaded \((baseline|avx2|avx512|neon)\)", out, re.M)
    assert re.search(r"^rocm: (loaded|not loaded, because .+)$", out, re.M)
    assert re.search(r"^Ops will use the (cpu|cuda|rocm) kernels\.", out, re.M)


@pytest.mark.parametrize(
    ("platform", "capability", "driver", "ending"),
    [
        ("cpu", "", None, "Ops will use the cpu kernels."),
        ("cpu", "", (12, 8), "run `pip install 'jax[cuda12]'`."),
        ("cpu", "", (13, 0), "run `pip install 'jax[cuda13]'`."),
        ("cuda", "12.0", (13, 0), "Ops will use the cuda kernels."),
        ("cuda", "7.5", (13, 0), "or later. Set JAX_PLATFORMS=cpu to use the cpu kernels."),
        ("rocm", "gfx942", None, "rocm: loaded\nOps will use the rocm kernels."),
        ("tpu", "", None, "there are no kernels for tpu."),
    ],
)
def test_info_says_what_will_run(platform, capability, driver, ending, monkeypatch, capsys):
    for name in ("cuda", "rocm"):
        monkeypatch.setitem(backends.BACKENDS, name, backends.Backend(name, True, ""))
    monkeypatch.setattr(backends, "default_platform", lambda: platform)
    monkeypatch.setattr(gpus, "_capabilities", lambda: {capability})
    monkeypatch.setattr(gpus, "driver_cuda_version", lambda: driver)
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    assert cli.main(["info"]) == 0
    assert capsys.readouterr().out.endswith(f"{ending}\n")


def test_a_process_with_no_stdout(monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    assert cli.main(["info"]) == 0


def test_generate_applies_the_chat_template_unless_raw(capsys):
    assert cli.main(["generate", *MODEL, "--max-new-tokens", "12", "日本"]) == 0
    out, err = capsys.readouterr()
    assert out == expected_text(lambda t: t.chat([{"role": "user", "content": "日本"}]), 12)
    assert re.search(r"12 new.* tokens/s\n$", err)
    assert cli.main(["generate", *MODEL, "--max-new-tokens", "12", "--raw", "The"]) == 0
    assert capsys.readouterr().out == expected_text(lambda t: t.encode("The"), 12)


def test_an_empty_message_and_no_new_tokens(capsys):
    assert cli.main(["generate", *MODEL, "--max-new-tokens", "12", ""]) == 0
    assert capsys.readouterr().out == expected_text(
        lambda t: t.chat([{"role": "user", "content": ""}]), 12
    )
    assert cli.main(["generate", *MODEL, "--max-new-tokens", "0", "x"]) == 0
    assert capsys.readouterr().out == "\n"


def test_a_gguf_file_with_another_tokenizer_quantised_on_loading(tmp_path, capsys):
    write_gguf(tmp_path / "m.gguf", *read_folder(DATA / "qwen3"))
    command = ["generate", "--model", str(tmp_path / "m.gguf"), "--quantize", "q8_0", "the " * 80]
    assert cli.main(command) == 1
    assert "--tokenizer" in capsys.readouterr().err
    assert cli.main([*command, "--raw", "--tokenizer", str(DATA / "qwen3")]) == 0
    assert "context of 256 tokens is full" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--raw", ""], "is empty"),
        (["x" * 300], "context of 256"),
        (["caf\udce9"], "not valid Unicode"),  # a Latin-1 byte in the arguments
        (["--max-positions", "20", "x" * 30], "context of 20"),
        (["--max-positions", "0", "x"], "max_positions"),
        (["--top-p", "2", "x"], "top_p"),
        (["--raw", "--system", "y", "x"], "--system"),
        (["--model", "./nowhere", "x"], "no such folder"),
    ],
)
def test_an_error_is_one_line(capsys, arguments, message):
    assert cli.main(["generate", *MODEL, *arguments]) == 1
    out, err = capsys.readouterr()
    assert not out
    assert re.fullmatch(f"jaxkernels: error: .*{message}.*\n", err)


@pytest.mark.parametrize("to_terminal", [True, False])
def test_control_characters_are_shown_to_a_terminal(capsys, monkeypatch, to_terminal):
    text = "a\x1b[2J\x07\r\x9b\tb\n"
    ids = models.load_tokenizer(DATA / "qwen3").encode(text)
    monkeypatch.setattr(models, "stream", lambda *_, **__: ([token] for token in ids))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: to_terminal)
    assert cli.main(["generate", *MODEL, "x"]) == 0
    shown = "a\\x1b[2J\\x07\\x0d\\x9b\tb\n"
    assert capsys.readouterr().out == (shown if to_terminal else text) + "\n"


def test_control_characters_are_shown_in_an_error(tmp_path, capsys):
    (tmp_path / "\x1b[2J.gguf").touch()
    assert cli.main(["generate", "--model", str(tmp_path), "x"]) == 1
    assert "/\\x1b[2J.gguf" in capsys.readouterr().err


def test_a_missing_extra_gets_the_remedy(capsys, monkeypatch):
    monkeypatch.delattr("jaxkernels.models")
    monkeypatch.delitem(sys.modules, "jaxkernels.models")
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert cli.main(["generate", "x"]) == 1
    assert capsys.readouterr().err.endswith(
        "tokenizers: install with pip install 'jaxkernels[models]'\n"
    )


def test_the_demo_runs_without_the_hub(capsys, monkeypatch):
    def offline(*args, **options):
        raise ConnectionError("no network")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", offline)
    monkeypatch.setattr(hub, "_listing", lambda *_: [])
    monkeypatch.setattr(_demo, "_WIDTH", 256)
    monkeypatch.setattr(_demo, "_HEAD_DIM", 16)
    monkeypatch.setattr(_demo, "_VOCAB", 1000)
    monkeypatch.setattr(_demo, "_CPU_TOKENS", 128)
    monkeypatch.setattr(_demo, "_TIMING_SECONDS", 0)
    assert cli.main(["demo"]) == 0
    out = capsys.readouterr().out
    errors = [float(error) for error in re.findall(r"x +(\de[-+]\d+)$", out, re.M)]
    assert len(errors) == 15
    assert max(errors) <= 2e-2
    assert "--model FOLDER" in out


@pytest.mark.parametrize(("event", "status"), [("closed pipe", 141), ("interrupt", 130)])
def test_ending_early_is_quiet(tmp_path, event, status):
    folder = edited_copy("qwen3", tmp_path, max_position_embeddings=2**16, eos_token_id=None)
    (folder / "generation_config.json").unlink()
    arguments = ["generate", "--model", folder, "--max-new-tokens", "60000", "--temperature", "9"]
    with subprocess.Popen(
        [sys.executable, "-c", RUN_MODULE, *arguments, "x"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        cwd=Path(jaxkernels.__file__).parents[1],
        env=os.environ | {"XDG_CACHE_HOME": str(tmp_path), "JAX_PLATFORMS": "cpu"},
    ) as process:
        assert process.stdout.read(20)
        if event == "interrupt":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
        assert process.wait(timeout=120) == status
        assert b"Error" not in (err := process.stderr.read()) and b"Traceback" not in err
    assert any((tmp_path / "jaxkernels").iterdir())


def test_an_interrupt_during_garbage_collection_is_not_lost():
    """Python ignores an exception there, and JAX has a hook that often takes the signal."""
    code = """
import gc, signal, sys
from jaxkernels import cli
signal.signal(signal.SIGINT, signal.default_int_handler)
def collect(args):
    gc.callbacks.append(lambda *_: signal.raise_signal(signal.SIGINT))
    gc.collect()
cli._info = collect
sys.exit(cli.main(["info"]))
"""
    root = Path(jaxkernels.__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True)
    assert (done.returncode, b"Traceback" in done.stderr) == (130, False)
