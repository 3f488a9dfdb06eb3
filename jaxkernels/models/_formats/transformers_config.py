"""transformers' `config.json`, in its old and new spellings."""

import dataclasses
import warnings
from pathlib import Path
from typing import Any

from jaxkernels.models._config import ARCHITECTURES, Config
from jaxkernels.models._formats import source as _source
from jaxkernels.models._formats.settings import Settings

# Settings that would change the result, and the values at which they do not.
_FIXED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_dropout": (0,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "is_encoder_decoder": (False,),
    "add_cross_attention": (False,),
    "use_mrope": (False,),
    "use_qk_norm": (False,),
    "pruned_heads": ({},),
    **dict.fromkeys(("num_experts", "num_local_experts", "num_experts_per_tok"), (0,)),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling"), (1,)),
    **dict.fromkeys(("attention_multiplier", "query_pre_attn_scalar", "clip_qkv"), ()),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping"), ()),
    **dict.fromkeys(("quantization_config", "quantization", "compression_config"), ()),
    **dict.fromkeys(("dual_chunk_attention_config", "attention_chunk_size", "no_rope_layers"), ()),
}
# Keys that are read below, and those that say nothing about the computation.
_KNOWN = {
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "max_position_embeddings"),
    *("rms_norm_eps", "attention_bias", "mlp_bias", "tie_word_embeddings", "layer_types"),
    *("use_sliding_window", "sliding_window", "max_window_layers", "auto_map"),
    *("rope_theta", "rope_scaling", "rope_parameters", "original_max_position_embeddings"),
    *("architectures", "dtype", "torch_dtype", "initializer_range", "pretraining_tp", "use_cache"),
    *("is_llama_config", "transformers.js_config", "unsloth_fixed", "attn_implementation"),
    *("return_dict", "output_attentions", "output_hidden_states", "chunk_size_feed_forward"),
    *("id2label", "label2id", "gradient_checkpointing"),
}

_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "longrope": ("factor", "attention_factor", "short_factor", "long_factor"),
    "yarn": (
        *("factor", "attention_factor", "beta_fast", "beta_slow"),
        *("mscale", "mscale_all_dim", "truncate"),
    ),
}
_ORIGINAL_LENGTH = "original_max_position_embeddings"


def read_config(folder: Path) -> Config:
    """Defaults are those of transformers' configuration classes."""
    settings, generation = (
        Settings(_source.read_json(folder / name, optional=optional), folder / name)
        for name, optional in (("config.json", False), ("generation_config.json", True))
    )
    kind = settings.get("model_type", str)
    settings.only("model_type", *ARCHITECTURES)
    _refuse_the_unimplemented(settings)
    if kind != "llama":
        settings.only("mlp_bias", False)
    elif "eos_token_id" not in settings.nulls:
        settings.values.setdefault("eos_token_id", 2)

    features = settings.positive("hidden_size", int)
    num_heads = settings.positive("num_attention_heads", int)
    attention_bias = kind != "qwen2" and settings.get("attention_bias", bool, False)
    config = Config(
        vocab_size=settings.positive("vocab_size", int),
        features=features,
        hidden_features=settings.positive("intermediate_size", int),
        num_layers=settings.positive("num_hidden_layers", int),
        num_heads=num_heads,
        num_kv_heads=settings.positive("num_key_value_heads", int, num_heads),
        head_dim=settings.positive(
            "head_dim", int, 128 if kind == "qwen3" else features // num_heads
        ),
        max_positions=settings.positive(
            "max_position_embeddings", int, 2048 if kind == "llama" else 32768
        ),
        eps=settings.positive("rms_norm_eps", float, 1e-6),
        qk_norm=kind == "qwen3",
        qkv_bias=attention_bias or kind == "qwen2",
        out_bias=attention_bias,
        mlp_bias=settings.get("mlp_bias", bool, False),
        tied_embeddings=settings.get("tie_word_embeddings", bool, False),
        windows=_windows(settings),
        stop_ids=generation.ids("eos_token_id") or settings.ids("eos_token_id"),
    )
    return _with_rope(config, settings)


