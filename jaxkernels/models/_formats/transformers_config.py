"""The keys of transformers' `config.json` that most models share, in old and new spellings."""

from collections.abc import Callable
from typing import Any

import numpy as np

import jaxkernels as jk
from jaxkernels.models import _config
from jaxkernels.models._config import Config
from jaxkernels.models._formats.settings import Settings

_QUANTIZATION = ("quantization_config", "quantization", "compression_config")
# Settings that would change the result unless a family reads them, and where they would not.
_FIXED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "is_encoder_decoder": (False,),
    "add_cross_attention": (False,),
    "use_mrope": (False,),
    "use_qk_norm": (False,),
    "pruned_heads": ({},),
    **dict.fromkeys(("attention_bias", "mlp_bias", "lm_head_bias"), (False,)),
    **dict.fromkeys(("num_experts", "num_local_experts", "num_experts_per_tok"), (0,)),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling"), (1,)),
    **dict.fromkeys(("attention_multiplier", "query_pre_attn_scalar", "clip_qkv"), ()),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "sliding_window"), ()),
    **dict.fromkeys(("dual_chunk_attention_config", "attention_chunk_size", "no_rope_layers"), ()),
    **dict.fromkeys(_QUANTIZATION, ()),
}
_DROPOUTS = ("attention_dropout", "resid_pdrop", "embd_pdrop")
_ORIGINAL_LENGTH = "original_max_position_embeddings"
# Keys that say nothing about the computation, or only together with another.
_HARMLESS = (
    *("architectures", "dtype", "torch_dtype", "initializer_range", "pretraining_tp", "use_cache"),
    *("is_llama_config", "transformers.js_config", "unsloth_fixed", "attn_implementation"),
    *("return_dict", "output_attentions", "output_hidden_states", "chunk_size_feed_forward"),
    *("id2label", "label2id", "gradient_checkpointing", "cache_implementation", "model_type"),
    *("use_sliding_window", "max_window_layers", "transformers_weights", _ORIGINAL_LENGTH),
)

_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "longrope": ("factor", "attention_factor", "short_factor", "long_factor"),
    "yarn": (
        *("factor", "attention_factor", "attn_factor", "beta_fast", "beta_slow"),
        *("mscale", "mscale_all_dim", "truncate"),
    ),
}


