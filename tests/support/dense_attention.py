"""Dense attention and its gradients in float64 NumPy, and problems to check against it."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np
import pytest

import jaxkernels as jk
from tests.support import TOLERANCE, assert_rows_close, f64, normal

only_on_a_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a real GPU")


def _one_head(q, k, v, out_grad, lse_grad, visible, sink, scale, softcap):
    z, slope = scale * q @ k.T, scale
    if softcap:
        z, slope = softcap * np.tanh(z / softcap), scale / np.cosh(z / softcap) ** 2
    exps = np.exp(z) * visible
    total = exps.sum(-1, keepdims=True)
    with np.errstate(divide="ignore"):
        lse = np.log(total[:, 0])
    total[total == 0] = 1
    sink_exp = np.exp(min(sink, 700))
    p = exps / (total + sink_exp)
    p_grad = out_grad @ v.T
    mean = (p * p_grad).sum(-1, keepdims=True)
    z_grad = (p * (p_grad - mean) + exps / total * lse_grad[:, None]) * slope
    sink_terms = -(sink_exp / (total + sink_exp) * mean)[:, 0]
    return p @ v, lse, z_grad @ k, z_grad.T @ q, p.T @ out_grad, sink_terms


def _visible(shape, causal=True, window=None, segment_ids=None, mask=None):
    behind = np.arange(-shape[-2], 0)[:, None] - np.arange(-shape[-1], 0)
    visible = (behind >= 0) & (behind < (window or np.inf)) if causal else True
    if segment_ids is not None:
        visible = visible & (segment_ids[..., None, :, None] == segment_ids[..., None, None, :])
    return np.broadcast_to(visible if mask is None else visible & (mask != 0), shape)


def oracle(q, k, v, out_grad, lse_grad=None, *, scale=None, softcap=None, sinks=None, **hiding):
    """`out`, `lse`, each operand's gradient under its name, and each row's part of the sinks'."""
    q, k, v, out_grad = map(f64, (q, k, v, out_grad))
    *batch, queries, heads, dim = q.shape
    lse_grad = np.zeros(q.shape[:-1]) if lse_grad is None else f64(lse_grad)
    sinks = np.full(heads, -np.inf) if sinks is None else f64(sinks)
    scale = dim**-0.5 if scale is None else scale
    visible = _visible((*batch, heads, queries, k.shape[-3]), **hiding)
    likes = {"out": out_grad, "lse": lse_grad, "q": q, "k": k, "v": v, "sink_terms": lse_grad}
    results = {name: np.zeros_like(like) for name, like in likes.items()}
    for *b, h in np.ndindex(*batch, heads):
        own, kv = (*b, slice(None), h), (*b, slice(None), h * k.shape[-2] // heads)
        rows = q[own], k[kv], v[kv], out_grad[own], lse_grad[own]
        parts = _one_head(*rows, visible[(*b, h)], sinks[h], scale, softcap)
        for name, part in zip(results, parts, strict=True):
            results[name][kv if name in ("k", "v") else own] += part
    return results | {"sinks": results["sink_terms"].reshape(-1, heads).sum(0)}


@dataclass
class Problem:
    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    out_grad: np.ndarray
    lse_grad: np.ndarray | None
    options: dict
    function: Callable = jk.attention

    @staticmethod
    def draw(rng, dtype, queries, keys, *, batch=(1,), heads=(2, 1), dims=(64, 64), **options):
        q, out_grad = (normal(rng, (*batch, queries, heads[0], dim), dtype) for dim in dims)
        k, v = (normal(rng, (*batch, keys, heads[1], dim), dtype) for dim in dims)
        return Problem(q, k, v, out_grad, normal(rng, q.shape[:-1]), options)

    def __repr__(self):
        def brief(x):
            return f"{x.dtype}{list(x.shape)}" if isinstance(x, np.ndarray) else x

        return str(jax.tree.map(brief, {"q": self.q, "v": self.v, **self.options}))

    def expected(self):
        return oracle(self.q, self.k, self.v, self.out_grad, self.lse_grad, **self.options)

    def run(self, implementation="native"):
        arrays = {n: x for n, x in self.options.items() if isinstance(x, np.ndarray)}
        smooth = {"q": self.q, "k": self.k, "v": self.v}
        smooth |= {"sinks": arrays.pop("sinks")} if "sinks" in arrays else {}
        static = self.options | {"return_lse": True, "implementation": implementation}

        @jax.jit
        def both_passes(smooth, arrays, out_grad, lse_grad):
            def attend(smooth):
                out, lse = self.function(**static | arrays | smooth)
                return (out, None if lse_grad is None else lse), lse

            (out, _), pull_back, lse = jax.vjp(attend, smooth, has_aux=True)
            return {"out": out, "lse": lse, **pull_back((out_grad, lse_grad))[0]}

        return both_passes(smooth, arrays, self.out_grad, self.lse_grad)

    def check(self, implementation="native", expected=None):
        """Results are within attention's bound, and gradients within three times that."""
        actual, expected = self.run(implementation), expected or self.expected()
        bound = 2 * TOLERANCE[self.q.dtype.name]
        assert_rows_close(actual["out"], expected["out"], self.q.dtype, slack=2)
        assert actual["lse"].dtype == np.float32
        np.testing.assert_allclose(actual["lse"], expected["lse"], rtol=0, atol=bound)
        for name in actual.keys() - {"out", "lse"}:
            assert actual[name].shape == expected[name].shape
            size = np.linalg.norm(expected[name])
            if name == "sinks":  # whose few sums may cancel by chance
                size = max(size, np.linalg.norm(expected["sink_terms"]))
            # Where every row sees one key, q's and k's are 0 but for float32's rounding.
            allowed = 3 * bound * size if size > 1e-9 else 1e-5 * actual[name].size ** 0.5
            error = np.linalg.norm(f64(actual[name]) - expected[name])
            assert error <= allowed, f"{name}'s gradient is off by {error:.3g}, of {size:.3g}"
        return actual
