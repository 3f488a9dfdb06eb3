"""A matrix, or one for each expert, held in FP8 or in one of ggml's block formats."""

import dataclasses
import enum
import math
import operator
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkernels._core.checks import kind_of
from jaxkernels.arrays import block_formats, fp8
from jaxkernels.arrays.block_formats import FORMATS, FP8, Planes

# Up to this size NumPy rearranges blocks sooner than XLA compiles a program for it.
_MAX_HOST_BYTES = 4 << 20

_from_ggml = jax.jit(block_formats.from_ggml, static_argnums=1)
_to_ggml = jax.jit(block_formats.to_ggml, static_argnums=1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedTensor:
    """A quantised `[out, in]` weight, for `linear`, `embedding`, the loss and `experts`.

    Make one with `quantize`, `from_ggml` or `from_fp8`. `qtype` is the name of its type: one of
    ggml's, which `QuantizedTensor.QTYPES` lists, or "FP8".

    It is a pytree whose leaves are uint8 arrays of shape `[out, blocks, bytes]`, where a block is
    32 or 256 consecutive values of a row. So the sharding that would split the dense matrix splits
    it too, as long as each device gets whole blocks. (In FP8, up to 128 values share a scale and
    must stay together.) The weights of `experts` have a leading axis, `[E, out, in]`, and so do
    their leaves.

    >>> weight = jk.quantize(jnp.ones((4, 32)), "Q8_0")
    >>> weight.qtype, weight.shape, weight[:2].shape
    ('Q8_0', (4, 32), (2, 32))
    """

    codes: jax.Array
    high_bits: jax.Array | None
    scales: jax.Array
    qtype: str = dataclasses.field(metadata={"static": True})
    # The columns of zeros that fill the last block of an FP8 row.
    padding: int = dataclasses.field(default=0, metadata={"static": True})

    QTYPES: ClassVar[tuple[str, ...]] = tuple(FORMATS)

    @classmethod
    def from_ggml(
        cls, data: ArrayLike, qtype: str | enum.Enum, shape: Sequence[int]
    ) -> "QuantizedTensor":
        """Takes the uint8 blocks as they lie in a GGUF file, in any shape.

        Args:
          data: the blocks. They are copied, and rearranged for the kernels.
          qtype: one of `QTYPES`, or the matching `gguf.GGMLQuantizationType`.
          shape: `(out, in)`, the reverse of the order in which GGUF lists dimensions.
            Experts have `(E, out, in)`.

        >>> data = np.zeros(4 * 144, np.uint8)  # A Q4_K block has 256 values in 144 bytes.
        >>> jk.QuantizedTensor.from_ggml(data, "Q4_K", (4, 256))
        QuantizedTensor(Q4_K, shape=(4, 256))
        """
        op = "QuantizedTensor.from_ggml"
        name = qtype_name(op, qtype)
        fmt = FORMATS[name]
        array: Any = data if isinstance(data, jax.Array) else np.asarray(data)
        if array.dtype != np.uint8:
            raise TypeError(f"{op}: data must be uint8, got {array.dtype}")
        *rows, columns = _checked_shape(op, shape)
        blocks_shape = (*rows, block_count(op, "shape", columns, name), fmt.ggml_bytes)
        if array.size != math.prod(blocks_shape):
            raise ValueError(
                f"{op}: data must hold {math.prod(blocks_shape)} bytes for a {name} matrix of "
                f"shape {(*rows, columns)}, got {array.size}"
            )
        blocks = array.reshape(blocks_shape)
        if isinstance(array, np.ndarray) and array.size <= _MAX_HOST_BYTES:
            planes = jax.device_put(jax.tree.map(np.array, block_formats.from_ggml(blocks, name)))
        else:
            # JAX may read host memory later, and the caller may unmap or reuse it.
            planes = jax.block_until_ready(_from_ggml(blocks, name))
        return cls(planes.codes, planes.high_bits, planes.scales, name)

    @classmethod
    def from_fp8(
        cls,
        weight: ArrayLike,
        scales: ArrayLike,
        block: tuple[int, int | None] | None = (128, 128),
    ) -> "QuantizedTensor":
        """Takes float8_e4m3fn values and their scales. A value stands for `weight · scale`.

        Args:
          weight: `[out, in]`, or `[E, out, in]` for experts.
          scales: one float for each block, after any axis of experts. Edge blocks may be partial.
          block: a block's rows and columns. Its columns are a multiple of 32, or None for a whole
            row, so `(1, None)` is a scale for each row. None is one scale for a whole matrix.

        >>> values, scales = jnp.ones((2, 32), jnp.float8_e4m3fn), jnp.array([0.5, 3.0])
        >>> weight = jk.QuantizedTensor.from_fp8(values, scales, block=(1, None))
        >>> print(jk.dequantize(weight)[:, 0])
        [0.5 3. ]
        """
        planes, padding = fp8.to_planes(weight, scales, block)
        return cls(planes.codes, None, planes.scales, FP8, padding)

    def to_ggml(self) -> np.ndarray:
        """The bytes that `from_ggml` took, as uint8 `[out, row bytes]` on the host."""
        op = "QuantizedTensor.to_ggml"
        blocks = _to_ggml(planes_of(op, self, (2, 3)), qtype_name(op, self.qtype))
        *rows, count, size = blocks.shape
        host: Any = blocks if isinstance(blocks, jax.core.Tracer) else np.array(blocks)
        return host.reshape(*rows, count * size)

    @classmethod
    def concatenate(cls, tensors: Sequence["QuantizedTensor"]) -> "QuantizedTensor":
        """Joins the rows of tensors of one type and width."""
        op = "QuantizedTensor.concatenate"
        tensors = list(tensors)
        if not all(isinstance(tensor, cls) for tensor in tensors):
            kinds = [type(tensor).__name__ for tensor in tensors]
            raise TypeError(f"{op}: tensors must all be QuantizedTensors, got {kinds}")
        if len({(tensor.qtype, tensor.shape[1:]) for tensor in tensors}) != 1:
            raise ValueError(
                f"{op}: tensors must be one or more of the same qtype and width, got {tensors}"
            )
        if len({tensor.scales.shape[1:] for tensor in tensors}) != 1:
            raise ValueError(f"{op}: FP8 tensors must have blocks of the same width")
        return jax.tree.map(lambda *planes: jnp.concatenate(planes), *tensors)

    def __getitem__(self, rows: slice) -> "QuantizedTensor":
        """`weight[a:b]` is those rows.

        Where there is an axis of experts, this and `concatenate` work along that.
        """
        if not isinstance(rows, slice):
            raise TypeError(
                f"QuantizedTensor: the index must be a slice of rows, got {rows!r}; "
                "jaxkernels.embedding reads rows by id"
            )
        return jax.tree.map(lambda plane: plane[rows], self)

    @property
    def block_size(self) -> int:
        """The values in a block: 32 or 256."""
        return block_formats.block_size(self.qtype)

    @property
    def shape(self) -> tuple[int, ...]:
        """`(out, in)`, or `(E, out, in)` with an axis of experts."""
        *rows, blocks, _ = self.codes.shape
        return *rows, blocks * self.block_size - self.padding

    @property
    def nbytes(self) -> int:
        """The bytes of memory that the blocks take."""
        return sum(math.prod(plane.shape) for plane in jax.tree.leaves(self))

    def __repr__(self) -> str:
        # Tree utilities put shardings, None and other stand-ins in place of the arrays.
        if len(getattr(self.codes, "shape", ())) >= 3:
            return f"QuantizedTensor({self.qtype}, shape={self.shape})"
        return f"QuantizedTensor({self.qtype}, codes={self.codes!r})"


def _deserialize_static(text: bytes) -> tuple[str, int]:
    qtype, _, padding = text.decode().partition(" ")
    return qtype, int(padding or 0)


jax.export.register_pytree_node_serialization(
    QuantizedTensor,
    serialized_name="jaxkernels.QuantizedTensor",
    serialize_auxdata=lambda static: " ".join(map(str, static)).encode(),
    deserialize_auxdata=_deserialize_static,
)


def qtype_name(op: str, qtype: str | enum.Enum, allowed: Sequence[str] = tuple(FORMATS)) -> str:
    """The upper-case name of `qtype`, which must be among `allowed`."""
    name = qtype.name if isinstance(qtype, enum.Enum) else qtype
    if not isinstance(name, str) or name.upper() not in allowed:
        raise ValueError(f"{op}: qtype must be one of {', '.join(allowed)}, got {name!r}")
    return name.upper()


def block_count(op: str, argument: str, columns: int, qtype: str) -> int:
    size = FORMATS[qtype].block_size
    if columns % size:
        raise ValueError(
            f"{op}: the width in {argument} must be a multiple of {qtype}'s block of {size}, "
            f"got {columns}"
        )
    return columns // size


def planes_of(
    op: str, weight: QuantizedTensor, ranks: Sequence[int] = (2,), name: str = "weight"
) -> Planes:
    """The leaves, checked: a tree map or a checkpoint may have put anything there."""
    if not isinstance(weight, QuantizedTensor):
        raise TypeError(f"{op}: {name} must be a QuantizedTensor, got {kind_of(weight)}")
    planes = Planes(weight.codes, weight.high_bits, weight.scales)
    leading = np.shape(weight.codes)[:-1]
    if qtype_name(op, weight.qtype, (*FORMATS, FP8)) == FP8:
        expected = fp8.plane_shapes(leading, np.shape(weight.scales))
    else:
        expected = [(*leading, n) if n else None for n in FORMATS[weight.qtype].plane_bytes]
    if len(leading) in {2, 3} - set(ranks):
        form = "a matrix, [out, in]" if 2 in ranks else "[E, out, in]"
        raise ValueError(f"{op}: {name} must be {form}, got shape {weight.shape}")
    axes = "out, blocks" if 2 in ranks else "experts, out, blocks"
    for field, plane, wanted in zip(Planes._fields, planes, expected, strict=True):
        shape = None if plane is None else np.shape(plane)
        if shape != wanted or len(leading) not in ranks:
            form = f"[{axes}, {wanted[-1]}]" if wanted else "None"
            raise ValueError(f"{op}: {name}.{field} must be {form} for {weight.qtype}, got {shape}")
        if plane is not None and plane.dtype != np.uint8:
            raise TypeError(f"{op}: {name}.{field} must be uint8, got {plane.dtype}")
    return planes


def _checked_shape(op: str, shape: Sequence[int]) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        sizes = ()
    if len(sizes) not in (2, 3) or min(sizes) < 0:
        raise ValueError(
            f"{op}: shape must be two sizes, (out, in), or three for experts, got {shape!r}"
        )
    return sizes