def read_config(settings: Settings, rope: Settings | None = None) -> Config:
    """The sizes and RoPE. Defaults that the family has not set are those of most models."""
    features = settings.positive("hidden_size", int, limit=_config.MAX_WIDTH)
    num_heads = settings.positive("num_attention_heads", int, limit=_config.MAX_HEADS)
    base, scaling = read_rope(settings, rope or rope_section(settings))
    max_positions = _length(settings)
    if ("rope_type", "longrope") in scaling:
        # One table cannot switch factors with the length of the text, as transformers does.
        # It holds the short ones unless `load` is asked for more positions.
        max_positions = dict(scaling)[_ORIGINAL_LENGTH]
    return Config(
        vocab_size=settings.positive("vocab_size", int, limit=_config.MAX_VOCAB_SIZE),
        features=features,
        hidden_features=settings.positive("intermediate_size", int, limit=_config.MAX_WIDTH),
        num_layers=settings.positive("num_hidden_layers", int, limit=_config.MAX_LAYERS),
        num_heads=num_heads,
        num_kv_heads=settings.positive(
            "num_key_value_heads", int, num_heads, limit=_config.MAX_HEADS
        ),
        head_dim=settings.positive(
            "head_dim", int, max(features // num_heads, 1), limit=_config.MAX_HEAD_DIM
        ),
        max_positions=max_positions,
        eps=settings.positive("rms_norm_eps", float, 1e-6),
        tied_embeddings=settings.get("tie_word_embeddings", bool, False),
        rope_base=base,
        rope_scaling=scaling,
        stop_ids=settings.ids("eos_token_id"),
    )


def _length(settings: Settings) -> int:
    """`load` applies the limit on positions, since its caller may ask for fewer."""
    return settings.positive("max_position_embeddings", int, 2048, limit=2**63)


def read_attention_biases(settings: Settings, default: bool = False) -> dict[str, Any]:
    """The two fields of `Config` that `attention_bias` sets."""
    return dict.fromkeys(("qkv_bias", "out_bias"), settings.get("attention_bias", bool, default))


def read_rotary_fraction(settings: Settings, rope: Settings, default: float) -> float:
    """The part of a head that RoPE rotates, which transformers 4 and 5 keep in different places."""
    fraction = settings.positive("partial_rotary_factor", float, default, limit=1)
    return rope.positive("partial_rotary_factor", float, fraction, limit=1)


def read_windows(
    settings: Settings,
    window: int | None,
    num_layers: int,
    slides: Callable[[int], bool] = lambda layer: True,
) -> tuple[int | None, ...] | None:
    """Each layer's window: by `layer_types` if that is given, and otherwise by `slides`."""
    supported = ["full_attention"] + ["sliding_attention"] * (window is not None)
    default = [supported[-1 if slides(layer) else 0] for layer in range(num_layers)]
    kinds = settings.get("layer_types", list, default)
    if len(kinds) != num_layers or any(kind not in supported for kind in kinds):
        raise ValueError(
            f"{settings.name('layer_types')} must hold one of {supported} for each of the "
            f"{num_layers} layers, got {kinds!r:.80}"
        )
    if "sliding_attention" not in kinds:
        return None
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def rope_section(settings: Settings) -> Settings:
    """Before version 5, transformers wrote `rope_theta` and `rope_scaling`."""
    new, old = settings.section("rope_parameters"), settings.section("rope_scaling")
    rope = old if old.values else new
    # Model cards say to add `rope_scaling`, and a new file's base then lies in `rope_parameters`.
    base = 10000.0
    for place in (new, settings, rope):
        base = place.positive("rope_theta", float, base)
    kept = {key: new.values[key] for key in new.values.keys() & {"partial_rotary_factor"}}
    rope.values = kept | rope.values | {"rope_theta": base}
    return rope


def read_rope(settings: Settings, rope: Settings) -> tuple[float, tuple[tuple[str, Any], ...]]:
    """The base, and the items of `rope_table`'s `scaling`."""
    kind_key = "rope_type" if "rope_type" in rope.values else "type"
    rope.only(kind_key, *_ROPE_KEYS)
    kind = rope.get(kind_key, str, "default")
    base = rope.positive("rope_theta", float, 10000.0)

    scaling: dict[str, Any] = {} if kind == "default" else {"rope_type": kind}
    length = _length(settings)
    if kind == "dynamic":
        scaling[_ORIGINAL_LENGTH] = length
    elif kind in ("llama3", "yarn", "longrope"):
        original = length
        for place in (rope, settings):
            if _ORIGINAL_LENGTH in place.values:
                original = place.positive(_ORIGINAL_LENGTH, int, limit=_config.MAX_POSITIONS)
        scaling[_ORIGINAL_LENGTH] = original
        if kind != "llama3":
            scaling["factor"] = length / original
    for key in rope.values.keys() & _ROPE_KEYS[kind]:
        if key.startswith(("short", "long")):
            scaling[key] = rope.factors(key)
        else:
            scaling[key] = rope.get(key, bool if key == "truncate" else float)
    rope.ignore("type", _ORIGINAL_LENGTH)
    _report(rope)
    return base, tuple(sorted(scaling.items()))


def write_config(
    config: Config, architecture: str, rotary_dim: int | None = None
) -> dict[str, Any]:
    """The inverse of `read_config`, in the spelling that transformers 4 and 5 both read."""
    scaling, length = dict(config.rope_scaling), config.max_positions
    pairs = (rotary_dim or config.head_dim) // 2
    if config.rope_frequencies:  # LongRoPE's factors can give any.
        table: Any = dict(
            base=config.rope_base, scaling=scaling, frequencies=config.rope_frequencies
        )
        cos, sin = np.asarray(jk.rope_table(2 * pairs, 2, **table), np.float64)[1].reshape(2, pairs)
        factors = (config.rope_base ** (-np.arange(pairs) / pairs) / np.arctan2(sin, cos)).tolist()
        scaling = {"rope_type": "longrope", "short_factor": factors, "long_factor": factors}
        scaling |= {"factor": 1.0, "attention_factor": round(float(np.hypot(cos, sin)[0]), 6)}
        scaling[_ORIGINAL_LENGTH] = length
    elif "attn_factor" in scaling:  # which transformers does not know
        scaling["attention_factor"] = float(jk.rope_table(2, 1, scaling=scaling)[0, 0])
        del scaling["attn_factor"]
    if scaling.get("rope_type") == "dynamic":
        length = scaling.pop(_ORIGINAL_LENGTH)
    elif scaling.get("rope_type") == "longrope":
        length = round(scaling[_ORIGINAL_LENGTH] * scaling.get("factor", 1))
    scaling = {key: list(v) if isinstance(v, tuple) else v for key, v in scaling.items()}
    return {
        "architectures": [architecture],
        "vocab_size": config.vocab_size,
        "hidden_size": config.features,
        "intermediate_size": config.hidden_features,
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": config.num_heads,
        "num_key_value_heads": config.num_kv_heads,
        "head_dim": config.head_dim,
        "max_position_embeddings": length,
        "rms_norm_eps": config.eps,
        "tie_word_embeddings": config.tied_embeddings,
        "rope_theta": config.rope_base,
        "rope_scaling": scaling or None,
        "eos_token_id": list(config.stop_ids) or None,
        # A family's defaults for these may be wrong, or outside the vocabulary.
        "bos_token_id": None,
        "pad_token_id": None,
    }


def write_windows(config: Config, by_layer: bool = True) -> dict[str, Any]:
    """The inverse of `read_windows`. Layers that are all alike are listed only if `by_layer`."""
    windows = config.windows or [None] * config.num_layers
    kinds = ["sliding_attention" if window else "full_attention" for window in windows]
    listed = {"layer_types": kinds} if by_layer or len(set(kinds)) > 1 else {}
    return {"sliding_window": next(filter(None, windows), None), **listed}


def text_section(settings: Settings, model_type: str, ties: bool) -> Settings:
    """The language model's part of a vision model's settings."""
    refuse_own_code(settings)
    for key in set(_QUANTIZATION).intersection(settings.unread()):
        settings.only(key)
    text = settings.section("text_config")
    text.only("model_type", model_type)
    text.values["tie_word_embeddings"] = settings.get("tie_word_embeddings", bool, ties)
    if ends := settings.ids("eos_token_id"):
        text.values["eos_token_id"] = list(ends)
    return text


def refuse_own_code(settings: Settings) -> None:
    if "AutoModelForCausalLM" in settings.get("auto_map", dict, {}):
        settings.only("auto_map")


def warn_of_dropout(settings: Settings, *keys: str) -> None:
    if dropouts := [key for key in keys if settings.get(key, float, 0)]:
        settings.warnings.append(
            f"{settings.name(', '.join(dropouts))} has no effect: there is no dropout here, in "
            "training either"
        )


def report_unread(settings: Settings) -> None:
    """Refuses, or warns of, each setting that the family has not read."""
    if "auto_map" in settings.unread():
        refuse_own_code(settings)
    warn_of_dropout(settings, *_DROPOUTS)
    settings.ignore(*_HARMLESS)
    _report(settings)


def _report(settings: Settings) -> None:
    for key in settings.unread():
        if key in _FIXED:
            settings.only(key, *_FIXED[key])
    # Tools leave all kinds of notes here, so a key that nobody reads is no reason to stop.
    unknown = [
        settings.path(key)
        for key in settings.unread()
        if not key.startswith("_") and not key.endswith(("_token_id", "_version"))
    ]
    if unknown:
        settings.warnings.append(
            f"{settings.origin}: unknown settings have no effect: {', '.join(unknown):.500}"
        )
