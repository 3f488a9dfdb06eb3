"""The GGUF keys that most architectures share, each under the architecture's name."""

import dataclasses
from typing import Any

import numpy as np

from jaxkernels.models import _config
from jaxkernels.models._config import Config
from jaxkernels.models._formats.settings import Settings
from jaxkernels.models._formats.tensor import Tensor

# Keys that say nothing about the computation, or that only some scalings read.
_HARMLESS = (
    *("vocab_size", "tensor_data_layout", "use_parallel_residual", "rope.scaling.finetuned"),
    *("rope.scaling.original_context_length", "rope.scaling.yarn_beta_fast"),
    "rope.scaling.yarn_beta_slow",
)
# Any other key that the family did not read is refused, unless it has one of these values.
_NEUTRAL = {
    "attention.causal": (True,),
    "attention.sliding_window": (0,),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "pooling_type": (0,),
    "rope.scaling.attn_factor": (1,),
}


def read_config(settings: Settings, tensors: dict[str, Tensor], own_rope: bool = False) -> Config:
    """The sizes, the biases, and RoPE's scaling unless the family reads its own."""
    if "token_embd.weight" not in tensors:
        raise ValueError(f"{settings.origin}: tensor token_embd.weight is missing")
    features = settings.positive("embedding_length", int, limit=_config.MAX_WIDTH)
    num_heads = settings.positive("attention.head_count", int, limit=_config.MAX_HEADS)
    head_dim = settings.positive(
        "attention.key_length", int, max(features // num_heads, 1), limit=_config.MAX_HEAD_DIM
    )
    settings.only("attention.value_length", head_dim)
    if "rope.dimension_count" in settings.unread():
        settings.only("rope.dimension_count", head_dim)
    max_positions = settings.positive("context_length", int)
    base = settings.positive("rope.freq_base", float, 10000.0)
    scaling = {} if own_rope else _rope_scaling(settings, max_positions)
    frequencies = None
    if "rope_freqs.weight" in tensors:  # Llama 3's scaling, as a divisor for each frequency
        pairs = head_dim // 2
        factors = take_factors(settings, tensors, "rope_freqs.weight", pairs)
        frequencies = tuple((base ** (-np.arange(pairs) / pairs) / factors).tolist())
    return Config(
        vocab_size=tensors["token_embd.weight"].shape[0],
        features=features,
        hidden_features=settings.positive("feed_forward_length", int, limit=_config.MAX_WIDTH),
        num_layers=settings.positive("block_count", int, limit=_config.MAX_LAYERS),
        num_heads=num_heads,
        num_kv_heads=settings.positive(
            "attention.head_count_kv", int, num_heads, limit=_config.MAX_HEADS
        ),
        head_dim=head_dim,
        max_positions=max_positions,
        eps=settings.positive("attention.layer_norm_rms_epsilon", float),
        qkv_bias="blk.0.attn_q.bias" in tensors,
        out_bias="blk.0.attn_output.bias" in tensors,
        mlp_bias="blk.0.ffn_up.bias" in tensors,
        tied_embeddings="output.weight" not in tensors,
        rope_base=base,
        rope_scaling=tuple(sorted(scaling.items())),
        rope_frequencies=frequencies,
    )


def without_mtp_layers(settings: Settings, tensors: dict[str, Tensor], config: Config) -> Config:
    """A file's last layers may be for multi-token prediction. Their tensors are removed."""
    if not settings.get("nextn_predict_layers", int, 0):
        return config
    count = config.num_layers - settings.positive(
        "nextn_predict_layers", int, limit=config.num_layers - 1
    )
    starts = tuple(f"blk.{layer}." for layer in range(count, config.num_layers))
    for name in [name for name in tensors if name.startswith(starts)]:
        del tensors[name]
    return dataclasses.replace(config, num_layers=count)


def read_windows(
    settings: Settings, config: Config, global_every: int = 0
) -> tuple[int | None, ...] | None:
    """A window of 0 is none. The pattern is a period, or says of each layer whether it slides."""
    pattern, layers = "attention.sliding_window_pattern", config.num_layers
    if isinstance(settings.values.get(pattern), list):
        slides = settings.get(pattern, list)
        if len(slides) != layers:
            raise ValueError(f"{settings.name(pattern)} must have {layers} entries, one a layer")
    else:
        period = settings.get(pattern, int, global_every)
        slides = [not period or (layer + 1) % period for layer in range(layers)]
    if not settings.get("attention.sliding_window", int, 0) or not any(slides):
        return None
    window = settings.positive("attention.sliding_window", int)
    return tuple(window if slide else None for slide in slides)


def take_factors(
    settings: Settings, tensors: dict[str, Tensor], name: str, count: int
) -> np.ndarray:
    """Removes a tensor of RoPE's factors, which is a setting and not a parameter."""
    tensor = tensors.pop(name, None)
    if tensor and (tensor.dtype, tensor.shape) == (np.float32, (count,)):
        factors = tensor.read()
        if np.all(factors > 0):
            return factors
    raise ValueError(f"{settings.origin}: tensor {name} must hold {count} positive F32 factors")


def refuse_unread(settings: Settings) -> None:
    settings.ignore(*_HARMLESS)
    for key in settings.unread():
        settings.only(key, *_NEUTRAL.get(key, ()))


def _rope_scaling(settings: Settings, max_positions: int) -> dict[str, Any]:
    """As in llama.cpp, a factor with no type is linear, and a factor of 0 is none."""
    key = "rope.scaling."
    settings.only(key + "type", "none", "linear", "yarn")
    kind = settings.get(key + "type", str, "linear")
    factor = settings.get(key + "factor", float, settings.get("rope.scale_linear", float, 0))
    if kind == "none" or factor in (0, 1):
        return {}
    scaling = {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        original = settings.positive(key + "original_context_length", int, max_positions)
        scaling["original_max_position_embeddings"] = original
        for beta in ("beta_fast", "beta_slow"):
            if value := settings.positive(f"{key}yarn_{beta}", float, None):
                scaling[beta] = value
        multiplier = settings.positive(key + "attn_factor", float, 1.0)
        # The converter writes `attn_factor` here, or `attention_factor`, which replaces YaRN's
        # factor instead of multiplying it. Only a value below 1 is surely the first.
        if (stored := settings.positive(key + "yarn_attn_factor", float, None)) is not None:
            if stored >= 1:
                settings.only(key + "yarn_attn_factor")
            multiplier *= stored
        if multiplier != 1:
            scaling["attn_factor"] = multiplier
    return scaling
