"""Flax NNX layers over the kernels."""

from jaxkernels._extras import require as _require

_require("jaxkernels.nnx", "flax", "flax.nnx")

from jaxkernels.nnx._attention import Attention  # noqa: E402
from jaxkernels.nnx._decoder import DecoderBlock  # noqa: E402
from jaxkernels.nnx._delta_net import GatedDeltaNet  # noqa: E402
from jaxkernels.nnx._experts import Experts  # noqa: E402
from jaxkernels.nnx._feed_forward import FeedForward  # noqa: E402
from jaxkernels.nnx._latent_attention import LatentAttention  # noqa: E402
from jaxkernels.nnx._layers import Linear, RMSNorm, RotaryEmbedding  # noqa: E402
from jaxkernels.nnx._variables import (  # noqa: E402
    ChoiceBias,
    PagedCache,
    QuantizedWeight,
    RecurrentState,
    RopeTable,
)

__all__ = [
    "Attention",
    "ChoiceBias",
    "DecoderBlock",
    "Experts",
    "FeedForward",
    "GatedDeltaNet",
    "LatentAttention",
    "Linear",
    "PagedCache",
    "QuantizedWeight",
    "RMSNorm",
    "RecurrentState",
    "RopeTable",
    "RotaryEmbedding",
]
