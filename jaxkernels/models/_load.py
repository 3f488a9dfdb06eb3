"""From a checkpoint to a `Decoder`, one packed weight at a time."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.typing import Dtype
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxkernels as jk
from jaxkernels._core import Checker, Implementation
from jaxkernels.models._checkpoint import Parameter, open_checkpoint
from jaxkernels.models._config import MAX_POSITIONS, Config
from jaxkernels.models._decoder import Decoder, decoder_block, set_ropes
from jaxkernels.models._families import blueprint_of
from jaxkernels.models._families.family import Layer
from jaxkernels.models._formats.source import Source
from jaxkernels.models._formats.tensor import Tensor
from jaxkernels.nnx import QuantizedWeight
from jaxkernels.nnx._decoder import Remat, checked_remat


def load(
    source: Source,
    *,
    dtype: Dtype | None = None,
    mesh: Mesh | None = None,
    implementation: Implementation = None,
    quantize: str | None = None,
    max_positions: int | None = None,
    remat: Remat = False,
    shard_axis: str | None = None,
) -> Decoder:
    """Load a Llama, Mistral, Phi-3, Qwen2, Qwen3 or Gemma 3 model, or a vision model's text part.

    Args:
      source: a hub id or a folder of safetensors; or a GGUF file, local or `owner/name/file.gguf`.
      dtype: of the activations and the dense weights. By default each weight keeps its own, and
        the activations take the weights', or bfloat16 if those are quantised.
      mesh: split the weights over one of its axes, and replicate them over the others.
      implementation: passed to every op.
      quantize: "Q8_0" or "Q4_0", to quantise a dense checkpoint's matrices. The embedding and
        the output head are Q8_0 either way.
      max_positions: the context length, which sizes the RoPE table; the model's own by default.
      remat: recompute each layer in the backward pass.
        It may be one of `jax.checkpoint_policies`, which says what to keep.
      shard_axis: the tensor-parallel axis of `mesh`; by default "model", or else the last.
    """
    check = Checker("load")
    check.implementation(implementation)
    if dtype is not None:
        dtype = check.float_dtype("dtype", dtype)
    if quantize is not None:
        quantize = check.choice("quantize", str(quantize).upper(), ("Q8_0", "Q4_0"))
    if max_positions is not None:
        max_positions = check.integer("max_positions", max_positions)
        expected = f"be at most the limit of {MAX_POSITIONS}"
        check.that(max_positions <= MAX_POSITIONS, "max_positions", expected, max_positions)
    remat = checked_remat(check, remat)
    shard_axis = _tensor_axis(mesh, shard_axis)
    shards = 1 if mesh is None else mesh.shape[shard_axis]

    checkpoint = open_checkpoint(source, max_positions)
    config = checkpoint.config
    if quantize and any(tensor.qtype for tensor in checkpoint.tensors.values()):
        raise ValueError(f"load: quantize needs dense weights, but {source} is already quantised")
    if config.num_kv_heads % shards or config.hidden_features % shards:
        raise ValueError(
            f"load: mesh axis {shard_axis!r} has size {shards}, which must divide the model's "
            f"{config.num_kv_heads} KV heads and its feed-forward width {config.hidden_features}"
        )

    activations = dtype or (jnp.bfloat16 if quantize else checkpoint.dtype)
    model = _skeleton(
        config,
        param_dtype=activations,
        remat=remat,
        shards=shards,
        shard_axis=shard_axis,
        implementation=implementation,
    )
    matched = checkpoint.match(model)
    for message in checkpoint.warnings:
        warnings.warn(message, stacklevel=2)
    loader = _Loader(dtype, activations, quantize, mesh, shards)
    for table in set_ropes(model, blueprint_of(config)):
        table.set_value(loader.place(table.get_value()))
    # The largest first, while there is most room for what reading it takes.
    for parameter, tensors in sorted(matched, key=lambda pair: -pair[0].variable.size):
        loader.fill(parameter, tensors)
    return model


def _tensor_axis(mesh: Mesh | None, axis: str | None) -> str | None:
    names = () if mesh is None else mesh.axis_names
    if axis is not None and axis not in names:
        raise ValueError(f"load: shard_axis must be one of the mesh's axes {names}, got {axis!r}")
    if axis is not None or not names:
        return axis
    return "model" if "model" in names else names[-1]


def _skeleton(config: Config, **options: Any) -> Decoder:
    """The model with shapes in place of its weights, and with no RoPE table of any size yet."""

    # Tracing every layer would take a second, so equal ones are traced once.
    @functools.cache
    def traced(layer: Layer) -> Any:
        return jax.eval_shape(
            lambda: decoder_block(config, layer, dtype=model.dtype, rngs=nnx.Rngs(0), **options)
        )

    empty = dataclasses.replace(config, max_positions=1, num_layers=0, windows=None)
    with nnx.use_eager_sharding(False):
        model = jax.eval_shape(lambda: Decoder(empty, rngs=nnx.Rngs(0), **options))
        layers = [traced(layer) for layer in blueprint_of(config).layers]
    model.layers = nnx.List(jax.tree.map(lambda shape: shape, layer) for layer in layers)  # copies
    model.config = config
    return model


@dataclasses.dataclass(frozen=True)
class _Loader:
    dtype: Any  # None keeps each tensor's own
    activations: Any
    quantize: str | None
    mesh: Mesh | None
    shards: int

    def fill(self, parameter: Parameter, tensors: Sequence[Tensor]) -> None:
        path, module, blank, parts = parameter
        axes = blank.get_metadata().get("out_sharding", ())
        # A tensor that is stored packed still has to be ordered by shard.
        cuts: Any = np.cumsum(parts)[:-1] if len(tensors) == 1 and self.shards > 1 else []
        if len(blank.shape) == 1:
            blank.set_value(self.place(self.read(tensors, cuts), axes))
            return

        # A narrower type costs most in the logits.
        quantize = self.quantize if path[0] == "layers" else self.quantize and "Q8_0"
        # Neighbours of one type are packed into one weight; other types stay apart.
        runs = []
        for qtype, neighbours in itertools.groupby(tensors, lambda tensor: tensor.qtype):
            run: Any = self.read(list(neighbours), cuts)
            if qtype:
                run = jk.QuantizedTensor.from_ggml(run, qtype, (len(run), blank.shape[1]))
            elif quantize:
                run = jk.quantize(run, quantize)
            if qtype or quantize:
                self.check_whole_blocks(run, axes, tensors[0].name)
            runs.append(self.place(run, axes))
        kind = QuantizedWeight if quantize or any(t.qtype for t in tensors) else nnx.Param
        metadata = {"out_sharding": axes, "eager_sharding": False} if axes else {}
        setattr(module, str(path[-1]), kind(runs[0] if len(runs) == 1 else tuple(runs), **metadata))

    def check_whole_blocks(self, weight: jk.QuantizedTensor, axes: Any, name: str) -> None:
        if self.mesh is None or not axes or axes[1] is None:
            return
        blocks, shards = weight.shape[1] // weight.block_size, self.mesh.shape[axes[1]]
        if blocks % shards:
            raise ValueError(
                f"load: mesh axis {axes[1]!r} has size {shards}, which must divide the {blocks} "
                f"{weight.qtype} blocks in a row of {name}"
            )

    def read(self, tensors: Sequence[Tensor], cuts: Any) -> np.ndarray:
        """Their rows, packed: shard 0's share of each in turn, then shard 1's, and so on."""
        arrays = []
        for tensor in tensors:
            array = tensor.read()
            if not tensor.qtype and (self.dtype is not None or tensor.dtype is None):
                array = array.astype(self.activations, copy=False)
            arrays += np.split(array, cuts)
        if len(arrays) == 1:
            return arrays[0]
        same = len({array.dtype for array in arrays}) == 1
        pieces = [np.split(a if same else a.astype(np.float32), self.shards) for a in arrays]
        return np.concatenate([piece for shard in zip(*pieces, strict=True) for piece in shard])

    def place(self, weight: Any, axes: Sequence[str | None] = ()) -> Any:
        if self.mesh is None:
            return jax.device_put(weight)
        sharding = NamedSharding(self.mesh, PartitionSpec(*axes))
        # Unlike device_put, this needs no communication between processes.
        return jax.tree.map(
            lambda leaf: jax.make_array_from_callback(
                leaf.shape, sharding, np.asarray(leaf).__getitem__
            ),
            weight,
        )
