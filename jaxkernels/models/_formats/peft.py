"""LoRA adapters as PEFT saves them: `adapter_config.json` and safetensors."""

import collections
import math
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxkernels.models._formats import source as _source
from jaxkernels.models._formats import transformers, transformers_config, writing
from jaxkernels.models._formats.settings import Settings
from jaxkernels.models._formats.tensor import Tensor

SETTINGS, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.*)\.lora_([AB])(?:\.default)?\.weight")
# Settings that the tensors make plain, or that only say how training began.
_HARMLESS = (
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "r"),
    *("inference_mode", "target_modules", "exclude_modules", "layers_to_transform", "rank_pattern"),
    *("layers_pattern", "megatron_core", "qalora_group_size", "eva_config", "ensure_weight_tying"),
    "runtime_config",
)


class Factors(NamedTuple):
    """An adapter adds `scale · b @ a` to an `[out, in]` weight."""

    a: np.ndarray
    b: np.ndarray
    scale: float


def find_base_model(source: _source.Source) -> tuple[_source.Source, bool]:
    """The model that a source stands for, and whether the source holds an adapter for that."""
    if _source.is_gguf(source):
        return source, False
    folder = _source.folder(source, [transformers.SETTINGS, SETTINGS])
    if not (folder / SETTINGS).exists() or (folder / transformers.SETTINGS).exists():
        return source, (folder / SETTINGS).exists()
    settings = Settings(_source.read_json(folder / SETTINGS), folder / SETTINGS)
    if not (base := settings.get("base_model_name_or_path", str, "")):
        raise ValueError(
            f"{source}: holds an adapter that does not name its model; load that model with "
            "adapter= set to this"
        )
    return base, True


def read(source: _source.Source) -> tuple[dict[str, Factors], list[str]]:
    """Each adapter by the name of its module, and any warnings."""
    path = _source.folder(source, [SETTINGS]) / SETTINGS
    settings = Settings(_source.read_json(path), path)
    alpha = settings.positive("lora_alpha", float, 8.0)
    is_stabilised = settings.get("use_rslora", bool, False)
    pattern = settings.section("alpha_pattern")
    alphas = {key: pattern.positive(key, float) for key in pattern.values}
    _refuse_other_methods(settings)

    pairs: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
    for tensor in transformers.stored_tensors(source, [_WEIGHTS]):
        if transformers.plain_name(name := tensor.name.removeprefix(_PREFIX)) is None:
            continue
        if not (found := _FACTOR.fullmatch(name)) or len(tensor.shape) != 2 or not tensor.dtype:
            raise ValueError(f"{source}: tensor {tensor.name} is not a factor of a LoRA adapter")
        pairs[found[1]][found[2]] = tensor
    _drop_untargeted(pairs, settings)
    if not pairs:
        raise ValueError(
            f"{source}: {_WEIGHTS} holds no adapter for a language model's target_modules"
        )

    adapters = {}
    for name, pair in pairs.items():
        if len(pair) < 2 or not 0 < pair["A"].shape[0] == pair["B"].shape[1]:
            raise ValueError(f"{source}: {name} needs a lora_A and a lora_B of one rank")
        a, b = (pair[factor].read().astype(np.float32) for factor in "AB")
        own = next((alphas[key] for key in alphas if _matches(pattern, key, name)), alpha)
        scale = own / (math.sqrt(len(a)) if is_stabilised else len(a))
        adapters[str(transformers.plain_name(name))] = Factors(a, b, scale)
    return adapters, settings.warnings


def _refuse_other_methods(settings: Settings) -> None:
    """Any setting that is left, and is not null, false or empty, asks for more than LoRA."""
    settings.only("peft_type", "LORA")
    settings.only("bias", "none")
    # The others, such as PiSSA's, change the base model's weights too.
    settings.only("init_lora_weights", True, False, "gaussian", "eva", "orthogonal")
    transformers_config.warn_of_dropout(settings, "lora_dropout")
    settings.ignore(*_HARMLESS)
    for key in settings.unread():
        if settings.values[key]:
            settings.only(key)


def _drop_untargeted(pairs: dict[str, Any], settings: Settings) -> None:
    """As in PEFT, taking a module out of the list `target_modules` turns its adapter off."""
    if not isinstance(targets := settings.values.get("target_modules"), list):
        return
    endings = tuple(f".{target}" for target in targets)
    if dropped := [name for name in pairs if not f".{name}".endswith(endings)]:
        settings.warnings.append(
            f"{settings.name('target_modules')} does not name these, so their adapters are not "
            f"used: {', '.join(dropped):.300}"
        )
    for name in dropped:
        del pairs[name]


def _matches(settings: Settings, key: str, name: str) -> bool:
    try:
        return bool(re.fullmatch(rf"(.*\.)?({key})", name))
    except re.error as error:
        raise ValueError(f"{settings.name(key)} is not a regular expression ({error})") from None


def _target_modules(names: Collection[str], num_layers: int) -> list[str]:
    """Short names, such as "q_proj", unless PEFT would take them for more modules than these.

    One stands for that module in every layer, and a shared expert's for the routed experts' too.
    """
    short = collections.Counter(name.rpartition(".")[2] for name in names)
    has_experts = any(".shared_expert" in name for name in names)
    return sorted(short if set(short.values()) == {num_layers} and not has_experts else names)


def write(
    folder: _source.Source,
    adapters: Mapping[str, Factors],
    num_layers: int,
    base_model: str | None,
    overwrite: bool,
) -> None:
    ranks = {name: len(a) for name, (a, _, _) in adapters.items()}
    alphas = {name: round(f.scale * ranks[name], 9) for name, f in adapters.items()}
    settings: dict[str, Any] = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "bias": "none"}
    settings["base_model_name_or_path"] = None if base_model is None else str(base_model)
    for key, exceptions, values in (
        ("r", "rank_pattern", ranks),
        ("lora_alpha", "alpha_pattern", alphas),
    ):
        settings[key] = collections.Counter(values.values()).most_common(1)[0][0]
        settings[exceptions] = {n: value for n, value in values.items() if value != settings[key]}
    settings["target_modules"] = _target_modules(adapters, num_layers)

    tensors = {
        f"{_PREFIX}{name}.lora_{factor}.weight": array
        for name, (a, b, _) in adapters.items()
        for factor, array in (("A", a), ("B", b))
    }
    with writing.Writer("save_adapter", folder, SETTINGS, [_WEIGHTS], overwrite) as writer:
        writer.safetensors(_WEIGHTS, tensors)
        writer.json(SETTINGS, settings)
