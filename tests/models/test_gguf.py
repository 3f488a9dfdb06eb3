"""Models from GGUF files."""

import shutil
import struct
import subprocess

import gguf
import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxkernels.nnx as layers
from jaxkernels import models
from jaxkernels.models._formats import gguf_file
from tests.models.model_files import (
    DATA,
    gguf_names,
    gguf_row_order,
    oracle_logits,
    random_model,
    read_folder,
    recorded,
    relative_error,
    smollm2_folder,
    tiny,
    write_gguf,
)

forward = jax.jit(lambda model, tokens: model(tokens))
TOKENS = np.arange(3, 15)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def fails(path, message, kind=ValueError):
    with pytest.raises(kind, match=message) as raised:
        models.load(path)
    assert "\n" not in str(raised.value)


# "llama" has 4 query and 2 KV heads, and stores its RoPE factors; the others have no output.weight.
@pytest.mark.parametrize("name", ["llama", "llama-biased", "qwen3"])
def test_dense_files_equal_transformers(path, name):
    write_gguf(path, *read_folder(DATA / name))
    model, expected = models.load(path), recorded(name)
    assert (model.head is None) == (name != "llama")
    np.testing.assert_allclose(forward(model, expected["tokens"]), expected["logits"], atol=1e-4)


@pytest.mark.parametrize(("qtype", "dtype"), [("F16", "float16"), ("BF16", "bfloat16")])
def test_16_bit_files_keep_their_type(path, qtype, dtype):
    config, weights = read_folder(DATA / "qwen2")
    stored = write_gguf(path, config, weights, qtype)
    model = models.load(path)
    assert model.dtype == model.embedding.dtype == dtype
    assert relative_error(forward(model, TOKENS), oracle_logits(config, stored, TOKENS)) < 0.04


def test_mixed_types_stay_quantised(path):
    config, weights = random_model("llama", width=256, hidden=256, heads=4, kv_heads=2, head_dim=64)
    types = dict(attn_q="Q4_K", attn_k="Q4_K", attn_v="Q6_K", attn_output="Q5_0", token_embd="Q4_0")
    stored = write_gguf(path, config, weights, types | dict(ffn_gate="F16", ffn_down="Q5_K"))
    model = models.load(path)
    assert model.dtype == jnp.bfloat16
    assert [part.qtype for part in model.layers[0].attention.qkv.weight.get_value()] == [
        "Q4_K",
        "Q6_K",
    ]
    held = jax.tree.leaves(nnx.state(model, (nnx.Param, layers.QuantizedWeight)))
    assert sum(leaf.nbytes for leaf in held) <= 1.1 * path.stat().st_size
    assert relative_error(forward(model, TOKENS), oracle_logits(config, stored, TOKENS)) < 0.03

    (ids,) = models.generate(model, [TOKENS], max_new_tokens=4)
    logits = oracle_logits(config, stored, [*TOKENS, *ids])[-5:-1]
    assert np.all(logits[np.arange(4), ids] > logits.max(axis=1) - 0.1)
    with pytest.raises(ValueError, match="already quantised"):
        models.load(path, quantize="q8_0")


def test_a_type_with_no_kernel_loads_dense_with_one_warning(path):
    config, weights = random_model("llama", width=256, hidden=256, heads=4, kv_heads=2, head_dim=64)
    stored = write_gguf(path, config, weights, dict(attn_k="TQ2_0", ffn_down="TQ1_0"))
    with pytest.warns(UserWarning, match="TQ1_0, TQ2_0") as caught:
        model = models.load(path)
    assert len(caught) == 1
    assert model.layers[0].feed_forward.down.weight.dtype == jnp.bfloat16
    assert relative_error(forward(model, TOKENS), oracle_logits(config, stored, TOKENS)) < 0.04


def test_the_reader_agrees_with_ggufs_own(path):
    def edit(writer):
        writer.add_custom_alignment(128)
        for kind in set(gguf.GGUFValueType) - {gguf.GGUFValueType.STRING, gguf.GGUFValueType.ARRAY}:
            writer.add_key_value(kind.name, -3 if kind.name[0] in "IF" else 1, kind)

    files = read_folder(DATA / "qwen3")
    write_gguf(path, *files, "Q4_0", tokenizer=DATA / "qwen3", pre="qwen2", edit=edit)
    (settings, tensors), reader = gguf_file.read(path), gguf.GGUFReader(path)
    fields = {name: f.contents() for name, f in reader.fields.items() if name[:5] != "GGUF."}
    assert settings.values == fields
    assert [(t.name, t.qtype, t.shape, t.data.tobytes()) for t in tensors] == [
        (t.name, t.tensor_type, tuple(t.shape[::-1]), t.data.tobytes()) for t in reader.tensors
    ]


def test_split_files(path, monkeypatch):
    write_gguf(path, *read_folder(DATA / "llama"), split_max_tensors=12)
    first, second = sorted(path.parent.glob("*.gguf"))
    whole = jax.tree.leaves(nnx.state(tiny("llama"), nnx.Param))

    def download(repository, allow_patterns, **_):
        assert (repository, allow_patterns) == ("owner/name", [first.name, second.name])
        return path.parent

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    for source in (first, second, f"owner/name/{first.name}"):
        loaded = jax.tree.leaves(nnx.state(models.load(source), nnx.Param))
        jax.tree.map(np.testing.assert_array_equal, loaded, whole)
    second.unlink()
    fails(first, f"shard {second.name} is missing", FileNotFoundError)
    fails(first.rename(path), "holds shard 1 of 2")


