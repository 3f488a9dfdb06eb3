"""From a checkpoint to a `Decoder`, one packed weight at a time."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.typing import Dtype
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxkernels as jk
from jaxkernels._core import Checker, Implementation
from jaxkernels.models._assembly import checked_exactness, decoder_block, set_ropes
from jaxkernels.models._checkpoint import open_checkpoint
from jaxkernels.models._config import MAX_POSITIONS, Config
from jaxkernels.models._decoder import Decoder
from jaxkernels.models._families import blueprint_of
from jaxkernels.models._families.family import Layer
from jaxkernels.models._formats import fp8, peft
from jaxkernels.models._formats.source import Source
from jaxkernels.models._formats.tensor import Tensor
from jaxkernels.models._parameters import Parameter, by_part, by_shard
from jaxkernels.models._peft import load_adapter
from jaxkernels.nnx import ChoiceBias, QuantizedWeight
from jaxkernels.nnx._decoder import Remat, checked_remat

# Matrices that `quantize` leaves alone: they are small or sensitive, or not read by `linear`.
_NEVER_QUANTISED = {"router", "shared_gate", "in_gates", "conv", "kv_up"}


def load(
    source: Source,
    *,
    dtype: Dtype | None = None,
    mesh: Mesh | None = None,
    implementation: Implementation = None,
    quantize: str | None = None,
    max_positions: int | None = None,
    remat: Remat = False,
    shard_axis: str | Literal[False] | None = None,
    param_dtype: Dtype | None = None,
    fsdp_axis: str | None = None,
    adapter: Source | None = None,
    exact: bool = False,
) -> Decoder:
    """Reads a model's files, and returns it as a `Decoder`.

    It takes Llama, Mistral, Phi-3, Qwen2, Qwen3, Qwen3.5, Gemma 3, Granite-MoE, gpt-oss and
    DeepSeek-V3; Qwen3 and Qwen3.5 with experts; and the text part of their vision models.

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
        False asks for none. The other axes are for data: `rollout` splits its sequences over them.
      param_dtype: of the dense weights alone, such as float32 to train with bfloat16 activations.
      fsdp_axis: a data axis of `mesh` over which the weights are split too, and gathered for use.
      adapter: a PEFT folder or hub id, for `load_adapter`. One in `source` is always used.
      exact: make the log-probs of `rollout` and of `model.logprobs` the same to the bit.

    >>> from jaxkernels import models
    >>> model = models.load("HuggingFaceTB/SmolLM2-135M-Instruct")  # doctest: +SKIP
    >>> model(jnp.array([[3, 1, 4]])).shape  # doctest: +SKIP
    (1, 3, 49152)
    """
    check = Checker("load")
    check.implementation(implementation)
    if dtype is not None:
        dtype = check.float_dtype("dtype", dtype)
    if param_dtype is not None:
        param_dtype = check.float_dtype("param_dtype", param_dtype)
    if quantize is not None:
        quantize = check.choice("quantize", str(quantize).upper(), ("Q8_0", "Q4_0"))
    if max_positions is not None:
        max_positions = check.integer("max_positions", max_positions)
        expected = f"be at most the limit of {MAX_POSITIONS}"
        check.that(max_positions <= MAX_POSITIONS, "max_positions", expected, max_positions)
    remat = checked_remat(check, remat)
    for name, axis in (("shard_axis", shard_axis), ("fsdp_axis", fsdp_axis)):
        names = () if mesh is None else mesh.axis_names
        check.that(
            not axis or axis in names, name, f"be one of the mesh's axes {names}", repr(axis)
        )
    check.that(
        not fsdp_axis or fsdp_axis != shard_axis, "fsdp_axis", "not be shard_axis", fsdp_axis
    )

    base, holds_adapter = peft.find_base_model(source)
    checkpoint = open_checkpoint(base, max_positions)
    config = checkpoint.config
    if quantize and any(tensor.qtype for tensor in checkpoint.tensors.values()):
        raise ValueError(f"load: quantize needs dense weights, but {source} is already quantised")
    tensor_axis = _tensor_axis(mesh, shard_axis, fsdp_axis, config)
    shards = 1 if mesh is None or tensor_axis is None else mesh.shape[tensor_axis]

    activations = dtype or (jnp.bfloat16 if quantize else checkpoint.dtype)
    exact = checked_exactness(check, exact, config, activations, shards, implementation)
    model = _skeleton(
        config,
        dtype=activations,
        param_dtype=param_dtype or activations,
        remat=remat,
        shards=shards,
        shard_axis=tensor_axis,
        implementation=implementation,
    )
    model.exact = exact
    matched = checkpoint.match(model)
    for message in checkpoint.warnings:
        warnings.warn(message, stacklevel=2)
    loader = _Loader(param_dtype or dtype, activations, quantize, mesh, fsdp_axis)
    for table in set_ropes(model, blueprint_of(config)):
        table.set_value(loader.place(table.get_value()))
    # The largest first, while there is most room for what reading it takes.
    for parameter, tensors in sorted(matched, key=lambda pair: -pair[0].variable.size):
        loader.fill(parameter, tensors)
    if fsdp_axis:
        model.fsdp_axis = fsdp_axis
        for layer in model.layers:
            layer.fsdp_axis = fsdp_axis
    if holds_adapter:
        load_adapter(model, source)
    if adapter is not None:
        load_adapter(model, adapter)
    return model


def _tensor_axis(mesh: Mesh | None, given: Any, fsdp_axis: str | None, config: Config) -> Any:
    """The mesh's axis for tensor parallelism, if any. One named "data" may be left for data."""
    if mesh is None or given is False:
        return None
    axis = given or ("model" if "model" in mesh.axis_names else mesh.axis_names[-1])
    size = mesh.shape[axis]
    fits = not (config.num_kv_heads % size or config.hidden_features % size)
    if given is None and (axis == fsdp_axis or (axis == "data" and (fsdp_axis or not fits))):
        return None
    if not fits:
        raise ValueError(
            f"load: mesh axis {axis!r} has size {size}, which must divide the model's "
            f"{config.num_kv_heads} KV heads and its feed-forward width {config.hidden_features}; "
            "to use it for data, pass shard_axis=False"
        )
    return axis