def _refuse_the_unimplemented(settings: Settings) -> None:
    for key, values in _FIXED.items():
        settings.only(key, *values)
    if "AutoModelForCausalLM" in settings.get("auto_map", dict, {}):  # The model has its own code.
        settings.only("auto_map")
    # Tools leave all kinds of notes here, so a key that nobody reads is no reason to stop.
    unknown = [
        key
        for key in sorted(settings.values.keys() - _FIXED.keys() - _KNOWN)
        if not key.startswith("_") and not key.endswith(("_token_id", "_version"))
    ]
    if unknown:
        warnings.warn(
            f"{settings.origin}: unknown settings have no effect: {', '.join(unknown)}",
            stacklevel=6,
        )


def _windows(settings: Settings) -> tuple[int | None, ...] | None:
    window = None
    if settings.values["model_type"] == "llama":
        settings.only("sliding_window")
    elif settings.get("use_sliding_window", bool, False):
        window = settings.positive(
            "sliding_window", int, None if "sliding_window" in settings.nulls else 4096
        )

    num_layers = settings.get("num_hidden_layers", int)
    kinds = settings.get("layer_types", list, None)
    if kinds is None:
        if window is None:
            return None
        first = settings.get("max_window_layers", int, 28)
        kinds = ["sliding_attention" if i >= first else "full_attention" for i in range(num_layers)]
    supported = ["full_attention"] + ["sliding_attention"] * (window is not None)
    if len(kinds) != num_layers or any(kind not in supported for kind in kinds):
        raise ValueError(
            f"{settings.origin}: layer_types must hold one of {supported} for each of the "
            f"{num_layers} layers, got {kinds!r:.80}"
        )
    if "sliding_attention" not in kinds:
        return None
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def _with_rope(config: Config, settings: Settings) -> Config:
    """Before version 5, transformers wrote `rope_theta` and `rope_scaling`."""
    name = "rope_scaling" if settings.values.get("rope_scaling") else "rope_parameters"
    rope = Settings(settings.get(name, dict, {}), f"{settings.origin}: {name}")
    kind_key = "rope_type" if "rope_type" in rope.values else "type"
    rope.only(kind_key, *_ROPE_KEYS)
    kind = rope.get(kind_key, str, "default")
    rope.only("partial_rotary_factor", 1)
    general = {"rope_type", "type", "rope_theta", "partial_rotary_factor", _ORIGINAL_LENGTH}
    for key in sorted(rope.values.keys() - general - set(_ROPE_KEYS[kind])):
        rope.only(key)

    # Model cards say to add `rope_scaling`, and a new file's base then lies in `rope_parameters`.
    base = 10000.0
    for place in (Settings(settings.get("rope_parameters", dict, {}), rope.origin), settings, rope):
        base = place.positive("rope_theta", float, base)
    if kind == "default":
        return dataclasses.replace(config, rope_base=base)
    length = config.max_positions
    original = settings.positive(
        _ORIGINAL_LENGTH, int, rope.positive(_ORIGINAL_LENGTH, int, length)
    )
    scaling: dict[str, Any] = {"rope_type": kind}
    if kind != "linear":
        scaling[_ORIGINAL_LENGTH] = length if kind == "dynamic" else original
    if kind in ("yarn", "longrope"):
        scaling["factor"] = length / original
    for key in rope.values.keys() & _ROPE_KEYS[kind]:
        if key.startswith(("short", "long")):
            scaling[key] = tuple(rope.get(key, list))
        else:
            scaling[key] = rope.get(key, bool if key == "truncate" else float)
    if kind == "longrope":
        # One table cannot switch factors with the length of the text, as transformers does.
        # It holds the short ones unless `load` is asked for more positions.
        length = original
    return dataclasses.replace(
        config, rope_base=base, rope_scaling=tuple(sorted(scaling.items())), max_positions=length
    )
