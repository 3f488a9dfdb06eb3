"""Attention in float64 NumPy, one query at a time, and random paged problems to feed it."""

from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np

import jaxkernels as jk

TOLERANCE = {"float32": 4e-5, "float16": 1.6e-3, "bfloat16": 1.2e-2}
LAYOUTS = ("heads_first", "tokens_first", "split")


def attend(q, k, v, distance=None, *, scale=None, softcap=None, alibi_slopes=None, sinks=None):
    """One token: q is [H, D]; k and v, [n, G, D], are the keys that it sees. -> (out, lse)"""
    heads, dim = q.shape
    if len(k) == 0:
        return np.zeros((heads, dim)), np.full(heads, -np.inf)
    q = q.astype(np.float64).reshape(k.shape[1], -1, dim)
    z = (q @ k.transpose(1, 2, 0)).reshape(heads, -1) * (dim**-0.5 if scale is None else scale)
    if softcap is not None:
        z = softcap * np.tanh(z / softcap)
    if alibi_slopes is not None:
        z = z - np.asarray(alibi_slopes, np.float64)[:, None] * distance
    peak = z.max(axis=1, keepdims=True)
    lse = peak[:, 0] + np.log(np.exp(z - peak).sum(axis=1))
    with np.errstate(invalid="ignore"):
        total = lse if sinks is None else np.logaddexp(lse, np.asarray(sinks, np.float64))
    weights = np.exp(z - total[:, None]).reshape(k.shape[1], -1, len(k))
    return (weights @ v.transpose(1, 0, 2)).reshape(heads, dim), lse


def assert_rows_close(got, want, tolerance):
    """Each row within a relative L2 error, and NaN exactly where it is wanted."""
    got = np.asarray(got).astype(np.float64)
    assert got.shape == want.shape
    np.testing.assert_array_equal(np.isnan(got), np.isnan(want))
    got, want = np.nan_to_num(got), np.nan_to_num(want)
    error, size = np.linalg.norm(got - want, axis=-1), np.linalg.norm(want, axis=-1)
    wrong = ~(error <= tolerance * size)
    assert not wrong.any(), f"rows {np.argwhere(wrong)[:5].tolist()}: {error[wrong][:5]}"


def assert_attention_close(got, want):
    (out, lse), (want_out, want_lse) = got, want
    assert_rows_close(out, want_out, TOLERANCE[out.dtype.name])
    assert lse.dtype == np.float32
    np.testing.assert_allclose(np.asarray(lse), want_lse, rtol=2e-5, atol=2e-5)


