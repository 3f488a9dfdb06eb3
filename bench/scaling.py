"""Time and memory at the usual size, and at ten times the tokens, the context or the batch.

An op's large input repeats its small one, so its result must start with the small result.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxkernels as jk
from bench import timing
from bench.harness import SelfTimedRow, verdict
from bench.model import QWEN3_06B, SMOLLM2_135M, random_model
from jaxkernels import blocks, models
from jaxkernels.nnx import PagedCache

TIMES, HEADS, KV_HEADS, DIM, PAGE = 10, 32, 8, 128, 16
NOISE = 1.25  # Time may grow by this much more than the work.
SMALL_MEMORY = 2**20  # Growth from less than this is measured from this.
GEMM_WORKSPACE = 2**25  # what XLA adds on a GPU, whatever the size, once a product goes to cuBLAS

# From a factor, 1 or TIMES, to a function and its arguments.
Case = Callable[[int], tuple[Callable[..., Any], Sequence[Any]]]


@dataclasses.dataclass
class Growth:
    """Each list holds the figure for the small case, then that for the large one."""

    name: str
    work: float  # its growth
    seconds: list[float]
    temporaries: list[int]
    peak: list[int]  # arguments, results and temporaries

    def record(self) -> dict[str, Any]:
        time = self.seconds[1] / self.seconds[0]
        # Memory must be linear even where work is quadratic.
        small, large = self.temporaries
        if timing.on_gpu() and small < GEMM_WORKSPACE <= large:
            large -= GEMM_WORKSPACE
        memory = max(b / max(a, SMALL_MEMORY) for a, b in ((small, large), self.peak))
        met = time <= NOISE * self.work and memory <= 1.02 * TIMES
        return {**dataclasses.asdict(self), "time_growth": time, "met": met}

    def __str__(self) -> str:
        record = self.record()
        return (
            "{:<44} {:.1f} → {:.1f} µs, ".format(self.name, *(t * 1e6 for t in self.seconds))
            + f"{record['time_growth']:.1f}× for {self.work:.0f}× the work"
            + " | temporaries {:.1f} → {:.1f} MB".format(*(b / 1e6 for b in self.temporaries))
            + " | peak {:.1f} → {:.1f} MB".format(*(b / 1e6 for b in self.peak))
            + f" | {verdict(record['met'])}"
        )


def prepare(
    name: str, case: Case, work: float = TIMES, donate: int | None = None
) -> Callable[[], Growth]:
    """A case that donates is a model, whose logits are only checked to be finite."""
    if timing.on_gpu() or donate is not None:
        runs = [timing.Repeated.of(*case(factor), donate, tuned=False) for factor in (1, TIMES)]
    else:
        runs = [timing.overwriting(*case(factor)) for factor in (1, TIMES)]
    timing.attach_profiler()

    def measure() -> Growth:
        small, large = (jax.tree.leaves(run())[0] for run in runs)
        if not (error := _error(large, large if donate is not None else small)) <= 2e-2:
            raise AssertionError(f"the result at {TIMES} times the size is off by {error:.2g}")
        del small, large
        growth = Growth(name, work, [], [], [])
        while runs:
            run = runs.pop(0)
            memory = run.program.memory_analysis()
            held = memory.argument_size_in_bytes + memory.output_size_in_bytes
            growth.seconds.append(timing.seconds(run))
            growth.temporaries.append(memory.temp_size_in_bytes)
            growth.peak.append(held - memory.alias_size_in_bytes + memory.temp_size_in_bytes)
        return growth

    return measure


def _error(large: jax.Array, small: jax.Array) -> float:
    """In NumPy, which needs no compiling."""
    actual, expected = (np.asarray(x)[: len(small)].astype(np.float32) for x in (large, small))
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def repeated(factor: int, *shape: int, axis: int = 0, dtype: Any = jnp.bfloat16) -> jax.Array:
    """Random values, `factor` times over along `axis`. NumPy's need no compiling."""
    values = np.random.default_rng(shape).standard_normal(1_000_003, np.float32).astype(dtype)
    return jnp.concatenate([jax.device_put(np.resize(values, shape))] * factor, axis)


def qk_norm_rope(tokens: int, factor: int) -> Any:
    heads = [repeated(factor, tokens, n, DIM) for n in (HEADS, KV_HEADS)]
    positions, weight = np.tile(np.arange(tokens, dtype=np.int32), factor), repeated(1, DIM)
    table = jk.rope_table(DIM, tokens)
    return jk.qk_norm_rope, [*heads, jax.device_put(positions), table, weight, weight]


def add_rms_norm(tokens: int, factor: int) -> Any:
    return jk.add_rms_norm, [*(repeated(factor, tokens, 4096) for _ in "xr"), repeated(1, 4096)]


