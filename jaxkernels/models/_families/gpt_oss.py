"""gpt-oss: experts with biases and a clipped SwiGLU, attention sinks, and a window in even layers.

Its files interleave the gate's rows with their partners', and hold dense experts as `[E, in, out]`.
"""

import dataclasses
import re
from typing import Any

import numpy as np

from jaxkernels.models._config import MAX_WIDTH, Config
from jaxkernels.models._families import llama, mixture
from jaxkernels.models._families.family import Blueprint, Family, Stored
from jaxkernels.models._formats import gguf_config, stacks, transformers_config
from jaxkernels.models._formats.settings import Settings
from jaxkernels.models._formats.tensor import Tensor
from jaxkernels.ops.swiglu import SwiGLU

TENSORS = mixture.tensors("mlp.router", "mlp.experts.gate_up_proj", "mlp.experts.down_proj") | {
    "layers.*.attention.sinks": Stored("self_attn.sinks", "attn_sinks.weight"),
    "layers.*.feed_forward_norm": Stored("post_attention_layernorm", "post_attention_norm"),
}
OWN: dict[str, Any] = {"num_experts": 128, "top_k": 4, "swiglu_limit": 7.0, "swiglu_alpha": 1.702}
_YARN = dict(rope_type="yarn", factor=32.0, truncate=False, original_max_position_embeddings=4096)
_EXPERTS = re.compile(r"(.*\.experts\.(gate_up|down)_proj)(|_bias|_blocks|\.weight|\.bias)")


def describe(config: Config, swiglu_limit: float, swiglu_alpha: float, **counts: Any) -> Blueprint:
    plain = llama.describe(config)
    own: dict[str, Any] = dict(
        activation=SwiGLU(swiglu_limit, swiglu_alpha, up_offset=1.0),
        use_sinks=True,
        experts=tuple(sorted(dict(counts, router_bias=True, use_bias=True).items())),
    )
    return dataclasses.replace(plain, layers=[dataclasses.replace(x, **own) for x in plain.layers])


def from_transformers(settings: Settings) -> Config:
    settings.set_defaults(
        head_dim=64,
        num_key_value_heads=8,
        sliding_window=128,
        max_position_embeddings=131072,
        rms_norm_eps=1e-5,
    )
    if "rope_theta" not in settings.section("rope_parameters").values:
        settings.set_defaults(rope_theta=150000.0)
    if not settings.values.keys() & {"rope_parameters", "rope_scaling"}:
        settings.values["rope_scaling"] = _YARN
    settings.section("quantization_config").only("quant_method", "mxfp4")
    # transformers ignores these.
    settings.ignore("hidden_act", "experts_per_token", "initial_context_length")
    config = transformers_config.read_config(settings)
    own = mixture.read_counts(settings, 128, 4)
    own |= {
        key: settings.positive(key, float, OWN[key]) for key in ("swiglu_limit", "swiglu_alpha")
    }
    window = settings.positive("sliding_window", int, None)
    return dataclasses.replace(
        config,
        **transformers_config.read_attention_biases(settings, default=True),
        windows=transformers_config.read_windows(
            settings, window, config.num_layers, lambda i: i % 2 == 0
        ),
        family_settings=tuple(own.items()),
    )


def _gate_first(rows: np.ndarray) -> np.ndarray:
    return np.concatenate([rows[:, ::2], rows[:, 1::2]], 1)


def arrange(tensors: dict[str, Tensor], origin: object) -> None:
    for found in filter(None, map(_EXPERTS.fullmatch, list(tensors))):
        module, part, form = found.groups()
        tensor = tensors.pop(found[0])
        if form == "_blocks":
            tensor = stacks.from_mxfp4(tensor, tensors.pop(f"{module}_scales", None), origin)
        elif not form:
            shape = (*tensor.shape[:-2], *tensor.shape[:-3:-1])
            tensor = tensor.mapped(shape, lambda matrices: matrices.swapaxes(1, 2))
        if part == "gate_up":
            tensor = tensor.mapped(tensor.shape, _gate_first)
        tensors[module + (".bias" if form.endswith("bias") else ".weight")] = tensor


def to_stored(name: str, rows: np.ndarray) -> dict[str, np.ndarray]:
    if not (found := _EXPERTS.fullmatch(name)):
        return {name: rows}
    module, part, form = found.groups()
    if part == "gate_up":
        rows = np.stack(np.split(rows, 2, 1), 2).reshape(rows.shape)
    return {f"{module}_bias": rows} if form == ".bias" else {module: rows.swapaxes(1, 2)}


def from_gguf(settings: Settings, tensors: dict[str, Tensor]) -> Config:
    config = gguf_config.read_config(settings, tensors)
    scaling = dict(config.rope_scaling)
    if scaling.get("rope_type") == "yarn":  # The files have no key for this.
        scaling["truncate"] = False
    width = settings.positive(
        "expert_feed_forward_length", int, config.hidden_features, limit=MAX_WIDTH
    )
    return dataclasses.replace(
        config,
        hidden_features=width,
        rope_scaling=tuple(sorted(scaling.items())),
        windows=gguf_config.read_windows(settings, config, global_every=2),
        family_settings=tuple(mixture.read_gguf_counts(settings).items()),
    )


def to_transformers(config: Config) -> dict[str, Any]:
    own = OWN | dict(config.family_settings)
    settings = transformers_config.write_config(config, "GptOssForCausalLM")
    return settings | {
        **mixture.write_counts(own),
        **transformers_config.write_windows(config),
        "rope_scaling": settings["rope_scaling"] or {"rope_type": "default"},
        "swiglu_limit": own["swiglu_limit"],
        "swiglu_alpha": own["swiglu_alpha"],
        "attention_bias": config.qkv_bias,
    }


FAMILY = Family(
    name="gpt_oss",
    from_transformers=from_transformers,
    to_transformers=to_transformers,
    describe=describe,
    tensors=TENSORS,
    own_settings=OWN,
    arrange=arrange,
    to_stored=to_stored,
    gguf_architecture="gpt-oss",
    from_gguf=from_gguf,
)
