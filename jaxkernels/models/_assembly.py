"""The parts of a `Decoder` that its family's blueprint decides."""

from typing import Any

from jaxkernels._core import Checker, Implementation
from jaxkernels._core.exactness import checked_exact, refuse
from jaxkernels.models._config import Config
from jaxkernels.models._families import blueprint_of
from jaxkernels.models._families.family import Blueprint, Layer
from jaxkernels.nnx import DecoderBlock, RopeTable, RotaryEmbedding
from jaxkernels.ops.attention.shared import check_exact_heads


def decoder_block(
    config: Config, blueprint: Blueprint, layer: Layer, **options: Any
) -> DecoderBlock:
    for name in ("experts", "latent", "delta_net"):
        if items := getattr(layer, name):
            options[name] = dict(items)
    if not (layer.latent or layer.delta_net):  # It has `Attention`.
        for name in ("num_kv_heads", "head_dim", "qk_norm", "qkv_bias", "out_bias"):
            options[name] = getattr(config, name)
        for name in ("window", "scale", "softcap", "use_sinks", "output_gate"):
            options[name] = getattr(layer, name)
    return DecoderBlock(
        config.features,
        layer.hidden_features or config.hidden_features,
        config.num_heads,
        epsilon=blueprint.eps or config.eps,
        mlp_bias=config.mlp_bias,
        activation=layer.activation,
        norm_offset=layer.norm_offset,
        post_norms=layer.post_norms,
        **options,
    )


def set_ropes(model: Any, blueprint: Blueprint) -> list[RopeTable]:
    """Gives a `Decoder` its RoPE tables, each as an attribute, and returns them."""
    for name, rope in blueprint.ropes.items():
        embedding = RotaryEmbedding(
            rope.rotary_dim,
            model.config.max_positions,
            base=rope.base,
            scaling=dict(rope.scaling),
            frequencies=rope.frequencies,
            interleaved=rope.interleaved,
        )
        setattr(model, name, embedding)
    if len(blueprint.ropes) > 1:
        model.layer_ropes = tuple(layer.rope for layer in blueprint.layers)
    return [getattr(model, name).table for name in blueprint.ropes]


def checked_exactness(
    check: Checker,
    exact: Any,
    config: Config,
    dtype: Any,
    shards: int,
    implementation: Implementation,
) -> bool:
    """`exact` as a bool. It is refused for a model whose log-probs could not be kept exact."""
    if not checked_exact(check, exact, implementation, dtype)["exact"]:
        return False
    if shards > 1:
        refuse(check, "tensor parallelism; to use the mesh for data, load with shard_axis=False")
    for layer in blueprint_of(config).layers:
        if layer.latent:
            refuse(check, "latent attention")
        if layer.delta_net or layer.output_gate:
            refuse(check, "recurrent layers, or the gated attention between them")
    check_exact_heads(check, config.head_dim)
    return True
