"""Experts as files store them, presented as stacks: one tensor of `[E, out, in]` a projection."""

import functools
import operator
import re

import numpy as np

from jaxkernels.models._formats.tensor import Tensor

_OF_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d{1,9})\.(\w+\.weight)")
_STACK = re.compile(r"(.*\.experts)\.(\w+\.weight)")
_MXFP4_RUN, _MXFP4_BYTES = 32, 16
_form = operator.attrgetter("shape", "qtype", "scale_columns")


def join_experts(tensors: dict[str, Tensor], origin: object) -> None:
    """`experts.0.x.weight`, `experts.1.x.weight` and so on become `experts.x.weight`."""
    stacks: dict[tuple[str, str], dict[int, Tensor]] = {}
    for found in filter(None, map(_OF_ONE_EXPERT.fullmatch, list(tensors))):
        stacks.setdefault((found[1], found[3]), {})[int(found[2])] = tensors.pop(found[0])
    for (start, end), by_number in stacks.items():
        if missing := set(range(len(by_number))) - by_number.keys():
            raise ValueError(f"{origin}: tensor {start}.{min(missing)}.{end} is missing")
        first, *_ = experts = [by_number[number] for number in range(len(by_number))]
        for other in experts:
            if _form(other) != _form(first):
                raise ValueError(
                    f"{origin}: tensors {first.name} and {other.name} differ in shape or type"
                )
        tensors[f"{start}.{end}"] = first._replace(
            name=f"{start}.*.{end}",
            shape=(len(experts), *first.shape),
            read=functools.partial(_stacked, experts),
        )


def _stacked(experts: list[Tensor]) -> np.ndarray:
    return np.stack([expert.read() for expert in experts])


def split_experts(name: str, rows: np.ndarray) -> dict[str, np.ndarray]:
    """The inverse of `join_experts`, for one tensor."""
    if not (found := _STACK.fullmatch(name)):
        return {name: rows}
    return {f"{found[1]}.{number}.{found[2]}": matrix for number, matrix in enumerate(rows)}


def from_mxfp4(blocks: Tensor, scales: Tensor | None, origin: object) -> Tensor:
    """From transformers' codes, `[E, out, in / 32, 16]`, and a scale for each 16 bytes of them."""
    fits = len(blocks.shape) == 4 and blocks.shape[-1] == _MXFP4_BYTES
    if (
        scales is None
        or not fits
        or scales.shape != blocks.shape[:-1]
        or blocks.dtype
        or scales.dtype
    ):
        raise ValueError(
            f"{origin}: tensor {blocks.name} must be uint8 [experts, out, in / 32, 16], with uint8 "
            "scales of [experts, out, in / 32] beside it"
        )

    def read() -> np.ndarray:
        # Byte j holds the codes 2j and 2j + 1, where ggml's holds j and j + 16.
        low, high = np.split(blocks.read(), 2, -1)
        packed = np.empty((*scales.shape, 1 + _MXFP4_BYTES), np.uint8)
        packed[..., 0] = scales.read()
        packed[..., 1::2], packed[..., 2::2] = low & 15 | high << 4, low >> 4 | high & 240
        return packed.reshape(*scales.shape[:2], -1)

    return Tensor(
        blocks.name, (*scales.shape[:2], scales.shape[2] * _MXFP4_RUN), read, qtype="MXFP4"
    )
