"""The norms, activations and rotations in float64 NumPy, written from their definitions."""

import numpy as np

from tests.support import f64


def rms_norm(x, weight=None, eps=1e-6, weight_offset=0.0):
    x = f64(x)
    y = x / np.sqrt(np.mean(x**2, -1, keepdims=True) + eps)
    return y if weight is None else y * (f64(weight) + weight_offset)


def rms_norm_grads(y_grad, x, weight=None, eps=1e-6, weight_offset=0.0):
    x, y_grad = f64(x), f64(y_grad)
    g = y_grad if weight is None else y_grad * (f64(weight) + weight_offset)
    square = np.mean(x**2, -1, keepdims=True) + eps
    x_grad = g * square**-0.5 - x * np.mean(g * x, -1, keepdims=True) * square**-1.5
    return x_grad, (y_grad * x * square**-0.5).reshape(-1, x.shape[-1]).sum(0)


def activate(gate, up, activation):
    """Of float64 or complex128. `activation` is as `linear` takes it."""
    if activation == "geglu":
        return gate * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) / 2 * up
    if activation == "swiglu":
        return gate * (1 + np.tanh(gate / 2)) / 2 * up
    limit = np.inf if activation.limit is None else activation.limit
    gate = np.where(gate.real > limit, limit, gate)
    up = np.where(abs(up.real) > limit, np.copysign(limit, up.real), up)
    return gate * (1 + np.tanh(activation.alpha * gate / 2)) / 2 * (up + activation.up_offset)


def rounded_sum(x, residual):
    return (x.astype(np.float32) + residual.astype(np.float32)).astype(x.dtype)


def mrope_axis(j, section, interleaved):
    t, h, w = section
    if interleaved:
        return 1 if j % 3 == 1 and j < 3 * h else 2 if j % 3 == 2 and j < 3 * w else 0
    return 0 if j < t else 1 if j < t + h else 2


def rope(
    x,
    positions,
    table,
    interleaved=False,
    rotary_last=False,
    inverse=False,
    mrope_section=None,
    mrope_interleaved=False,
):
    table, out = np.asarray(table), f64(x).copy()
    if not np.iscomplexobj(table):
        cos, sin = np.split(f64(table), 2, axis=1)
        table = cos + 1j * sin
    rows, half = table.shape
    start = x.shape[-1] - 2 * half if rotary_last else 0
    for j in range(half):
        p = np.asarray(positions)
        if mrope_section:
            p = p[mrope_axis(j, mrope_section, mrope_interleaved)]
        turn = np.where((p >= 0) & (p < rows), table[p.clip(0, rows - 1), j], np.nan)[..., None]
        a, b = (start + 2 * j, start + 2 * j + 1) if interleaved else (start + j, start + half + j)
        z = (out[..., a] + 1j * out[..., b]) * (turn.conj() if inverse else turn)
        out[..., a], out[..., b] = z.real, z.imag
    return out
