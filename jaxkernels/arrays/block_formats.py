"""The block formats of quantised weights, and their conversion from and to ggml's bytes.

Every format is `value = scale · level(code) − minimum`, with one scale and minimum for each group
of 16 or 32 values. A matrix is stored as up to three planes of shape [rows, blocks, bytes]:

  codes      the low 2, 4 or 8 bits of each code
  high_bits  the 1 or 2 bits above those, where the format has them
  scales     each block's header: one of the layouts in `Header`

ggml interleaves these, differently for each type and at odd alignments. Here all types pack their
bits by one rule (`pack_bits`), so one kernel body serves them all with aligned vector loads.
Checkpoints hold the planes: the layout must not change. xla_ffi/common/block_formats.h mirrors it.
"""

import dataclasses
import enum
from typing import NamedTuple

import jax
import numpy as np

RUN = 32  # Bits are packed within runs of this many values, whatever the block size.


class Planes(NamedTuple):
    codes: jax.Array
    high_bits: jax.Array | None
    scales: jax.Array


class Header(enum.Enum):
    """A block's bytes in the `scales` plane; d, m and dmin are little-endian float16."""

    SCALE = enum.auto()  # d
    SCALE_OFFSET = enum.auto()  # d, m; the minimum is −m
    EXPONENT = enum.auto()  # e; the scale is 2^(e − 128)
    SIGNED_FACTORS = enum.auto()  # d, then an int8 s a group; the scale is d·s
    BYTE_PAIRS = enum.auto()  # d, dmin, then bytes (s, t) a group; scale d·s, minimum dmin·t
    NIBBLE_PAIRS = enum.auto()  # the same, with s in the low and t in the high half of one byte


class Field(NamedTuple):
    """Where ggml keeps one plane's bits in its block, and the `span` it packs them with."""

    offset: int
    bits: int
    span: int


@dataclasses.dataclass(frozen=True)
class BlockFormat:
    ggml_id: int
    block_size: int
    ggml_bytes: int
    header: Header
    low: Field
    high: Field | None = None
    group_size: int = 32
    zero: int = 0  # level(code) = code − zero, but 8-bit codes are int8,
    levels: tuple[int, ...] | None = None  # and some formats have a table.

    @property
    def plane_bytes(self) -> tuple[int, int, int]:
        """A block's bytes in `codes`, `high_bits` and `scales`."""
        groups = self.block_size // self.group_size
        header_bytes = {
            Header.SCALE: 2,
            Header.SCALE_OFFSET: 4,
            Header.EXPONENT: 1,
            Header.SIGNED_FACTORS: 2 + groups,
            Header.BYTE_PAIRS: 4 + 2 * groups,
            Header.NIBBLE_PAIRS: 4 + groups,
        }[self.header]
        high_bits = self.high.bits if self.high else 0
        return self.block_size * self.low.bits // 8, self.block_size * high_bits // 8, header_bytes


_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # Twice E2M1.

FORMATS = {
    "Q8_0": BlockFormat(8, 32, 34, Header.SCALE, Field(2, 8, 32)),
    "Q4_0": BlockFormat(2, 32, 18, Header.SCALE, Field(2, 4, 16), zero=8),
    "Q4_1": BlockFormat(3, 32, 20, Header.SCALE_OFFSET, Field(4, 4, 16)),
    "Q5_0": BlockFormat(6, 32, 22, Header.SCALE, Field(6, 4, 16), Field(2, 1, 1), zero=16),
    "Q5_1": BlockFormat(7, 32, 24, Header.SCALE_OFFSET, Field(8, 4, 16), Field(4, 1, 1)),
    "Q2_K": BlockFormat(10, 256, 84, Header.NIBBLE_PAIRS, Field(16, 2, 32), group_size=16),
    "Q3_K": BlockFormat(
        11, 256, 110, Header.SIGNED_FACTORS, Field(32, 2, 32), Field(0, 1, 32), 16, zero=4
    ),
    "Q4_K": BlockFormat(12, 256, 144, Header.BYTE_PAIRS, Field(16, 4, 32)),
    "Q5_K": BlockFormat(13, 256, 176, Header.BYTE_PAIRS, Field(48, 4, 32), Field(16, 1, 32)),
    "Q6_K": BlockFormat(
        14, 256, 210, Header.SIGNED_FACTORS, Field(0, 4, 64), Field(128, 2, 32), 16, zero=32
    ),
    "IQ4_NL": BlockFormat(20, 32, 18, Header.SCALE, Field(2, 4, 16), levels=_IQ4_LEVELS),
    "IQ4_XS": BlockFormat(23, 256, 136, Header.SIGNED_FACTORS, Field(8, 4, 16), levels=_IQ4_LEVELS),
    "MXFP4": BlockFormat(39, 32, 17, Header.EXPONENT, Field(1, 4, 16), levels=_FP4_LEVELS),
}


# The one type that is not ggml's: see fp8.py.
FP8 = "FP8"


def block_size(qtype: str) -> int:
    return RUN if qtype == FP8 else FORMATS[qtype].block_size


