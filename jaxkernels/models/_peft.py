"""A model's adapters, to and from the folders that PEFT reads and writes."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxkernels.models._decoder import Decoder
from jaxkernels.models._families import FAMILIES
from jaxkernels.models._families.family import Family
from jaxkernels.models._formats import peft, transformers
from jaxkernels.models._formats.peft import Factors
from jaxkernels.models._formats.source import Source
from jaxkernels.models._formats.writing import on_host
from jaxkernels.models._lora import Place, is_adapter, places
from jaxkernels.models._parameters import by_part, by_shard
from jaxkernels.nnx._adapters import PackedLoRA, scale_of


def _stored_names(family: Family, place: Place) -> list[str]:
    names = family.stored_names((*place.path, "weight"), "transformers")
    return [name.removesuffix(".weight") for name in names]


def _factors(lora: Any) -> Factors:
    a, b = (on_host(v.get_value()).astype(np.float32).T for v in (lora.lora_a, lora.lora_b))
    return Factors(a, b, scale_of(lora))


def _by_stored_name(family: Family, place: Place) -> Iterator[tuple[str, Factors]]:
    names, module, parts = _stored_names(family, place), place.module, place.parts
    if not isinstance(module, PackedLoRA):
        a, b, scale = _factors(module)
        pieces = by_part(b, place.packing, place.base.shards) if len(place.packing) > 1 else [b]
        pieces = pieces if len(names) > 1 else [np.concatenate(pieces)]
        yield from ((name, Factors(a, b, scale)) for name, b in zip(names, pieces, strict=True))
        return
    own = {part: _factors(module.adapters[part]) for part in parts if part in module.adapters}
    if len(names) > 1:
        yield from ((n, own[part]) for n, part in zip(names, parts, strict=True) if part in own)
        return
    # The family stores the parts as one matrix, so their ranks go side by side.
    columns = [
        np.concatenate(
            [b * scale if p == part else np.zeros((n, len(a)), "f") for p, n in parts.items()]
        )
        for part, (a, b, scale) in own.items()
    ]
    yield names[0], Factors(np.concatenate([f.a for f in own.values()]), np.hstack(columns), 1.0)


def stored_adapters(caller: str, model: Decoder, family: Family) -> dict[str, Factors]:
    """The model's adapters, by the name of the module of transformers that each is on."""
    adapted = [place for place in places(model) if is_adapter(place.module)]
    known = {place.path for place in adapted}
    for path, module in nnx.iter_modules(model):
        if is_adapter(module) and path not in known:
            raise ValueError(f"{caller}: the adapter at {path} is not on a layer's projection")
    return dict(item for place in adapted for item in _by_stored_name(family, place))


def save_adapter(
    model: Decoder, folder: Source, *, base_model: str | None = None, overwrite: bool = False
) -> None:
    """Writes the model's adapters into `folder`, as PEFT and `load_adapter` read them.

    An interrupted call leaves the folder as it was.

    Args:
      base_model: the hub id or folder of the model that they belong on. With it, `load(folder)`
        gives that model with its adapters.
      overwrite: write into a folder that already holds an adapter, which is replaced, or a model,
        which from then on loads with this adapter.

    >>> from flax import nnx
    >>> from jaxkernels import models
    >>> config = models.Config(
    ...     vocab_size=32, features=16, hidden_features=32, num_layers=1,
    ...     num_heads=2, num_kv_heads=1, head_dim=8, max_positions=64,
    ... )
    >>> model = models.Decoder(config, rngs=nnx.Rngs(0))
    >>> models.add_lora(model, rank=2, rngs=nnx.Rngs(1))
    >>> models.save_adapter(model, "my-adapter")
    >>> models.load_adapter(models.Decoder(config, rngs=nnx.Rngs(0)), "my-adapter")
    """
    adapters = stored_adapters("save_adapter", model, FAMILIES[model.config.family])
    if not adapters:
        raise ValueError("save_adapter: the model has no adapter; call add_lora first")
    if not overwrite and Path(folder, transformers.SETTINGS).expanduser().exists():
        raise FileExistsError(
            f"save_adapter: {folder} holds a model, which would always load with this adapter, "
            "even if that is already merged into it; name another folder, or pass overwrite=True"
        )
    peft.write(folder, adapters, model.config.num_layers, base_model, overwrite)


def load_adapter(model: Decoder, source: Source) -> None:
    """Puts the LoRA adapter of a PEFT folder or hub id on `model`, in place.

    It can be trained further, with `wrt=nnx.LoRAParam`. An adapter that does not fit is refused,
    and leaves the model as it was.

    >>> from jaxkernels import models
    >>> model = models.load("HuggingFaceTB/SmolLM2-135M-Instruct")  # doctest: +SKIP
    >>> models.load_adapter(model, "smollm2-adapter")  # doctest: +SKIP
    """
    adapters, messages = peft.read(source)
    family, ready = FAMILIES[model.config.family], []
    for place in places(model):
        names = _stored_names(family, place)
        for name, part in zip(names, place.parts if len(names) > 1 else [None], strict=True):
            if factors := adapters.pop(name, None):
                ready.append((place, part, _lora(model, place, part, factors, f"{source}: {name}")))
    if adapters:
        raise ValueError(
            f"{source}: has an adapter for {min(adapters)}, which is not a dense projection in "
            f"one of this model's {model.config.num_layers} layers"
        )
    for message in messages:
        warnings.warn(message, stacklevel=2)
    for place, part, lora in ready:
        place.attach(part, lora)


def _lora(model: Decoder, place: Place, part: str | None, factors: Factors, name: str) -> nnx.LoRA:
    a, b, scale = factors
    shape = place.parts[part] if part else place.base.out_features, place.base.in_features
    if (len(b), a.shape[1]) != shape:
        raise ValueError(
            f"{name} has an adapter for a weight of {(len(b), a.shape[1])}, but the model's is "
            f"{shape}; it was trained on another model"
        )
    if not place.is_free(part):
        raise ValueError(f"{name} already has an adapter in this model; load the model again")
    if len(place.packing) > 1 and not part:
        b = by_shard(by_part(b, place.packing, 1), place.base.shards)
    return place.make(
        part,
        len(a),
        scale,
        dtype=model.dtype,
        a_initializer=lambda *_: jax.device_put(a.T),
        b_initializer=lambda *_: jax.device_put(b.T),
        rngs=nnx.Rngs(0),
    )
