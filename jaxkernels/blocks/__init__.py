"""The parts of a decoder layer, as pure functions of their weights, for any framework.

`W` is the model's width, and `F` that of its feed-forward network. Wherever a block takes a
projection, that may be an `[out, in]` weight, dense or quantised; a tuple of such weights, whose
results are put side by side; a `Linear`, which adds a bias; or any function of the activations.
"""

import jax

from jaxkernels.blocks._attention import AttentionWeights, Pages, attention_block, self_attention
from jaxkernels.blocks._feed_forward import FeedForwardWeights, feed_forward, gated_mlp
from jaxkernels.blocks._head import classify, predict
from jaxkernels.blocks._projection import Linear
from jaxkernels.blocks._projection import Matrix as Matrix
from jaxkernels.blocks._projection import Projection as Projection
from jaxkernels.blocks._projection import project as project
from jaxkernels.blocks._stream import Hidden as Hidden
from jaxkernels.blocks._stream import Stream
from jaxkernels.blocks._stream import normalize as normalize

__all__ = [
    "AttentionWeights",
    "FeedForwardWeights",
    "Linear",
    "Pages",
    "Stream",
    "attention_block",
    "classify",
    "feed_forward",
    "gated_mlp",
    "predict",
    "self_attention",
]

for _kind in (AttentionWeights, FeedForwardWeights, Linear, Pages, Stream):
    jax.export.register_namedtuple_serialization(
        _kind, serialized_name=f"{__name__}.{_kind.__name__}"
    )
