"""Dense attention as training uses it, beside FlashAttention-3, JLA and cuDNN."""

import dataclasses
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkernels as jk
from bench.harness import Row, Target, faster_than, micros, normal, relative_error
from bench.timing import on_gpu

HEADS, KV_HEADS = 32, 8
PORTABLE = {"JAXKERNELS_GPU_ISA": "portable"}


@dataclasses.dataclass(frozen=True)
class Case:
    """Causal attention. Its methods are the contenders, which take q, k, v and the arrays."""

    batch: int
    length: int
    segments: tuple[int, ...] = ()  # their lengths, in every row
    dim: int = 128
    value_dim: int = 128
    window: int | None = None
    softcap: float | None = None
    sinks: bool = False
    mask: bool = False  # whether causality comes as an array

    def arguments(self) -> list[Any]:
        """q, k, v, the sinks, the other arrays, and the result's cotangent."""
        sizes = (HEADS, self.dim), (KV_HEADS, self.dim), (KV_HEADS, self.value_dim)
        q, k, v = (normal(self.batch, self.length, *size) for size in sizes)
        arrays = {}
        if self.segments:
            arrays["segment_ids"] = jnp.asarray(segment_ids(self.batch, self.segments))
        if self.mask:
            arrays["mask"] = jnp.tri(self.length, dtype=bool)
        sinks = {"sinks": normal(HEADS, dtype=jnp.float32)} if self.sinks else {}
        return [q, k, v, sinks, arrays, normal(*q.shape[:-1], self.value_dim)]

    def ours(self, q: Any, k: Any, v: Any, **options: Any) -> jax.Array:
        options |= {"causal": not self.mask, "window": self.window, "softcap": self.softcap}
        return jk.attention(q, k, v, **options)

    def xla(self, q: Any, k: Any, v: Any, segment_ids: Any = None) -> jax.Array:
        mask = None if segment_ids is None else same_segment(segment_ids)
        return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True)

    def cudnn(self, q: Any, k: Any, v: Any, segment_ids: Any = None, mask: Any = None) -> jax.Array:
        return cudnn_attention(q, k, v, self.segments, self.window, mask)

    def flash(self, q: Any, k: Any, v: Any, segment_ids: Any = None) -> jax.Array:
        from flash_attn3_jax import flash_mha_varlen

        lengths = self.segments or (self.length,)
        return flash_mha_varlen(
            *(x.reshape(-1, *x.shape[2:]) for x in (q, k, v)),
            jnp.asarray(np.cumsum([0, *lengths * self.batch]), jnp.int32),
            max_seqlen_q=max(lengths),
            max_seqlen_k=max(lengths),
            is_causal=True,
            window_size=(self.window - 1, 0) if self.window else (-1, -1),
        ).reshape(q.shape)

    def flash_unpacked(self, q: Any, k: Any, v: Any, segment_ids: Any = None) -> jax.Array:
        from flash_attn3_jax import flash_mha

        return flash_mha(q, k, v, is_causal=True)

    def jla(self, q: Any, k: Any, v: Any, **arrays: Any) -> jax.Array:
        from jla.ops.mosaic_gpu.attention import flash_attention

        return flash_attention(q, k, v, sliding_window=self.window, **arrays)

    def peers(self) -> dict[str, Callable[..., jax.Array]]:
        """Those that are installed, and take this case."""
        if not on_gpu():
            return {"XLA": self.xla}
        peers = {}
        if not (self.softcap or self.sinks):
            peers["cuDNN"] = self.cudnn
        if self.softcap or self.mask:
            return peers
        if importlib.util.find_spec("flash_attn3_jax") and self.dim == 128 and not self.sinks:
            peers["FlashAttention-3"] = self.flash
            if len(self.segments) < 2 and not self.window:
                peers["FlashAttention-3, fixed lengths"] = self.flash_unpacked
        if importlib.util.find_spec("jla") and self.dim < 256:
            peers["JLA"] = self.jla
        return peers


def segment_ids(batch: int, segments: tuple[int, ...]) -> np.ndarray:
    return np.tile(np.repeat(np.arange(len(segments), dtype=np.int32), segments), (batch, 1))


def same_segment(ids: jax.Array) -> jax.Array:
    return ids[:, None, :, None] == ids[:, None, None, :]