def pack_bits(values: jax.Array, bits: int, span: int | None = None) -> jax.Array:
    """Packs the last axis: `span` values fill the low bits of `span` bytes, the next `span` values
    the bits above them, and so on. The default span packs each run of 32 by itself."""
    span = span or RUN * bits // 8
    *batch, count = values.shape
    size = count * bits // 8
    layers = values.reshape(*batch, size // span, 8 // bits, span)
    packed = layers[..., 0, :]
    for layer in range(1, 8 // bits):
        packed = packed | layers[..., layer, :] << (layer * bits)
    return packed.reshape(*batch, size)


def unpack_bits(packed: jax.Array, bits: int, span: int | None = None) -> jax.Array:
    """The inverse of `pack_bits`."""
    span = span or RUN * bits // 8
    *batch, size = packed.shape
    shifts = np.arange(0, 8, bits, dtype=np.uint8).reshape(*[1] * len(batch), 1, -1, 1)
    layers = (packed.reshape(*batch, size // span, 1, span) >> shifts) & (2**bits - 1)
    return layers.reshape(*batch, size * 8 // bits)


def from_ggml(blocks: jax.Array, qtype: str) -> Planes:
    """Splits ggml's blocks, [..., ggml_bytes], into planes. NumPy arrays stay NumPy arrays."""
    fmt = FORMATS[qtype]

    def plane(field: Field) -> jax.Array:
        data = blocks[..., field.offset : field.offset + fmt.block_size * field.bits // 8]
        if field.span == RUN * field.bits // 8:
            return data
        return pack_bits(unpack_bits(data, field.bits, field.span), field.bits)

    high_bits = plane(fmt.high) if fmt.high else None
    return Planes(plane(fmt.low), high_bits, _header_from_ggml(blocks, qtype))


def to_ggml(planes: Planes, qtype: str) -> jax.Array:
    """The inverse of `from_ggml`, bit for bit."""
    fmt = FORMATS[qtype]
    pieces = _header_to_ggml(planes.scales, qtype)
    for field, plane in ((fmt.low, planes.codes), (fmt.high, planes.high_bits)):
        if field is not None and plane is not None:
            pieces[field.offset] = pack_bits(unpack_bits(plane, field.bits), field.bits, field.span)
    return _join(*(pieces[offset] for offset in sorted(pieces)))


def _header_from_ggml(blocks: jax.Array, qtype: str) -> jax.Array:
    """Moves d to the front, and widens the 6-bit factors of the K types to whole bytes."""
    match qtype:
        case "Q2_K":
            return _join(blocks[..., 80:], blocks[..., :16])
        case "Q6_K":
            return _join(blocks[..., 208:], blocks[..., 192:208])
        case "Q3_K":
            low = unpack_bits(blocks[..., 96:104], 4, 8)
            high = unpack_bits(blocks[..., 104:108], 2, 4)
            return _join(blocks[..., 108:], (low | high << 4) - 32)
        case "IQ4_XS":
            low, high = unpack_bits(blocks[..., 4:8], 4, 1), unpack_bits(blocks[..., 2:4], 2, 1)
            return _join(blocks[..., :2], (low | high << 4) - 32)
        case "Q4_K" | "Q5_K":
            # Eight bytes hold s and t of groups 0 to 3, and in their top two bits the top of those
            # of groups 4 to 7, whose low halves share the last four bytes.
            first = blocks[..., 4:12]
            last = unpack_bits(blocks[..., 12:16], 4, 4) | (first >> 6) << 4
            factors = _join(first & 63, last)[..., _PAIR_ORDER]
            return _join(blocks[..., :4], factors)
        case _:
            return blocks[..., : FORMATS[qtype].plane_bytes[2]]


def _header_to_ggml(header: jax.Array, qtype: str) -> dict[int, jax.Array]:
    """The header's pieces, by their offset in ggml's block."""
    match qtype:
        case "Q2_K":
            return {0: header[..., 4:], 80: header[..., :4]}
        case "Q6_K":
            return {192: header[..., 2:], 208: header[..., :2]}
        case "Q3_K":
            factors = header[..., 2:] + 32
            low, high = pack_bits(factors & 15, 4, 8), pack_bits(factors >> 4, 2, 4)
            return {96: low, 104: high, 108: header[..., :2]}
        case "IQ4_XS":
            factors = header[..., 2:] + 32
            low, high = pack_bits(factors & 15, 4, 1), pack_bits(factors >> 4, 2, 1)
            return {0: header[..., :2], 2: high, 4: low}
        case "Q4_K" | "Q5_K":
            factors = header[..., 4:][..., np.argsort(_PAIR_ORDER)]
            first, last = factors[..., :8], factors[..., 8:]
            return {0: header[..., :4], 4: first | (last >> 4) << 6, 12: pack_bits(last & 15, 4, 4)}
        case _:
            return {0: header}


# From ggml's order, s0..s3 t0..t3 s4..s7 t4..t7, to s0 t0 s1 t1 ...
_PAIR_ORDER = np.arange(16).reshape(2, 2, 4).transpose(0, 2, 1).ravel()


def _join(*pieces: jax.Array) -> jax.Array:
    return pieces[0].__array_namespace__().concatenate(pieces, axis=-1)
