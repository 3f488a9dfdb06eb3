"""Checkpoints as transformers saves them: `config.json` and safetensors."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from jaxkernels.models import _source
from jaxkernels.models._checkpoint import Checkpoint, Tensor, match_tensors
from jaxkernels.models._config import ARCHITECTURES, Config, Settings

_DTYPES = {"F32": jnp.float32, "BF16": jnp.bfloat16, "F16": jnp.float16}

# Settings that would change the result, and the values at which they do not.
_FIXED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_dropout": (0,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "quantization_config": (),
    "dual_chunk_attention_config": (),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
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


def open_checkpoint(source: _source.Source) -> Checkpoint:
    # The settings come first, so that an unsupported model is refused before its download.
    config = read_config(_source.folder(source, ["config.json", "generation_config.json"]))
    folder = _source.folder(source, ["model*.safetensors", "model.safetensors.index.json"])
    stored: dict[str, Tensor] = {}
    dtypes = {}
    for path in _weight_files(folder):
        try:
            file = safetensors.safe_open(path, framework="numpy")
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path}: truncated or corrupt safetensors file ({error})") from None
        for name in file.keys():  # noqa: SIM118
            if name.endswith("rotary_emb.inv_freq"):
                continue
            view = file.get_slice(name)
            if view.get_dtype() not in _DTYPES:
                raise ValueError(f"{path}: tensor {name} has unsupported type {view.get_dtype()}")
            dtypes[name] = _DTYPES[view.get_dtype()]
            stored[name] = Tensor(tuple(view.get_shape()), functools.partial(file.get_tensor, name))
    if config.tied_embeddings and "lm_head.weight" in stored:
        # Usually a copy. As in transformers, a head that differs is kept in spite of the setting.
        head, embedding = stored["lm_head.weight"], stored.get("model.embed_tokens.weight")
        if embedding is None or np.array_equal(head.read(), embedding.read()):
            del stored["lm_head.weight"]
        else:
            config = dataclasses.replace(config, tied_embeddings=False)
    tensors = match_tensors(config, stored, folder)
    return Checkpoint(config, tensors, np.dtype(dtypes["model.layers.0.mlp.down_proj.weight"]))


def _weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.is_file():
        return [single]
    if not index.is_file():
        raise FileNotFoundError(
            f"{folder}: model.safetensors is missing (pickled weights are never read)"
        )
    names = set(
        map(str, Settings(_source.read_json(index), index).get("weight_map", dict).values())
    )
    for name in sorted(names):
        if Path(name).name != name:
            raise ValueError(f"{index}: the shard {name} lies outside the model's folder")
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{folder}: the shard {name} is missing")
    return [folder / name for name in sorted(names)]


def read_config(folder: Path) -> Config:
    """Defaults are those of transformers' configuration classes."""
    settings, generation = (
        Settings(_source.read_json(folder / name, optional=optional), folder / name)
        for name, optional in (("config.json", False), ("generation_config.json", True))
    )
    kind = settings.get("model_type", str)
    settings.only("model_type", *ARCHITECTURES)
    for key, values in _FIXED.items():
        settings.only(key, *values)
    if kind != "llama":
        settings.only("mlp_bias", False)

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

    base = rope.positive("rope_theta", float, settings.positive("rope_theta", float, 10000.0))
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