def _skeleton(config: Config, **options: Any) -> Decoder:
    """The model with shapes in place of its weights, and with no RoPE table of any size yet."""

    blueprint = blueprint_of(config)

    # Tracing every layer would take a second, so equal ones are traced once.
    @functools.cache
    def traced(layer: Layer) -> Any:
        return jax.eval_shape(
            lambda: decoder_block(config, blueprint, layer, rngs=nnx.Rngs(0), **options)
        )

    empty = dataclasses.replace(config, max_positions=1, num_layers=0, windows=None)
    with nnx.use_eager_sharding(False):
        model = jax.eval_shape(lambda: Decoder(empty, rngs=nnx.Rngs(0), **options))
        layers = [traced(layer) for layer in blueprint.layers]
    model.layers = nnx.List(jax.tree.map(lambda shape: shape, layer) for layer in layers)  # copies
    model.config = config
    return model


@dataclasses.dataclass(frozen=True)
class _Loader:
    """Reads a parameter's tensors, packs and quantises them, and puts them on their devices."""

    dtype: Any  # None keeps each tensor's own
    activations: Any
    quantize: str | None
    mesh: Mesh | None
    fsdp_axis: str | None

    def fill(self, parameter: Parameter, tensors: Sequence[Tensor]) -> None:
        path, blank = parameter.path, parameter.variable
        axes = blank.get_metadata().get("out_sharding", ())
        if isinstance(blank, ChoiceBias):  # Its steps are finer than bfloat16's.
            blank.set_value(self.place(tensors[0].read().astype(np.float32)))
            return
        if len(blank.shape) == parameter.axis + 1:  # a bias, or a norm's weight
            blank.set_value(self.place(self.read(parameter, tensors, len(tensors)), axes))
            return

        # The embedding and the head take Q8_0, since a narrower type costs most in the logits.
        quantize = self.quantize if path[0] == "layers" else self.quantize and "Q8_0"
        if _NEVER_QUANTISED.intersection(path):
            quantize = None
        if parameter.axis and len({tensor.qtype for tensor in tensors}) > 1:
            names = " and ".join(f"{t.name} ({t.qtype or 'dense'})" for t in tensors)
            raise ValueError(f"load: the experts' {names} must have the same type")
        # Neighbours of one type are packed into one weight; other types stay apart.
        runs = []
        for qtype, neighbours in itertools.groupby(tensors, lambda tensor: tensor.qtype):
            group = list(neighbours)
            run: Any = self.read(parameter, group, len(tensors))
            if qtype == "FP8":
                run = fp8.from_rows(run, group[0])
            elif qtype:
                run = jk.QuantizedTensor.from_ggml(run, qtype, (*run.shape[:-1], blank.shape[-1]))
            elif quantize:
                run = jk.quantize(run, quantize)
            if qtype and "kv_up" in path:  # Each head takes its own rows, in both directions.
                run = np.asarray(jk.dequantize(run, self.dtype or self.activations))
            elif qtype or quantize:
                self.check_whole_blocks(run, axes, tensors[0].name)
            runs.append(run)
        axes = self.with_fsdp(axes, runs, len(blank.shape))
        runs = [self.place(run, axes) for run in runs]
        is_quantized = any(isinstance(run, jk.QuantizedTensor) for run in runs)
        kind = QuantizedWeight if is_quantized else nnx.Param
        metadata = {"out_sharding": axes, "eager_sharding": False} if axes else {}
        variable = kind(runs[0] if len(runs) == 1 else tuple(runs), **metadata)
        setattr(parameter.module, str(path[-1]), variable)

    def with_fsdp(self, axes: Any, runs: list[Any], rank: int) -> Any:
        """Splits the first axis that is free and divides evenly, if there is one."""
        if self.mesh is None or self.fsdp_axis is None:
            return axes
        entries, size = [*axes, *[None] * rank][:rank], self.mesh.shape[self.fsdp_axis]
        for axis in range(rank):
            if not (entries[axis] or any(x.shape[axis] % size for x in jax.tree.leaves(runs))):
                return (*entries[:axis], self.fsdp_axis, *entries[axis + 1 :])
        return axes

    def check_whole_blocks(self, weight: jk.QuantizedTensor, axes: Any, name: str) -> None:
        if self.mesh is None or len(axes) < len(weight.shape) or axes[-1] is None:
            return
        blocks, shards = weight.scales.shape[-2], self.mesh.shape[axes[-1]]
        if blocks % shards:
            raise ValueError(
                f"load: mesh axis {axes[-1]!r} has size {shards}, which must divide the {blocks} "
                f"{weight.qtype} blocks in a row of {name}"
            )

    def read(self, parameter: Parameter, tensors: Sequence[Tensor], stored_as: int) -> np.ndarray:
        """Their rows, packed. `stored_as` is the number of tensors of the whole parameter."""
        arrays = []
        for tensor in tensors:
            array = tensor.read()
            # GGUF widens routers to float32, which would keep them off the matrix units.
            is_cast = self.dtype is not None or tensor.dtype is None or "router" in parameter.path
            if is_cast and not tensor.qtype:
                array = array.astype(self.dtype or self.activations, copy=False)
            arrays.append(array)
        if stored_as == 1 and parameter.shards > 1:  # It is stored packed, but not by shard.
            arrays = by_part(arrays[0], parameter.parts, 1, parameter.axis)
        return by_shard(arrays, parameter.shards, parameter.axis)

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