def to_layout(k, v, layout):
    """Rearranges [pages, page_size, G, D] arrays."""
    if layout == "heads_first":
        return k.transpose(2, 0, 1, 3), v.transpose(2, 0, 1, 3)
    if layout == "split":
        pieces = k.reshape(*k.shape[:3], -1, 16 // k.itemsize)
        return pieces.transpose(0, 2, 3, 1, 4), v.transpose(0, 2, 3, 1)
    return k, v


@dataclass
class Problem:
    """A paged batch in NumPy. `k` and `v` are the stored values, [pages, page_size, G, D]."""

    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    tables: np.ndarray
    lengths: np.ndarray
    starts: np.ndarray | None = None
    layout: str = "heads_first"
    scales: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)

    def cache(self):
        k, v = to_layout(self.k, self.v, self.layout)
        return jk.KVCache(jnp.asarray(k), jnp.asarray(v), layout=self.layout, **self.scales)

    def run(self, implementation="native"):
        return jk.paged_attention(
            self.q,
            self.cache(),
            self.tables,
            self.lengths,
            query_starts=self.starts,
            return_lse=True,
            implementation=implementation,
            **self.options,
        )

    def slot(self, sequence, position):
        page_size = self.k.shape[1]
        return self.tables[sequence, position // page_size], position % page_size

    def _history(self, stored, scale, sequence):
        pages, offsets = self.slot(sequence, np.arange(self.lengths[sequence]))
        good = (pages >= 0) & (pages < len(stored))
        values = stored[np.where(good, pages, 0), offsets].astype(np.float64)
        values[~good] = np.nan
        return values * np.asarray(self.scales.get(scale, 1.0), np.float64).reshape(-1, 1)

    def oracle(self):
        out, lse = np.zeros(self.q.shape), np.full(self.q.shape[:2], -np.inf)
        starts = np.arange(len(self.q) + 1) if self.starts is None else self.starts
        options = dict(self.options)
        window = options.pop("window", None)
        for sequence, length in enumerate(self.lengths):
            first, end = starts[sequence : sequence + 2]
            if not 0 <= length <= self.tables.shape[1] * self.k.shape[1]:
                out[first:end] = lse[first:end] = np.nan
                continue
            k = self._history(self.k, "k_scale", sequence)
            v = self._history(self.v, "v_scale", sequence)
            for row in range(first, end):
                stop = max(length - (end - row) + 1, 0)
                seen = slice(0 if window is None else max(stop - window, 0), stop)
                distance = stop - 1 - np.arange(length)[seen]
                out[row], lse[row] = attend(self.q[row], k[seen], v[seen], distance, **options)
        return out, lse

    def check(self, implementation="native"):
        assert_attention_close(self.run(implementation), self.oracle())


def random_problem(
    lengths,
    queries=None,
    *,
    heads=(4, 2),
    dim=64,
    page_size=16,
    dtype=jnp.bfloat16,
    cache_dtype=None,
    layout="heads_first",
    padding=0,
    seed=0,
    **options,
):
    """Shuffled pages, with NaN in every slot and -1 in every table entry that no query sees."""
    rng = np.random.default_rng(seed)
    num_heads, num_kv_heads = heads
    counts = [-(-length // page_size) for length in lengths]
    free = iter(rng.permutation(sum(counts) + 2))
    shape = (sum(counts) + 2, page_size, num_kv_heads, dim)
    k, v = np.full(shape, np.nan, np.float32), np.full(shape, np.nan, np.float32)
    tables = np.full((len(lengths), max(counts) + 2), -1, np.int32)
    for sequence, length in enumerate(lengths):
        count = 1 if queries is None else queries[sequence]
        first = max(length - count + 1 - (options.get("window") or length), 0)
        positions = np.arange(first, length if count else first)
        for column in np.unique(positions // page_size):
            tables[sequence, column] = next(free)
        for stored in (k, v):
            stored[tables[sequence, positions // page_size], positions % page_size] = (
                rng.standard_normal((len(positions), num_kv_heads, dim), np.float32)
            )
    scales = {}
    if cache_dtype is not None:
        scales = {
            "k_scale": rng.uniform(0.5, 1.5, num_kv_heads).astype(np.float32),
            "v_scale": np.asarray(0.3, np.float32),
        }
    starts = None if queries is None else np.cumsum([0, *queries], dtype=np.int32)
    rows = len(lengths) if queries is None else starts[-1] + padding
    q = rng.standard_normal((rows, num_heads, dim), np.float32).astype(dtype)
    k, v = k.astype(cache_dtype or dtype), v.astype(cache_dtype or dtype)
    return Problem(q, k, v, tables, np.asarray(lengths, np.int32), starts, layout, scales, options)


def random_dsv4_cache(rng, pages, page_size):
    """DeepSeek-V4's pages, packed here, and their rows in float64. Slot 0 holds NaN."""
    slots = pages * page_size
    codes = (64 * rng.standard_normal((slots, 448))).astype(jnp.float8_e4m3fn)
    rotated = rng.standard_normal((slots, 64)).astype(jnp.bfloat16)
    exponents = rng.integers(119, 123, (slots, 8), np.uint8)
    codes[0] = np.nan
    values = codes.astype(np.float64) * np.repeat(2.0 ** (exponents[:, :7] - 127.0), 64, axis=1)
    records = np.hstack([codes.view(np.uint8), rotated.view(np.uint8)])
    packed = np.hstack([records.reshape(pages, -1), exponents.reshape(pages, -1)])
    padded = np.pad(packed, ((0, 0), (0, -packed.shape[1] % 576)), constant_values=255)
    return padded, np.hstack([values, rotated.astype(np.float64)])
