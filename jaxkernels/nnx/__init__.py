"""Flax NNX layers over the kernels.

`dtype`, `param_dtype`, `kernel_init`, `bias_init` and `rngs` mean what they do in Flax. For tensor
parallelism, `shard_axis` names the mesh axis that splits a layer's weights, and `shards` is its
size.
"""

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