def test_any_truncation_is_an_error(path):
    write_gguf(path, *read_folder(DATA / "qwen3"), "Q8_0", tokenizer=DATA / "qwen3", pre="qwen2")
    data = path.read_bytes()
    for size in [0, 3, 23, 24, *range(25, 9000, 211), len(data) // 2, len(data) - 40]:
        path.write_bytes(data[:size])
        fails(path, "not a GGUF file" if size < 24 else "truncated")


@pytest.mark.parametrize(
    ("after", "skip", "value", "message"),
    [
        (b"GGUF", -4, b"PK", "not a GGUF file"),
        (b"GGUF", 0, struct.pack("<I", 9), "version 2 or 3, got 9"),
        (b"GGUF", 4, struct.pack("<Q", 2**60), "claims 1152921504606846976 tensors"),
        (b"GGUF", 12, struct.pack("<Q", 2**40), "1099511627776 keys"),
        (b"GGUF", 20, struct.pack("<Q", 2**63), "truncated or corrupt"),
        (b"general.architecture", 0, struct.pack("<I", 77), "77"),
        (b"general.architecture", -3, b"\x1b", r"impossible name 'general.architect\\x1bre'"),
        (b"token_embd.weight", -2, b"\n", "impossible name"),
        (b"general.architecture", 12, b"mamba", "'mamba' is not supported"),
        (b"tokenizer.ggml.tokens", 8, struct.pack("<Q", 2**50), "truncated or corrupt"),
        (b"tokenizer.ggml.token_type", 8, struct.pack("<Q", 2**62), "truncated or corrupt"),
        (b"qwen3.block_count", 4, struct.pack("<I", 2**31), "block_count = 2147483648 is over"),
        (b"qwen3.block_count", 4, struct.pack("<I", 3), "blk.2.attn_norm.weight is missing"),
        (b"token_embd.weight", 12, struct.pack("<Q", 2**62), "tensor token_embd.weight ends at"),
        (b"token_embd.weight", 4, struct.pack("<Q", 33), "impossible shape"),
        (b"token_embd.weight", 20, struct.pack("<I", 99), "token_embd.weight has unknown type 99"),
        (b"token_embd.weight", 20, struct.pack("<I", 24), "unsupported type I8"),
        (b"token_embd.weight", 24, struct.pack("<Q", 2**64 - 32), "token_embd.weight ends at"),
        (b"blk.1.ffn_up.weight", 12, struct.pack("<Q", 96), r"ffn_up.weight has shape \(96, 64\)"),
        (b"blk.1.ffn_up.weight", -15, b"0", "holds 'blk.0.ffn_up.weight' twice"),
        (b"blk.1.ffn_up.weight", -1, b"T", "blk.1.ffn_up.weight is missing"),
    ],
)
def test_a_corrupt_header_gets_one_clear_line(path, after, skip, value, message):
    write_gguf(path, *read_folder(DATA / "qwen3"), "Q8_0", tokenizer=DATA / "qwen3", pre="qwen2")
    data = bytearray(path.read_bytes())
    start = data.index(after) + len(after) + skip
    data[start : start + len(value)] = value
    path.write_bytes(data)
    fails(path, message)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda writer: writer.add_expert_count(8), "llama.expert_count = 8 is not supported"),
        (lambda writer: writer.add_rope_dimension_count(8), "rope.dimension_count = 8"),
        (lambda writer: writer.add_string("llama.rope.scaling.type", "longrope"), "'longrope'"),
        (lambda writer: writer.add_tensor("cls.weight", np.ones(4, np.float32)), "cls.weight"),
    ],
)
def test_a_setting_is_refused_by_name(path, edit, message):
    write_gguf(path, *read_folder(DATA / "llama"), edit=edit)
    fails(path, message)


@pytest.mark.large
@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="llama-quantize is not on the PATH")
@pytest.mark.parametrize("qtype", ["Q8_0", "Q4_0", "Q4_K_M"])
def test_smollm2_quantised_by_llama_cpp(path, qtype):
    folder, quantised = smollm2_folder(), path.with_name("quantised.gguf")
    config, weights = read_folder(folder)
    write_gguf(path, config, weights, "BF16", tokenizer=folder, pre="smollm")
    subprocess.run(["llama-quantize", path, quantised, qtype], check=True, capture_output=True)

    model, tokenizer = models.load(quantised), models.load_tokenizer(quantised)
    prompt = tokenizer.chat([{"role": "user", "content": "What is the capital of France?"}])
    (reply,) = models.generate(model, [prompt], max_new_tokens=16)
    assert "Paris" in tokenizer.decode(reply)

    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(quantised).tensors}
    for name, gguf_name in gguf_names(config, weights).items():
        values = gguf.quants.dequantize(tensors[gguf_name].data, tensors[gguf_name].tensor_type)
        weights[name] = values[np.argsort(gguf_row_order(config, name, len(values)))]
    tokens = np.array(prompt + reply)
    expected = oracle_logits(config, weights, tokens)
    exact = models.load(quantised, dtype="float32", implementation="reference")
    assert relative_error(forward(exact, tokens), expected) < 1e-4
    assert relative_error(forward(model, tokens), expected) < 0.06