def cudnn_attention(
    q: Any, k: Any, v: Any, segments: tuple[int, ...], window: int | None = None, mask: Any = None
) -> jax.Array:
    """Causal, or under `mask`. JAX's public call takes no segments, and only one head size."""
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    options = {"mask_type": cudnn.MaskType.CAUSAL} if mask is None else {"mask": mask[None, None]}
    if len(segments) > 1:
        rows = [segments, [0, *np.cumsum(segments[:-1]), -1]]
        lengths, starts = (jnp.asarray(np.tile(row, (len(q), 1)), jnp.int32) for row in rows)
        options |= dict(q_seqlen=lengths, kv_seqlen=lengths, q_offsets=starts, kv_offsets=starts)
    scale = q.shape[-1] ** -0.5
    return cudnn.dot_product_attention(
        q, k, v, scale=scale, sliding_window_length=window, **options
    )


def passes(attention: Callable[..., jax.Array], backward: bool) -> Callable[..., Any]:
    """From `Case.arguments()` to the result, and the gradients if `backward`."""

    def run(q: Any, k: Any, v: Any, sinks: Any, arrays: Any, cotangent: Any) -> Any:
        def forward(q: Any, k: Any, v: Any, sinks: Any) -> jax.Array:
            return attention(q, k, v, **sinks, **arrays)

        if not backward:
            return forward(q, k, v, sinks)
        out, pull_back = jax.vjp(forward, q, k, v, sinks)
        return out, *pull_back(cotangent)

    return run


def row(label: str, case: Case, target: Target | None, backward: bool = True, **more: Any) -> Row:
    reference = passes(partial(case.ours, implementation="reference"), backward)
    tokens = sum(case.segments[-2:]) or case.length

    def part(x: jax.Array) -> jax.Array:
        """The last group of heads in the last two segments, which depends on nothing else."""
        if x.ndim == 1:
            return x[-len(x) // KV_HEADS :]
        if x.ndim == 2:
            return x[:, -tokens:]
        return x[:, -tokens:, -x.shape[2] // KV_HEADS :]

    def error(output: Any, *args: Any) -> jax.Array:
        """Of a part, since the reference holds all its scores at once."""
        output, args = jax.tree.map(part, (output, args))
        return relative_error(output, reference(*args))

    name = f"attention {case.batch}×{case.length}{' and backward' * backward}{label}"
    peers = {} if "environment" in more else case.peers()
    peers = {name: passes(peer, backward) for name, peer in peers.items()}
    return Row(
        name, case.arguments, passes(case.ours, backward), peers, target, error=error, **more
    )


def rows() -> Iterator[Row]:
    if not on_gpu():
        yield row("", Case(1, 1024), None, backward=False)
        yield row("", Case(1, 1024), None)
        yield row(", in segments of 750 and 274", Case(1, 1024, (750, 274)), None)
        return
    case, limit = partial(Case, 4, 2048), partial(micros, memory_bound=False)
    yield row("", case(), faster_than("cuDNN", 1 / 1.02), backward=False)
    yield row("", case(), limit(1090))
    yield row(", with the ids of one segment", case((2048,)), limit(1090))
    yield row(", in segments of 1500 and 548", case((1500, 548)), limit(850))
    long = Case(1, 16384, (4096, 1024, 512, 2560) * 2)
    yield row(", in 8 segments", long, limit(705), backward=False)
    yield row(", in 8 segments", long, limit(2840))

    plain = {"the plain call": passes(lambda q, k, v, **_: jk.attention(q, k, v), True)}
    for label, option in (
        ("a soft cap", case(softcap=50.0)),
        ("sinks", case(sinks=True)),
        ("the causal mask as an array", case(mask=True)),
    ):
        yield row(
            f", with {label}", option, faster_than("the plain call", 1 / 1.2), baselines=plain
        )
    for label, option in (
        ("heads of 64", case(dim=64, value_dim=64)),
        ("heads of 256", case(dim=256, value_dim=256)),
        ("heads of 192 and values of 128", case(dim=192)),
        ("a window of 128", case(window=128)),
        ("a window of 1024", case(window=1024)),
    ):
        yield row(f", with {label}", option, faster_than("cuDNN", 1))
    yield row(", portable kernel", case(), limit(2000), environment=PORTABLE)
