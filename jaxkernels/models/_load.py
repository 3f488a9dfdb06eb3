"""From a checkpoint to a `Decoder`, one packed weight at a time."""

import dataclasses
import itertools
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
from jaxkernels.models._config import Config
from jaxkernels.models._decoder import Decoder, rotary_embedding
from jaxkernels.models._formats import source as _source
from jaxkernels.models._formats import transformers as _transformers
from jaxkernels.models._formats.checkpoint import Checkpoint, Tensor
from jaxkernels.nnx import Linear, QuantizedWeight, RMSNorm


def load(
    source: _source.Source,
    *,
    dtype: Dtype | None = None,
    mesh: Mesh | None = None,
    implementation: Implementation = None,
    quantize: str | None = None,
    max_positions: int | None = None,
    remat: bool = False,
    shard_axis: str | None = None,
) -> Decoder:
    """Load a Llama, Qwen2 or Qwen3 model.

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
    shard_axis = _tensor_axis(mesh, shard_axis)
    shards = 1 if mesh is None else mesh.shape[shard_axis]

    checkpoint = _open(source)
    config = checkpoint.config
    if max_positions is not None:
        config = dataclasses.replace(config, max_positions=max_positions)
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
    _Loader(checkpoint, dtype, activations, quantize, mesh).fill(model)
    return model


def _open(source: _source.Source) -> Checkpoint:
    if _source.is_gguf(source):
        from jaxkernels.models._formats import gguf as _gguf

        return _gguf.open_checkpoint(source)
    return _transformers.open_checkpoint(source)


def _tensor_axis(mesh: Mesh | None, axis: str | None) -> str | None:
    names = () if mesh is None else mesh.axis_names
    if axis is not None and axis not in names:
        raise ValueError(f"load: shard_axis must be one of the mesh's axes {names}, got {axis!r}")
    if axis is not None or not names:
        return axis
    return "model" if "model" in names else names[-1]


def _skeleton(config: Config, **options: Any) -> Decoder:
    """The model with shapes in place of its weights. Tracing every layer would take a second."""
    smallest = dataclasses.replace(config, max_positions=1, num_layers=1, windows=None)
    with nnx.use_eager_sharding(False):
        model = jax.eval_shape(lambda: Decoder(smallest, rngs=nnx.Rngs(0), **options))
    shapes, layer = jax.tree.flatten(model.layers[0])
    model.layers = nnx.List(jax.tree.unflatten(layer, shapes) for _ in range(config.num_layers))
    for block, window in zip(model.layers, config.windows or (), strict=False):
        block.attention.window = window
    model.config = config
    model.rope = rotary_embedding(config)
    return model


@dataclasses.dataclass(frozen=True)
class _Loader:
    checkpoint: Checkpoint
    dtype: Any  # None keeps each tensor's own
    activations: Any
    quantize: str | None
    mesh: Mesh | None

    def fill(self, model: Decoder) -> None:
        # A narrower type costs most in the logits.
        vocab_qtype = self.quantize and "Q8_0"
        model.rope.table.set_value(self.place(model.rope.table.get_value()))
        model.embedding = self.matrix(model.embedding, ["model.embed_tokens"], 1, vocab_qtype)
        for index, layer in enumerate(model.layers):
            name = f"model.layers.{index}."
            attention, mlp = layer.attention, layer.feed_forward
            self.norm(layer.attention_norm, name + "input_layernorm")
            self.linear(attention.qkv, [f"{name}self_attn.{part}_proj" for part in "qkv"])
            self.linear(attention.out, [name + "self_attn.o_proj"])
            self.norm(attention.q_norm, name + "self_attn.q_norm")
            self.norm(attention.k_norm, name + "self_attn.k_norm")
            self.norm(layer.feed_forward_norm, name + "post_attention_layernorm")
            self.linear(mlp.gate_up, [name + "mlp.gate_proj", name + "mlp.up_proj"])
            self.linear(mlp.down, [name + "mlp.down_proj"])
        self.norm(model.norm, "model.norm")
        if model.head is not None:
            model.head.weight = self.matrix(model.head.weight, ["lm_head"], 1, vocab_qtype)

    def norm(self, norm: RMSNorm | None, name: str) -> None:
        if norm is not None and norm.scale is not None:
            self.vector(norm.scale, [name + ".weight"], 1)

    def linear(self, linear: Linear, names: Sequence[str]) -> None:
        linear.weight = self.matrix(linear.weight, names, linear.shards, self.quantize)
        if linear.bias is not None:
            self.vector(linear.bias, [name + ".bias" for name in names], linear.shards)

    def vector(self, variable: nnx.Variable, names: Sequence[str], shards: int) -> None:
        values = self.read([self.checkpoint.tensors[name] for name in names], shards)
        variable.set_value(self.place(values, variable.get_metadata().get("out_sharding", ())))

    def matrix(
        self, blank: nnx.Variable, names: Sequence[str], shards: int, quantize: str | None
    ) -> nnx.Variable:
        """Neighbours of one type are packed into one weight; other types stay apart."""
        axes = blank.get_metadata().get("out_sharding", ())
        tensors = [self.checkpoint.tensors[name + ".weight"] for name in names]
        parts = []
        for qtype, neighbours in itertools.groupby(tensors, lambda tensor: tensor.qtype):
            part: Any = self.read(list(neighbours), shards)
            if qtype:
                part = jk.QuantizedTensor.from_ggml(part, qtype, (len(part), blank.shape[1]))
            elif quantize:
                part = jk.quantize(part, quantize)
            if qtype or quantize:
                self.check_whole_blocks(part, axes, names[0])
            parts.append(self.place(part, axes))
        kind = (
            nnx.Param if quantize is None and not any(t.qtype for t in tensors) else QuantizedWeight
        )
        metadata = {"out_sharding": axes, "eager_sharding": False} if axes else {}
        return kind(parts[0] if len(parts) == 1 else tuple(parts), **metadata)

    def check_whole_blocks(self, weight: jk.QuantizedTensor, axes: Any, name: str) -> None:
        if self.mesh is None or not axes or axes[1] is None:
            return
        blocks, shards = weight.shape[1] // weight.block_size, self.mesh.shape[axes[1]]
        if blocks % shards:
            raise ValueError(
                f"load: mesh axis {axes[1]!r} has size {shards}, which must divide the {blocks} "
                f"{weight.qtype} blocks in a row of {name}"
            )

    def read(self, tensors: Sequence[Tensor], shards: int) -> np.ndarray:
        """Their rows, packed: shard 0's share of each in turn, then shard 1's, and so on."""
        arrays = []
        for tensor in tensors:
            array = tensor.read()
            if tensor.decoded or (self.dtype is not None and not tensor.qtype):
                array = array.astype(self.activations, copy=False)
            arrays.append(array)
        if len(arrays) == 1:
            return arrays[0]
        same = len({array.dtype for array in arrays}) == 1
        pieces = [np.split(array if same else array.astype(np.float32), shards) for array in arrays]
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