def swiglu(tokens: int, factor: int) -> Any:
    return jk.swiglu, [repeated(factor, tokens, 8192)]


def linear(tokens: int, width: int, factor: int) -> Any:
    weight = jk.quantize(repeated(1, 4096, width), "Q8_0")
    return jk.linear, [repeated(factor, tokens, width), weight]


def sample(batch: int, factor: int) -> Any:
    """Draws differ from row to row, so the filter keeps only the likeliest token."""
    logits = repeated(factor, batch, 151_936, dtype=np.float32)
    return partial(jk.sample, top_p=1e-6), [jax.random.key(0), logits]


def paged(batch: int, context: int, grown: str, factor: int) -> Any:
    """Decode with more sequences or more context, or prefill with more tokens."""
    pages = batch * context // PAGE
    keys = repeated(factor, KV_HEADS, pages, PAGE, DIM, axis=1)
    shuffled = np.random.default_rng(0).permutation(pages).astype(np.int32).reshape(batch, -1)
    tables = np.concatenate([shuffled + i * pages for i in range(factor)], int(grown != "batch"))
    lengths = np.full(len(tables), tables.shape[1] * PAGE, np.int32)
    q = repeated(
        1 if grown == "context" else factor, context if grown == "tokens" else batch, HEADS, DIM
    )
    starts = np.array([0, len(q)]) if grown == "tokens" else None
    arguments = [q, jk.KVCache(keys, -keys), *jax.device_put([tables, lengths])]
    return partial(jk.paged_attention, query_starts=starts), arguments


@functools.cache
def _short_model(config: models.Config) -> models.Decoder:
    return random_model(dataclasses.replace(config, num_layers=2))


def model_step(config: models.Config, batch: int, context: int, grown: str, factor: int) -> Any:
    """One decode step, or with more tokens, one whole prompt."""
    batch, context = (batch * factor, context) if grown == "batch" else (batch, context * factor)
    model = nnx.clone(_short_model(config))
    model.init_cache(batch * context // PAGE, PAGE)
    graph, caches, weights = nnx.split(model, PagedCache, ...)

    def step(weights: Any, caches: Any, *args: Any) -> Any:
        model = nnx.merge(graph, weights, caches, copy=True)
        return model.step(*args), nnx.state(model, PagedCache)

    integers = partial(np.asarray, dtype=np.int32)
    prefill = grown == "tokens"
    slots = integers(range(context) if prefill else range(context - 1, batch * context, context))
    tables = integers(range(batch * context // PAGE)).reshape(batch, -1)
    starts = integers([0, context]) if prefill else None
    pages = blocks.Pages(slots, tables, integers([context] * batch), starts)
    inputs = jax.device_put([slots % config.vocab_size, slots % context, pages])
    return step, [weights, caches, *inputs]


def prefill_work(config: models.Config, tokens: int) -> float:
    """Multiplications in a layer: its products, and causal attention."""
    heads = (config.num_heads + config.num_kv_heads) * config.head_dim
    weights = config.features * (2 * heads + 3 * config.hidden_features)
    return tokens * weights + tokens**2 * config.num_heads * config.head_dim


def rows() -> Iterator[SelfTimedRow]:
    def row(name: str, *case: Any, **options: Any) -> SelfTimedRow:
        name = f"10× {name}"
        return SelfTimedRow(name, lambda _: prepare(name, partial(*case), **options))

    if timing.on_gpu():
        tokens, batch, context, prompt, width = 4096, 8, 4096, 2048, 4096
        label, config, history = "Qwen3-0.6B", QWEN3_06B, 1024
    else:
        tokens, batch, context, prompt, width = 256, 2, 2048, 256, 512
        label, config, history = "SmolLM2", SMOLLM2_135M, 256
    for op in (qk_norm_rope, add_rms_norm, swiglu):
        yield row(f"tokens: {op.__name__} {tokens}", op, tokens)
    yield row(f"tokens: linear {prompt}×{width}→4096 Q8_0", linear, prompt, width)
    yield row(f"batch: sample {batch}×151936", sample, batch)
    for grown in ("batch", "context"):
        yield row(f"{grown}: decode {batch}×{context}", paged, batch, context, grown)
    yield row(f"tokens: prefill 1×{prompt}", paged, 1, prompt, "tokens", work=TIMES**2)

    step, label = partial(model_step, config), f"{label}, 2 layers,"
    for grown in ("batch", "context"):
        yield row(
            f"{grown}: {label} decode {batch}×{history}", step, batch, history, grown, donate=1
        )
    work = prefill_work(config, TIMES * history) / prefill_work(config, history)
    yield row(
        f"tokens: {label} prefill 1×{history}", step, 1, history, "tokens", work=work, donate=1
    )
