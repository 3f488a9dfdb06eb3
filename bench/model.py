"""Whole models with random weights, by the wall clock, through `models.stream`.

llama.cpp is a peer on the CPU if llama-cpp-python is installed.
"""

import copy
import dataclasses
import functools
import importlib.util
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxkernels as jk
from bench import plain_decoder, timing
from bench.harness import (
    Peers,
    Result,
    SelfTimedRow,
    Target,
    faster_than,
    micros,
    of_copy,
    on_h100,
    size_of,
)
from jaxkernels import models
from jaxkernels.nnx import Experts, Linear, QuantizedWeight
from jaxkernels.nnx._experts import Stack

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
QWEN3_30B = dataclasses.replace(
    QWEN3_8B,
    features=2048,
    hidden_features=768,
    num_layers=48,
    num_kv_heads=4,
    family="qwen3_moe",
)
QWEN3_5_9B = dataclasses.replace(
    QWEN3_8B,
    vocab_size=248320,
    num_layers=32,
    num_heads=16,
    num_kv_heads=4,
    head_dim=256,
    family="qwen3_5_text",
)
GRANITE_1B = models.Config(
    vocab_size=49155,
    features=1024,
    hidden_features=512,
    num_layers=24,
    num_heads=16,
    num_kv_heads=8,
    head_dim=64,
    max_positions=8192,
    tied_embeddings=True,
    family="granitemoe",
    family_settings=(("num_experts", 32), ("top_k", 8), ("attention_multiplier", 0.125)),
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
CHECKED_IDS = 16
STEPS_A_CALL = 4  # for plain JAX, as `generate` runs them
NEW_TOKENS = WARM_UP + RUNS * STEPS_PER_RUN


def random_model(config: models.Config, qtype: str = "bf16") -> models.Decoder:
    """Quantised, it is made a layer at a time, since all of them might not fit in bfloat16."""
    if qtype == "bf16":
        return models.Decoder(config, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    model = _quantized_model(dataclasses.replace(config, num_layers=0), qtype, 0)
    small = dataclasses.replace(config, num_layers=1, vocab_size=256)
    layers = (_quantized_model(small, qtype, i + 1).layers[0] for i in range(config.num_layers))
    model.layers, model.config = nnx.List(layers), config
    return model


def _quantized_model(config: models.Config, qtype: str, seed: int) -> models.Decoder:
    model = models.Decoder(config, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(seed))
    model.embedding = _quantized(model.embedding.get_value(), qtype)
    for path, layer in list(nnx.iter_modules(model)):
        if isinstance(layer, Linear | Stack) and "router" not in path:
            layer.weight = _quantized(layer.weight.get_value(), qtype)
    return model


def stand_in(config: models.Config, qtype: str = "bf16") -> models.Decoder:
    """A model to compile for, in little memory: its weights of one shape are one array of zeros."""
    small = dataclasses.replace(config, num_layers=1, vocab_size=256)
    random_model(small, qtype)  # This compiles most of what `filled` runs.
    zeros, shapes = functools.cache(jnp.zeros), jax.eval_shape(lambda: random_model(config, qtype))
    return jax.tree.map(lambda leaf: zeros(leaf.shape, leaf.dtype), shapes)


def filled(blank: models.Decoder, qtype: str = "bf16") -> models.Decoder:
    """A stand-in with random weights of its own, which takes the same programs."""
    weights = jax.tree.leaves(random_model(blank.config, qtype))
    return jax.tree.unflatten(jax.tree.structure(blank), weights)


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


def seconds_a_step(steps: Iterator[Any]) -> float:
    times = []
    for count in (WARM_UP, *[STEPS_PER_RUN] * RUNS):
        start = time.perf_counter()
        for _ in range(count):
            next(steps)
        times.append((time.perf_counter() - start) / count)
    return statistics.median(times[1:])


def in_flight(call: Callable[[], jax.Array]) -> Iterator[None]:
    """Yields as each step ends. As in `generate`, a call is queued behind the one that runs."""
    running = call()
    while True:
        queued = call()
        running.block_until_ready()
        yield from [None] * STEPS_A_CALL
        running = queued


class Ours:
    def __init__(self, model: models.Decoder, prompts: np.ndarray):
        self.stream = functools.partial(models.stream, model, prompts, stop_ids=())

    def prefill(self) -> Any:
        return next(self.stream(max_new_tokens=1))

    def decode(self) -> Iterator[Any]:
        """The stream is longer than is timed, so steps are in flight throughout."""
        return self.stream(max_new_tokens=NEW_TOKENS + 16)

    def first_ids(self, phase: str, count: int = CHECKED_IDS) -> np.ndarray:
        ids = (
            list(itertools.islice(self.decode(), count)) if phase == "decode" else [self.prefill()]
        )
        return np.array(ids, np.int32)


class PlainJax:
    """Compiled for a stand-in. `load` gives it weights."""

    def __init__(self, blank: models.Decoder, prompts: np.ndarray, phase: str):
        self.config, self.prompts, self.dtype = blank.config, prompts, plain_dtype()
        constants = jax.eval_shape(self._constants_of, blank)
        self._prefill = timing.compiled(
            self._prompt, [constants, prompts], tuned=phase == "prefill"
        )
        self.free = jax.device_put(np.full((STEPS_A_CALL, len(prompts)), -1, np.int32))
        if phase == "decode":
            _, state = self._prefill.out_info
            self._steps = timing.compiled(self._scan, [constants, state, self.free], donate=1)

    def _constants_of(self, model: models.Decoder) -> Any:
        return plain_decoder.weights_of(model, self.dtype), model.rope.table[...]

    def _step(self, constants: Any, tokens: Any, start: Any, caches: Any) -> Any:
        logits, caches = plain_decoder.forward(self.config, *constants, tokens, start, caches)
        return logits, (logits.argmax(axis=-1)[:, None], start + tokens.shape[1], caches)

    def _prompt(self, constants: Any, prompts: jax.Array) -> Any:
        batch, length = prompts.shape
        caches = plain_decoder.empty_caches(self.config, batch, length + 128, self.dtype)
        return self._step(constants, prompts, jnp.int32(0), caches)

    def _scan(self, constants: Any, state: Any, forced: jax.Array) -> Any:
        """A step for each row of `forced`, whose ids, unless negative, replace the newest."""

        def step(state: Any, ids: jax.Array) -> Any:
            tokens = jnp.where(ids[:, None] < 0, state[0], ids[:, None])
            return self._step(constants, tokens, *state[1:])[::-1]

        return jax.lax.scan(step, state, forced)

    def load(self, model: models.Decoder) -> "PlainJax":
        loaded = copy.copy(self)
        loaded.constants = self._constants_of(model)
        return loaded

    def steps(self, forced: Any) -> jax.Array:
        self.state, logits = self._steps(self.constants, self.state, forced)
        return logits

    def prefill(self) -> jax.Array:
        logits, self.state = self._prefill(self.constants, self.prompts)
        return logits.block_until_ready()

    def decode(self) -> Iterator[None]:
        self.prefill()
        return in_flight(functools.partial(self.steps, self.free))

    def disagreement(self, ids: np.ndarray) -> float:
        rows = [np.asarray(self.prefill())[None]]
        if len(ids) > 1:
            rows += map(self.steps, ids.reshape(-1, STEPS_A_CALL, ids.shape[1]))
        return _shortfall(np.concatenate(rows)[: len(ids)].astype(np.float32), ids)


def _shortfall(logits: np.ndarray, ids: np.ndarray) -> float:
    """How far our choices rank below the best logit: 0 is the best, and 1 a random guess."""
    best, chosen = logits.max(axis=2), np.take_along_axis(logits, ids[..., None], 2)[..., 0]
    return float(np.mean((best - chosen) / (best - logits.mean(axis=2))))


def plain_dtype() -> np.dtype:
    """The one in which XLA is faster."""
    return jnp.dtype(jnp.bfloat16 if timing.on_gpu() else jnp.float32)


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

    def decode(self) -> Iterator[None]:
        self.prefill()
        return map(self.llama.eval, itertools.repeat([1]))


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

    if experts := experts_of(model):
        writer.add_expert_count(experts.num_experts)
        writer.add_expert_used_count(experts.top_k)

    def add(variable: Any, *names: str, cuts: Any = 1) -> None:
        weight, qtype = variable.get_value(), None
        if isinstance(weight, jk.QuantizedTensor):
            weight, qtype = weight.to_ggml(), gguf.GGMLQuantizationType[weight.qtype]
        parts = np.split(
            weight if qtype else np.asarray(weight, np.float32), cuts, int(weight.ndim == 3)
        )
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
        mlp, end = layer.feed_forward, "_exps" if experts else ""
        gate_up, down = (mlp.gate_up_stack, mlp.down_stack) if experts else (mlp.gate_up, mlp.down)
        add(gate_up.weight, f"blk.{i}.ffn_gate{end}", f"blk.{i}.ffn_up{end}", cuts=2)
        add(down.weight, f"blk.{i}.ffn_down{end}")
        if experts:
            add(mlp.router.weight, f"blk.{i}.ffn_gate_inp")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def experts_of(model: models.Decoder) -> Experts | None:
    layer = model.layers[0].feed_forward
    return layer if isinstance(layer, Experts) else None


def bytes_read(model: models.Decoder, tokens_in_cache: int, tokens: int = 1) -> int:
    """What one step of so many `tokens` must read, if they are routed evenly."""
    config, unread = model.config, 0.0
    head = model.embedding if model.head is None else model.head
    nets = [layer.attention for layer in model.layers if layer.is_recurrent]
    cache = (
        2
        * 2
        * (config.num_layers - len(nets))
        * config.num_kv_heads
        * config.head_dim
        * tokens_in_cache
    )
    # States are read and written.
    cache += sum(2 * 4 * net.value_heads * net.key_dim * net.value_dim for net in nets) * tokens
    if layer := experts_of(model):
        share = (1 - layer.top_k / layer.num_experts) ** tokens
        unread = share * config.num_layers * size_of(layer.gate_up_stack, layer.down_stack)
    return size_of(model.layers, head) + cache - round(unread)


class DensePass:
    """Checks the first prompt's ids, in a model that the plain decoder does not know."""

    def __init__(self, blank: models.Decoder, prompts: np.ndarray, phase: str):
        self.prompt, count = prompts[0], CHECKED_IDS if phase == "decode" else 1
        tokens = np.zeros(len(self.prompt) + count - 1, np.int32)
        self._logits = timing.compiled(lambda m, t: m(t)[-count:], [blank, tokens], tuned=False)

    def disagreement(self, model: models.Decoder, ids: np.ndarray) -> float:
        logits = self._logits(model, np.append(self.prompt, ids[:-1, 0]))
        return _shortfall(np.asarray(logits)[:, None], ids[:, :1])


def prepare(
    name: str, config: models.Config, qtype: str, phase: str, batch: int, context: int, peers: Peers
) -> Callable[[], Result]:
    blank = stand_in(config, qtype)
    prompts = np.random.default_rng(0).integers(config.vocab_size, size=(batch, context), dtype="i")
    with ThreadPoolExecutor() as threads:
        start = functools.partial(threads.submit, blank=blank, prompts=prompts, phase=phase)
        # A large batch's logits and cache would not fit beside ours.
        is_plain = config.family == "llama" and batch <= 32
        compiling = peers.each(start, {f"XLA {plain_dtype()}": PlainJax} if is_plain else {})
        dense = None if is_plain else start(DensePass)
        Ours(blank, prompts).first_ids(phase, 2)
        compiled = peers.each(Future.result, compiling)

    def clock(contender: Any) -> float:
        # A GPU's round is so short that one stall of the host can slow all of it.
        rounds = 3 if timing.on_gpu() else 1
        if phase == "decode":
            return min(seconds_a_step(contender.decode()) for _ in range(rounds))
        return timing.wall_seconds(contender.prefill, 3 * rounds)

    def measure() -> Result:
        model = filled(blank, qtype)
        tokens = batch if phase == "decode" else batch * context
        ours, size = Ours(model, prompts), bytes_read(model, batch * context, tokens)
        ids = ours.first_ids(phase)
        others = peers.each(lambda plain: plain.load(model), compiled)
        errors = peers.each(lambda plain: plain.disagreement(ids), others)
        if dense:
            errors["the dense pass"] = dense.result().disagreement(model, ids)
        error = max(errors.values(), default=None)
        if errors and not error < 0.1:
            raise AssertionError(
                f"our tokens rank {error:.2g} below the best of {', '.join(errors)}"
            )
        if qtype != "bf16" and not timing.on_gpu() and importlib.util.find_spec("llama_cpp"):
            others |= peers.each(lambda kind: kind(model, prompts), {"llama.cpp": LlamaCpp})
        seconds, times = clock(ours), peers.each(clock, others)
        return Result(name, seconds, times, size, error, inputs=size, tokens=tokens)

    return measure


def _row(model: str, config: models.Config, *case: Any, target: Target | None) -> SelfTimedRow:
    qtype, phase, batch, context = case
    name = f"{model} {qtype} {phase} {batch}×{context}"
    gigabytes = 30 + batch // 2 if config in (QWEN3_8B, QWEN3_30B, QWEN3_5_9B) else 10
    return SelfTimedRow(name, functools.partial(prepare, name, config, *case), target, gigabytes)


def rows() -> Iterator[SelfTimedRow]:
    if timing.on_gpu():
        for model, config, qtype, batch, context, target in (
            ("Qwen3-0.6B", QWEN3_06B, "bf16", 1, 1024, micros(1200, memory_bound=False)),
            ("Qwen3-0.6B", QWEN3_06B, "bf16", 32, 1024, micros(2250)),
            ("Qwen3-0.6B", QWEN3_06B, "bf16", 1, 10240, None),
            ("Qwen3-8B", QWEN3_8B, "bf16", 1, 1024, micros(5700)),
            ("Qwen3-8B", QWEN3_8B, "Q8_0", 1, 1024, micros(3600)),
            ("Qwen3-8B", QWEN3_8B, "Q4_K", 1, 1024, on_h100(2000)),
            ("Qwen3-8B", QWEN3_8B, "Q4_K", 4, 1024, on_h100(2500)),
            ("Qwen3-8B", QWEN3_8B, "Q4_K", 64, 1024, on_h100(7000)),
            ("Qwen3.5-9B", QWEN3_5_9B, "bf16", 1, 1024, of_copy(1 / 1.2)),
        ):
            yield _row(model, config, qtype, "decode", batch, context, target=target)
        for phase, batch, context, rate in (
            ("decode", 1, 1024, 560),
            ("decode", 16, 1024, 2500),
            ("prefill", 1, 2048, 40_000),
        ):
            limit = 1e6 * (batch if phase == "decode" else context) / rate
            target = micros(limit, memory_bound=False)
            yield _row("Qwen3-30B-A3B", QWEN3_30B, "Q4_K", phase, batch, context, target=target)
        return
    level = faster_than("llama.cpp", 1.0) if importlib.util.find_spec("llama_cpp") else None
    for qtype in ("bf16", "Q8_0", "Q4_0"):
        for phase, factor in (("decode", 1.4), ("prefill", 1.0)):
            target = faster_than("XLA", factor) if qtype == "bf16" else level
            yield _row("SmolLM2-135M", SMOLLM2_135M, qtype, phase, 1, 256, target=target)
    for qtype, phase in itertools.product(("Q8_0", "Q4_0"), ("decode", "prefill")):
        target = level and faster_than("llama.cpp", 1.2)
        yield _row("Granite 3.1 1B-A400M", GRANITE_1B, qtype, phase, 1, 256, target=target)
