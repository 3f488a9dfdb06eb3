"""A model on disk: a file format read as a family says, and checked against the model."""

import collections
import dataclasses
import functools
import re

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxkernels.models._config import MAX_POSITIONS, Config
from jaxkernels.models._families import FAMILIES
from jaxkernels.models._families.family import LAYERS, Family, Format
from jaxkernels.models._formats import fp8, gguf_config, transformers, transformers_config
from jaxkernels.models._formats.settings import Settings
from jaxkernels.models._formats.source import Source, is_gguf
from jaxkernels.models._formats.tensor import Tensor
from jaxkernels.models._parameters import Parameter, parameters


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    config: Config
    format: Format
    tensors: dict[str, Tensor]
    origin: object
    warnings: list[str]

    @property
    def dtype(self) -> np.dtype:
        """The activations' type: that of most dense matrices, or bfloat16 if GGUF quantises any."""
        dtypes = [t.dtype for t in self.tensors.values() if len(t.shape) >= 2]
        dense = collections.Counter(dtype for dtype in dtypes if dtype is not None)
        if not dense or (self.format == "gguf" and dense.total() < len(dtypes)):
            return np.dtype(jnp.bfloat16)
        return np.dtype(dense.most_common(1)[0][0])

    def match(self, model: nnx.Module) -> list[tuple[Parameter, list[Tensor]]]:
        """Each of the model's parameters with its tensors, which must have the shapes it needs."""
        family, unused, matched = FAMILIES[self.config.family], dict(self.tensors), []
        order = list(family.tensors)
        for parameter in sorted(parameters(model), key=lambda p: order.index(family.entry(p.path))):
            names = family.stored_names(parameter.path, self.format)
            rows = parameter.parts if len(names) > 1 else [sum(parameter.parts)]
            whole, axis = parameter.variable.shape, parameter.axis
            shapes = [(*whole[:axis], count, *whole[axis + 1 :]) for count in rows]
            matched.append(
                (parameter, [self._take(unused, *n) for n in zip(names, shapes, strict=True)])
            )
        self._report(unused)
        return matched

    def _take(self, unused: dict[str, Tensor], name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in unused:
            raise ValueError(f"{self.origin}: tensor {name} is missing")
        tensor = unused.pop(name)
        if tensor.shape != shape:
            raise ValueError(
                f"{self.origin}: tensor {tensor.name} has shape {tensor.shape}, but the model's "
                f"settings call for {shape}"
            )
        return tensor

    def _report(self, unused: dict[str, Tensor]) -> None:
        """transformers passes over extra tensors. Extra layers mean that a setting is wrong."""
        layer = re.compile(rf"{getattr(LAYERS, self.format)}\.(\d{{1,9}})\.")
        for key, tensor in sorted(unused.items()):
            found = layer.match(key)
            if self.format == "gguf" or (found and int(found[1]) >= self.config.num_layers):
                raise ValueError(
                    f"{self.origin}: tensor {tensor.name} is not part of a supported model of "
                    f"{self.config.num_layers} layers"
                )
        if unused:
            names = ", ".join(sorted(tensor.name for tensor in unused.values()))
            self.warnings.append(
                f"{self.origin}: tensors that the model does not use: {names:.300}"
            )


def open_checkpoint(source: Source, max_positions: int | None) -> Checkpoint:
    """`max_positions`, if given, takes the place of the model's own."""
    return (_open_gguf if is_gguf(source) else _open_transformers)(source, max_positions)


def _open_transformers(source: Source, max_positions: int | None) -> Checkpoint:
    # The settings come first, so that an unsupported model is refused before its download.
    settings, generation = transformers.read_settings(source)
    fp8_block = fp8.read_block(settings)
    wrappers = {family.wrapper: family for family in FAMILIES.values() if family.wrapper}
    family, text = _choose(settings, "model_type", FAMILIES | wrappers), settings
    if settings.get("model_type", str) in wrappers:
        text = transformers_config.text_section(settings, family.name, family.wrapper_ties)
    config = family.from_transformers(text)
    transformers_config.report_unread(text)
    config = _with_length(config, max_positions, text.name("max_position_embeddings"))

    tensors = transformers.read_tensors(source, settings.get("transformers_weights", str, None))
    fp8.join_scales(tensors, fp8_block, source)
    family.arrange(tensors, source)
    config = dataclasses.replace(
        config,
        family=family.name,
        tied_embeddings=config.tied_embeddings and transformers.tie(tensors),
        stop_ids=generation.ids("eos_token_id") or config.stop_ids,
    )
    return Checkpoint(config, "transformers", tensors, source, settings.warnings)


def _open_gguf(source: Source, max_positions: int | None) -> Checkpoint:
    from jaxkernels.models._formats import gguf, gguf_tokenizer  # slow to import

    settings, tensors = gguf.read(source)
    families = {f.gguf_architecture: f for f in FAMILIES.values() if f.gguf_architecture}
    family = _choose(settings, "general.architecture", families)
    own = settings.under(settings.get("general.architecture", str))
    config = family.from_gguf(own, tensors)
    gguf_config.refuse_unread(own)
    config = _with_length(config, max_positions, own.name("context_length"))
    stop_ids = gguf_tokenizer.end_tokens(settings)
    config = dataclasses.replace(config, family=family.name, stop_ids=stop_ids)

    def restored(name: str, tensor: Tensor) -> np.ndarray:
        return family.restore_gguf(name, tensor.read(), config)

    tensors = {n: t._replace(read=functools.partial(restored, n, t)) for n, t in tensors.items()}
    return Checkpoint(config, "gguf", tensors, settings.origin, settings.warnings)


def _choose(settings: Settings, key: str, families: dict[str, Family]) -> Family:
    settings.only(key, *families)
    return families[settings.get(key, str)]


def _with_length(config: Config, max_positions: int | None, setting: str) -> Config:
    if max_positions is None and config.max_positions > MAX_POSITIONS:
        raise ValueError(
            f"{setting} = {config.max_positions} is over the limit of {MAX_POSITIONS}; give a "
            "smaller max_positions to load the model with a shorter context"
        )
    return dataclasses.replace(config, max_positions=max_positions or config.max_positions)
