"""What a family's file provides: how to read its settings, its layers, and its tensors' names."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxkernels.models._config import Config
from jaxkernels.models._formats import gguf_config
from jaxkernels.models._formats.settings import Settings
from jaxkernels.models._formats.tensor import Tensor
from jaxkernels.ops.swiglu import Activation

Format = Literal["transformers", "gguf"]
Items = tuple[tuple[str, Any], ...]


class Rope(NamedTuple):
    """The arguments of one `rope_table`, whose length is the model's."""

    rotary_dim: int
    base: float
    scaling: tuple[tuple[str, Any], ...] = ()
    frequencies: tuple[float, ...] | None = None
    interleaved: bool = False  # as in `rope`


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layer:
    """One layer. Its sizes are the `Config`'s; but for `rope`, these go to `DecoderBlock`."""

    rope: str = "rope"  # a key of `Blueprint.ropes`
    window: int | None = None
    scale: float | None = None
    softcap: float | None = None
    activation: Activation = "swiglu"
    norm_offset: float = 0.0
    post_norms: bool = False
    use_sinks: bool = False
    hidden_features: int | None = None  # if it is not the `Config`'s
    output_gate: bool = False
    # The items of `DecoderBlock`'s mappings.
    experts: Items | None = None
    latent: Items | None = None
    delta_net: Items | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Blueprint:
    """What a `Decoder` computes."""

    layers: Sequence[Layer]
    ropes: Mapping[str, Rope]  # by the name of the model's attribute; one is "rope"
    embedding_scale: float = 1.0
    norm_offset: float = 0.0  # of the last norm
    eps: float | None = None  # of the norms, if it is not the `Config`'s
    logit_scale: float = 1.0
    logit_softcap: float | None = None


class Stored(NamedTuple):
    """A parameter's name in each format. Names apart by spaces are of tensors that it packs."""

    transformers: str
    gguf: str


LAYERS = Stored("model.layers", "blk")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    name: str  # transformers' `model_type`
    from_transformers: Callable[[Settings], Config]
    # A blueprint, from a `Config` and, as keywords, `own_settings` with the config's values.
    describe: Callable[..., Blueprint]
    # From a path in the model to names in the files. A layer's own entries begin with "layers.*.",
    # which their names leave out. An entry for a module covers its weight and its bias.
    tensors: Mapping[str, Stored]
    own_settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # and their defaults
    wrapper: str | None = None  # the `model_type` of vision checkpoints, with a `text_config`
    wrapper_ties: bool = True  # their default for `tie_word_embeddings`
    # Puts a transformers checkpoint's tensors into the forms and names of `tensors`, in place.
    arrange: Callable[[dict[str, Tensor], object], None] = lambda tensors, origin: None
    # For `save`: the inverse of `from_transformers`, and the file's form of each tensor.
    to_transformers: Callable[[Config], dict[str, Any] | None] = lambda config: None
    to_stored: Callable[[str, np.ndarray], dict[str, np.ndarray]] = lambda name, rows: {name: rows}

    gguf_architecture: str | None = None
    from_gguf: Callable[[Settings, dict[str, Tensor]], Config] = gguf_config.read_config
    # Undoes what llama.cpp's converter did to a tensor, given its name, its rows and the config.
    restore_gguf: Callable[[str, np.ndarray, Config], np.ndarray] = lambda name, rows, config: rows

    def entry(self, path: Sequence[str | int]) -> str:
        """The key of `tensors` for the parameter at `path`."""
        key = ".".join("*" if isinstance(step, int) else step for step in path)
        return key if key in self.tensors else key.rpartition(".")[0]

    def stored_names(self, path: Sequence[str | int], format: Format) -> list[str]:
        """The tensors whose rows, in turn, make the parameter at `path`."""
        key = self.entry(path)
        prefix = f"{getattr(LAYERS, format)}.{path[1]}." if path[0] == "layers" else ""
        is_of_module = len(key.split(".")) < len(path)
        suffix = (".bias" if path[-1] == "bias" else ".weight") if is_of_module else ""
        return [prefix + name + suffix for name in getattr(self.tensors[key], format).split()]
