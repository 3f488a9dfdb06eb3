"""Files past the manual's limits are refused by name, with little time and memory."""

import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from jaxkernels import models
from tests.models.model_files import DATA, edited_copy

# Prints the error of each [source, template]. Past 15 s of CPU time on one, or 3 GB, it is killed.
SCRIPT = """
import json, resource, signal, sys
resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
from jaxkernels import models
for source, template in json.load(sys.stdin):
    signal.setitimer(signal.ITIMER_PROF, 15)
    try:
        models.load_tokenizer(source).chat([], chat_template=template)
        models.load(source)
    except ValueError as error:
        print(error)
"""
LOOP = "{% for _ in range(100000) %}"
TEMPLATES = {
    LOOP * 2 + "{% endfor %}" * 2: "time limit of 3 seconds",
    "{{ 9 ** (9 ** 9) > 0 }}": "time limit of 3 seconds",
    LOOP + "x" * 300 + "{% endfor %}": "output is over the limit",
    "{{ 'x' * 30000000 }}": "output is over the limit",
    "{{ 'x' * 10 ** 10 }}": "limit of 512 MiB",
    "{{ 'x'.center(10 ** 9) | length }}": "limit of 512 MiB",
    "{% set n = namespace(s='x') %}" + LOOP + "{% set n.s = n.s ~ n.s %}{% endfor %}": "512 MiB",
    "{{ 1 }}" * 200000: "length is over the limit",
}


def sparse(path, start):
    """4 GiB that take no room on the disk, and go on as zeros."""
    path.write_bytes(start)
    os.truncate(path, 4 << 30)
    return path


def gguf_with(value):
    return b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 3) + b"key" + value


def test_files_past_the_limits(tmp_path):
    folder = str(DATA / "qwen3")
    cases = {(folder, template): message for template, message in TEMPLATES.items()}
    headers = {
        struct.pack("<IIQ", 9, 8, 2**60): "at 'key': truncated or corrupt: an array claims 11529",
        struct.pack("<IIQ", 9, 8, 2**28): "the limit for all arrays together is 4194304",
        struct.pack("<IIQ", 9, 0, 2**31): "the limit for all arrays together is 4194304",
        struct.pack("<IQ", 8, 2**31): "the limit is 128 MiB",
    }
    for index, (value, message) in enumerate(headers.items()):
        cases[str(sparse(tmp_path / f"{index}.gguf", gguf_with(value))), "{{ 1 }}"] = message
    cases[str(tmp_path / "m-00001-of-99999.gguf"), "{{ 1 }}"] = "shards are over the limit of 4096"
    for name, message in {
        "tokenizer.json": "tokenizer.json: too large; the limit for this file is 128 MiB",
        "config.json": "config.json: too large; the limit for this file is 32 MiB",
        "chat_template.jinja": "chat_template.jinja: too large",
        "model.safetensors": "header claims 99000000 bytes, over the limit of 32 MiB",
    }.items():
        path = sparse(edited_copy("qwen3", tmp_path / name) / name, struct.pack("<Q", 99 * 10**6))
        cases[str(path.parent), "{{ 1 }}"] = message

    for key in ("num_hidden_layers", "max_position_embeddings", "vocab_size", "head_dim"):
        source = edited_copy("qwen3", tmp_path / key, **{key: 10**9})
        cases[str(source), "{{ 1 }}"] = f"{key} = 1000000000 is over the limit"

    done = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        input=json.dumps([*cases]),
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "OPENBLAS_NUM_THREADS": "1"},
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    for line, message in zip(done.stdout.splitlines(), cases.values(), strict=True):
        assert message in line


def test_tensors_cannot_share_bytes_to_outgrow_their_file(tmp_path):
    entries = (struct.pack("<Q1sIQIQ", 1, name, 1, 256, 0, 0) for name in (b"a", b"b"))
    path = tmp_path / "m.gguf"
    path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 2, 0) + b"".join(entries) + bytes(1100))
    with pytest.raises(ValueError, match="tensors overlap"):
        models.load(path)


def test_a_long_conversation_is_not_a_runaway_template():
    tokenizer = models.load_tokenizer(DATA / "qwen3")
    template = "{{ messages[0].content }}"
    ids = tokenizer.chat([{"content": "<|im_end|>" * 300000}], chat_template=template)
    assert ids == [2] * 300000
