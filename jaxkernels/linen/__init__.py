"""Flax Linen layers over the kernels."""

from jaxkernels._extras import require as _require

_require("jaxkernels.linen", "flax", "flax.linen")

from jaxkernels.linen._layers import Attention, RMSNorm, RotaryEmbedding  # noqa: E402

__all__ = ["Attention", "RMSNorm", "RotaryEmbedding"]
