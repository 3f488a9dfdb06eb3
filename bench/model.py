"""Whole models with random weights, by the wall clock, through `models.stream`.

llama.cpp is a peer on the CPU if llama-cpp-python is installed.
"""

import dataclasses
import functools
import importlib.util
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxkernels as jk
from bench import plain_decoder, timing
from bench.harness import Result, SelfTimedRow, Target, faster_than, micros, size_of
from jaxkernels import models
from jaxkernels.nnx import Linear, QuantizedWeight

QWEN3_06B = models.Config(
    vocab_size=151936,
    features=1024,
    hidden_features=3072,
    num_layers=28,
    num_heads=16,
    num_kv_heads=8,
    head_dim=128,
    max_positions=16384,
    rope_base=1e6,
    qk_norm=True,
    tied_embeddings=True,
)
QWEN3_8B = dataclasses.replace(
    QWEN3_06B,
    features=4096,
    hidden_features=12288,
    num_layers=36,
    num_heads=32,
    tied_embeddings=False,
)
SMOLLM2_135M = models.Config(
    vocab_size=49152,
    features=576,
    hidden_features=1536,
    num_layers=30,
    num_heads=9,
    num_kv_heads=3,
    head_dim=64,
    max_positions=8192,
    rope_base=1e5,
    eps=1e-5,
    tied_embeddings=True,
)
WARM_UP, RUNS, STEPS_PER_RUN = 8, 4, 16
STEPS_A_CALL = 4  # for plain JAX, as `generate` runs them
NEW_TOKENS = WARM_UP + RUNS * STEPS_PER_RUN


def random_model(config: models.Config, qtype: str = "bf16") -> models.Decoder:
    model = models.Decoder(config, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    if qtype != "bf16":
        model.embedding = _quantized(model.embedding.get_value(), qtype)
        for _, layer in list(nnx.iter_modules(model)):
            if isinstance(layer, Linear):
                layer.weight = _quantized(layer.weight.get_value(), qtype)
    return model


@functools.partial(jax.jit, static_argnums=1)
def _quantized(weight: jax.Array, qtype: str) -> QuantizedWeight:
    if qtype != "Q4_K":
        return QuantizedWeight(jk.quantize(weight, qtype))
    # Valid Q4_K with one step for all: every 6-bit scale and minimum is 63.
    step = 0.007
    scales = np.array([step / 63, 7.5 * step / 63], np.float16).view(np.uint8)
    header = np.concatenate([scales, np.full(12, 255, np.uint8)])
    codes = jnp.clip(weight / step + 8, 0, 15).astype(jnp.uint8).reshape(-1, 4, 2, 32)
    packed = (codes[:, :, 0] | codes[:, :, 1] << 4).reshape(-1, 128)
    blocks = jnp.concatenate([jnp.broadcast_to(header, (len(packed), 16)), packed], axis=1)
    return QuantizedWeight(jk.QuantizedTensor.from_ggml(blocks, qtype, weight.shape))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=5)
def _plain_step(config: Any, weights: Any, table: Any, tokens: Any, start: Any, caches: Any) -> Any:
    logits, caches = plain_decoder.forward(config, weights, table, tokens, start, caches)
    return logits, logits.argmax(axis=-1)[:, None], start + tokens.shape[1], caches


@functools.partial(jax.jit, static_argnums=0, donate_argnums=6)
def _plain_steps(config: Any, weights: Any, table: Any, forced: Any, *state: Any) -> Any:
    """A step for each row of `forced`, whose ids, unless negative, replace the newest tokens."""

    def step(state: Any, ids: jax.Array) -> Any:
        tokens = jnp.where(ids[:, None] < 0, state[0], ids[:, None])
        logits, *state = _plain_step(config, weights, table, tokens, *state[1:])
        return tuple(state), logits

    return jax.lax.scan(step, state, forced)


def _seconds_a_step(run_steps: Callable[[int], Any]) -> float:
    run_steps(WARM_UP)
    times = []
    for _ in range(RUNS):
        start = time.perf_counter()
        run_steps(STEPS_PER_RUN)
        times.append((time.perf_counter() - start) / STEPS_PER_RUN)
    return statistics.median(times)


