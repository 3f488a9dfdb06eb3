"""Low-rank adapters."""

from collections.abc import Collection
from typing import Any

from flax import nnx

from jaxkernels.models._decoder import Decoder

_OWNERS = {
    "qkv": "attention",
    "out": "attention",
    "gate_up": "feed_forward",
    "down": "feed_forward",
}


def add_lora(
    model: Decoder,
    rank: int,
    *,
    targets: Collection[str] = tuple(_OWNERS),
    rngs: nnx.Rngs,
    **lora_options: Any,
) -> None:
    """Wrap the named projections of every layer in `nnx.LoRA`, in place, copying no weight.

    Train with `wrt=nnx.LoRAParam`. `lora_options` go to `nnx.LoRA`.
    """
    if rank < 1:
        raise ValueError(f"add_lora: rank must be positive, got {rank}")
    if not targets or not set(targets) <= _OWNERS.keys():
        raise ValueError(f"add_lora: expected targets from {tuple(_OWNERS)}, got {targets!r}")
    places = [
        (getattr(layer, owner), name)
        for layer in model.layers
        for name, owner in _OWNERS.items()
        if name in targets
    ]
    if adapted := {name for owner, name in places if isinstance(getattr(owner, name), nnx.LoRA)}:
        raise ValueError(
            f"add_lora: {', '.join(sorted(adapted))} already has an adapter; train that one, name "
            "other targets, or load the model again"
        )
    lora_options.setdefault("dtype", model.dtype)
    for owner, name in places:
        base = getattr(owner, name)
        shape = (base.in_features, rank, base.out_features)
        setattr(owner, name, nnx.LoRA(*shape, base_module=base, rngs=rngs, **lora_options))
