"""The recurrent ops in float64 NumPy, token by token, for one sequence."""

import numpy as np

from tests.support import f64


def is_new(ids, t):
    return ids is not None and t > 0 and ids[t] != ids[t - 1]


def convolution(x, weight, bias, has_silu, ids=None, y_grad=None):
    """The result; or with `y_grad`, the gradients of `x`, `weight` and `bias`."""
    x, weight, taps = f64(x), f64(weight), weight.shape[1]
    z, pairs, start = np.zeros_like(x) + (0 if bias is None else f64(bias)), [], 0
    for t in range(len(x)):
        start = t if is_new(ids, t) else start
        pairs += [(t, s, taps - 1 - (t - s)) for s in range(max(start, t - taps + 1), t + 1)]
    for t, s, j in pairs:
        z[t] += weight[:, j] * x[s]
    sigmoid = 1 / (1 + np.exp(-z))
    if y_grad is None:
        return z * sigmoid if has_silu else z
    z_grad = f64(y_grad) * (sigmoid + z * sigmoid * (1 - sigmoid) if has_silu else 1)
    x_grad, weight_grad = np.zeros_like(x), np.zeros_like(weight)
    for t, s, j in pairs:
        x_grad[s] += weight[:, j] * z_grad[t]
        weight_grad[:, j] += x[s] * z_grad[t]
    return x_grad, weight_grad, z_grad.sum(0)


def delta_rule(inputs, normalizes, ids=None, state=None, cotangents=None):
    """The result and the last state. With their cotangents, also the gradients of all six."""
    raw_q, raw_k, v, g, beta = map(f64, inputs)
    (tokens, heads, value_dim), (_, key_heads, key_dim) = v.shape, raw_q.shape
    norms = [np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) ** normalizes for x in (raw_q, raw_k)]
    q, k = (
        np.repeat(x / n, heads // key_heads, 1) for x, n in zip((raw_q, raw_k), norms, strict=True)
    )
    state = np.zeros((heads, key_dim, value_dim)) if state is None else f64(state)
    scale, out, history = key_dim**-0.5, np.zeros_like(v), []
    decay = [(not is_new(ids, t)) * np.exp(g[t])[:, None, None] for t in range(tokens)]
    for t in range(tokens):
        decayed = state * decay[t]
        error = v[t] - np.einsum("hkv,hk->hv", decayed, k[t])
        state = decayed + np.einsum("hk,h,hv->hkv", k[t], beta[t], error)
        out[t] = scale * np.einsum("hkv,hk->hv", state, q[t])
        history.append((decayed, error, state))
    if cotangents is None:
        return out, state

    out_grad, grad = map(f64, cotangents)
    dq, dk, dv, dg, dbeta = map(np.zeros_like, (q, k, v, g, beta))
    for t in reversed(range(tokens)):
        decayed, error, after = history[t]
        dq[t] = scale * np.einsum("hkv,hv->hk", after, out_grad[t])
        grad = grad + scale * np.einsum("hk,hv->hkv", q[t], out_grad[t])
        dbeta[t] = np.einsum("hkv,hk,hv->h", grad, k[t], error)
        dv[t] = np.einsum("hkv,hk,h->hv", grad, k[t], beta[t])
        dk[t] = np.einsum("hkv,h,hv->hk", grad, beta[t], error)
        dk[t] -= np.einsum("hkv,hv->hk", decayed, dv[t])
        grad = grad - np.einsum("hk,hv->hkv", k[t], dv[t])
        dg[t], grad = (grad * decayed).sum((1, 2)), grad * decay[t]

    def through_norm(gradient, x, norm):
        gradient = gradient.reshape(tokens, key_heads, -1, key_dim).sum(2)
        return gradient / norm - normalizes * x * (x * gradient).sum(-1, keepdims=True) / norm**3

    dq, dk = map(through_norm, (dq, dk), (raw_q, raw_k), norms)
    return (out, state), (dq, dk, dv, dg, dbeta, grad)