class Ours:
    def __init__(self, model: models.Decoder, prompts: np.ndarray):
        self.stream = functools.partial(models.stream, model, prompts, stop_ids=())

    def prefill(self) -> Any:
        return next(self.stream(max_new_tokens=1))

    def decode_seconds(self) -> tuple[float, np.ndarray]:
        """Also the ids. The stream is longer than is timed, so steps are in flight throughout."""
        steps, ids = self.stream(max_new_tokens=NEW_TOKENS + 16), []
        seconds = _seconds_a_step(lambda count: ids.extend(next(steps) for _ in range(count)))
        return seconds, np.array(ids, np.int32)


class PlainJax:
    def __init__(self, model: models.Decoder, prompts: np.ndarray):
        self.config, self.prompts = model.config, prompts
        self.dtype = jnp.dtype(jnp.bfloat16 if timing.on_gpu() else jnp.float32)  # the faster
        weights = plain_decoder.weights_of(model, self.dtype)
        self.constants = (self.config, weights, model.rope.table[...])

    def steps(self, forced: Any) -> jax.Array:
        self.state, logits = _plain_steps(*self.constants, forced, *self.state)
        return logits

    def prefill(self) -> jax.Array:
        batch, length = self.prompts.shape
        caches = plain_decoder.empty_caches(self.config, batch, length + 128, self.dtype)
        logits, *self.state = _plain_step(*self.constants, self.prompts, jnp.int32(0), caches)
        return logits.block_until_ready()

    def disagreement(self, ids: np.ndarray) -> float:
        """How far our choices rank below the best logit: 0 is the best, and 1 a random guess."""
        rows = [self.prefill()[None]]
        if len(ids) > 1:
            rows += map(self.steps, ids.reshape(-1, STEPS_A_CALL, ids.shape[1]))
        logits = np.concatenate(rows)[: len(ids)].astype(np.float32)
        best, chosen = logits.max(axis=2), np.take_along_axis(logits, ids[..., None], 2)[..., 0]
        return float(np.mean((best - chosen) / (best - logits.mean(axis=2))))

    def decode_seconds(self) -> float:
        free = jnp.full((STEPS_A_CALL, len(self.prompts)), -1, jnp.int32)

        def run_steps(count: int) -> None:
            for _ in range(count // STEPS_A_CALL):
                logits = self.steps(free)
            logits.block_until_ready()

        self.prefill()
        return _seconds_a_step(run_steps)


class LlamaCpp:
    """The same blocks in a GGUF file, on as many threads as this process may use."""

    def __init__(self, model: models.Decoder, prompts: np.ndarray):
        import llama_cpp

        self.prompt = prompts[0].tolist()
        threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
        with tempfile.TemporaryDirectory() as folder:
            _write_gguf(model, path := Path(folder, "model.gguf"))
            self.llama = llama_cpp.Llama(
                str(path),
                n_ctx=1024,
                n_threads=threads,
                n_threads_batch=threads,
                flash_attn=True,  # llama.cpp's own default, and the faster
                verbose=False,
            )

    def prefill(self) -> None:
        self.llama.reset()
        self.llama.eval(self.prompt)

    def decode_seconds(self) -> float:
        self.prefill()
        return _seconds_a_step(lambda count: [self.llama.eval([1]) for _ in range(count)])


def _write_gguf(model: models.Decoder, path: Path) -> None:
    """For timing only: Q and K keep transformers' order of rows."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_positions)
    writer.add_embedding_length(config.features)
    writer.add_feed_forward_length(config.hidden_features)
    writer.add_block_count(config.num_layers)
    writer.add_head_count(config.num_heads)
    writer.add_head_count_kv(config.num_kv_heads)
    writer.add_layer_norm_rms_eps(config.eps)
    writer.add_tokenizer_model("no_vocab")

    def add(variable: Any, *names: str, cuts: Any = 1) -> None:
        weight, qtype = variable.get_value(), None
        if isinstance(weight, jk.QuantizedTensor):
            weight, qtype = weight.to_ggml(), gguf.GGMLQuantizationType[weight.qtype]
        parts = np.split(weight if qtype else np.asarray(weight, np.float32), cuts)
        for name, part in zip(names, parts, strict=True):
            writer.add_tensor(f"{name}.weight", part, raw_dtype=qtype)

    add(model.embedding, "token_embd")
    add(model.norm.scale, "output_norm")
    qkv_cuts = np.cumsum([config.num_heads, config.num_kv_heads]) * config.head_dim
    for i, layer in enumerate(model.layers):
        add(layer.attention_norm.scale, f"blk.{i}.attn_norm")
        add(layer.attention.qkv.weight, *(f"blk.{i}.attn_{x}" for x in "qkv"), cuts=qkv_cuts)
        add(layer.attention.out.weight, f"blk.{i}.attn_output")
        add(layer.feed_forward_norm.scale, f"blk.{i}.ffn_norm")
        add(layer.feed_forward.gate_up.weight, f"blk.{i}.ffn_gate", f"blk.{i}.ffn_up", cuts=2)
        add(layer.feed_forward.down.weight, f"blk.{i}.ffn_down")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _bytes_read(model: models.Decoder, tokens_in_cache: int) -> int:
    """What one step must read."""
    config = model.config
    head = model.embedding if model.head is None else model.head
    cache = 2 * 2 * config.num_layers * config.num_kv_heads * config.head_dim * tokens_in_cache
    return size_of(model.layers, head) + cache


def measure(
    name: str, config: models.Config, qtype: str, phase: str, batch: int, context: int
) -> Result:
    model = random_model(config, qtype)
    prompts = np.random.default_rng(0).integers(config.vocab_size, size=(batch, context), dtype="i")
    ours, plain = Ours(model, prompts), PlainJax(model, prompts)
    peers: dict[str, Any] = {f"XLA {plain.dtype}": plain}
    if qtype != "bf16" and not timing.on_gpu() and importlib.util.find_spec("llama_cpp"):
        peers["llama.cpp"] = LlamaCpp(model, prompts)

    if phase == "decode":
        seconds, ids = ours.decode_seconds()
    else:
        seconds, ids = timing.wall_seconds(ours.prefill, 3), np.array([ours.prefill()], np.int32)
    error = plain.disagreement(ids[:16])
    if not error < 0.1:
        raise AssertionError(f"{name}: our tokens rank {error:.2g} below plain JAX's best")
    times = {
        label: peer.decode_seconds() if phase == "decode" else timing.wall_seconds(peer.prefill, 3)
        for label, peer in peers.items()
    }
    size = _bytes_read(model, batch * context)
    return Result(name, seconds, times, timing.copy_seconds(size), error, inputs=size)


def _row(model: str, config: models.Config, *case: Any, target: Target | None) -> SelfTimedRow:
    qtype, phase, batch, context = case
    name = f"{model} {qtype} {phase} {batch}×{context}"
    return SelfTimedRow(name, functools.partial(measure, name, config, *case), target)


def rows() -> Iterator[SelfTimedRow]:
    if timing.on_gpu():
        for model, config, qtype, batch, context, target in (
            ("Qwen3-0.6B", QWEN3_06B, "bf16", 1, 1024, micros(1200, memory_bound=False)),
            ("Qwen3-0.6B", QWEN3_06B, "bf16", 32, 1024, micros(2250)),
            ("Qwen3-0.6B", QWEN3_06B, "bf16", 1, 10240, None),
            ("Qwen3-8B", QWEN3_8B, "bf16", 1, 1024, micros(5700)),
            ("Qwen3-8B", QWEN3_8B, "Q8_0", 1, 1024, micros(3600)),
            ("Qwen3-8B", QWEN3_8B, "Q4_K", 1, 1024, micros(2600)),
        ):
            yield _row(model, config, qtype, "decode", batch, context, target=target)
        return
    level = faster_than("llama.cpp", 1.0) if importlib.util.find_spec("llama_cpp") else None
    for qtype in ("bf16", "Q8_0", "Q4_0"):
        for phase, factor in (("decode", 1.4), ("prefill", 1.0)):
            target = faster_than("XLA", factor) if qtype == "bf16" else level
            yield _row("SmolLM2-135M", SMOLLM2_135M, qtype, phase, 1, 256, target=target)
