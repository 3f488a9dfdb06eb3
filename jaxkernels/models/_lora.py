"""Low-rank adapters on a model's projections."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from flax import nnx

from jaxkernels._core import Checker
from jaxkernels.models._decoder import Decoder
from jaxkernels.nnx._adapters import PackedLoRA, ScaledLoRA


class _Names(NamedTuple):
    """The targets that name a projection."""

    group: str | None  # ours
    whole: str | None  # PEFT's for all of it
    parts: tuple[str, ...] = ()  # and for its parts

    @property
    def targets(self) -> set[str]:
        return {name for name in (self.group, self.whole, *self.parts) if name}


# By the layer's attribute.
_PROJECTIONS = {
    "qkv": _Names("qkv", "qkv_proj", ("q_proj", "k_proj", "v_proj")),
    "out": _Names("out", "o_proj"),
    "gate_up": _Names("gate_up", "gate_up_proj", ("gate_proj", "up_proj")),
    "down": _Names("down", "down_proj"),
    "shared_gate": _Names(None, "shared_expert_gate"),
    "q_direct": _Names("qkv", "q_proj"),
    "q_down": _Names("qkv", "q_a_proj"),
    "q_up": _Names("qkv", "q_b_proj"),
    "kv_down": _Names("qkv", "kv_a_proj_with_mqa"),
    "kv_up": _Names(None, "kv_b_proj"),
    "in_qkv": _Names("qkv", "in_proj_qkv"),
    "in_z": _Names("qkv", "in_proj_z"),
    "in_gates": _Names(None, None, ("in_proj_b", "in_proj_a")),
    "out_proj": _Names("out", "out_proj"),
}
_GROUPS = ("qkv", "out", "gate_up", "down")
_ALL_LINEAR = {str(name) for _, whole, parts in _PROJECTIONS.values() for name in parts or [whole]}
_TARGETS = sorted({name for names in _PROJECTIONS.values() for name in names.targets})


class Place(NamedTuple):
    """A projection that can take adapters."""

    path: tuple[Any, ...]
    owner: Any

    @property
    def name(self) -> str:
        return self.path[-1]

    @property
    def module(self) -> Any:
        return getattr(self.owner, self.name)

    @property
    def base(self) -> Any:
        return self.module.base_module if is_adapter(self.module) else self.module

    @property
    def packing(self) -> tuple[int, ...]:
        """The rows of each projection that it packs."""
        packings: Any = getattr(self.owner, "_packed_rows", dict)()
        return packings.get(self.name, (self.base.out_features,))

    @property
    def parts(self) -> dict[str, int]:
        """The same by name, if each can have an adapter."""
        names = _PROJECTIONS[self.name].parts
        return dict(zip(names, self.packing, strict=True)) if names else {}

    def is_free(self, part: str | None) -> bool:
        if part and isinstance(self.module, PackedLoRA):
            return part not in self.module.adapters
        return not is_adapter(self.module)

    def make(self, part: str | None, rank: int, scale: float, **options: Any) -> nnx.LoRA:
        sizes = self.base.in_features, rank, self.parts[part] if part else self.base.out_features
        options["base_module"] = None if part else self.base
        return (
            nnx.LoRA(*sizes, **options)
            if scale == 1
            else ScaledLoRA(*sizes, scale=scale, **options)
        )

    def attach(self, part: str | None, lora: nnx.LoRA) -> None:
        if part is None:
            setattr(self.owner, self.name, lora)
            return
        if not isinstance(self.module, PackedLoRA):
            setattr(self.owner, self.name, PackedLoRA(self.module, tuple(self.parts.items())))
        self.module.adapters[part] = lora


def is_adapter(module: Any) -> bool:
    return isinstance(module, nnx.LoRA | PackedLoRA) and module.base_module is not None


def places(model: Decoder) -> list[Place]:
    return [
        Place(("layers", *path, name), owner)
        for path, owner in nnx.iter_modules(model.layers)
        for name in _PROJECTIONS
        if isinstance(getattr(owner, name, None), nnx.Module)
    ]


def add_lora(
    model: Decoder,
    rank: int,
    *,
    targets: Collection[str] = _GROUPS,
    alpha: float | None = None,
    rngs: nnx.Rngs,
    **lora_options: Any,
) -> None:
    """Puts a low-rank adapter on the named projections of every layer, in place.

    A projection then computes `base(x) + x @ lora_a @ lora_b`, with `lora_a` of `[in, rank]` and
    `lora_b` of `[rank, out]`. The second starts at zero, so the model's results are unchanged. No
    weight is copied, and the weights may be quantised. Train with `wrt=nnx.LoRAParam`.

    Args:
      targets: any of "qkv", "out", "gate_up" and "down", each of which gets one adapter; or of
        PEFT's names, such as "q_proj" and "v_proj". A name that the model has no projection for is
        refused, and routed experts take no adapters. The default, and the string "all-linear",
        stand for those that it has.
      alpha: multiply each adapter's result by `alpha / rank`.
      lora_options: go to `nnx.LoRA`.

    >>> from flax import nnx
    >>> from jaxkernels import models
    >>> config = models.Config(
    ...     vocab_size=32, features=16, hidden_features=32, num_layers=1,
    ...     num_heads=2, num_kv_heads=1, head_dim=8, max_positions=64,
    ... )
    >>> model = models.Decoder(config, rngs=nnx.Rngs(0))
    >>> models.add_lora(model, rank=2, targets=["q_proj", "v_proj"], rngs=nnx.Rngs(1))
    >>> [factor.shape for factor in jax.tree.leaves(nnx.state(model, nnx.LoRAParam))]
    [(16, 2), (2, 16), (16, 2), (2, 8)]
    """
    check = Checker("add_lora")
    rank = check.integer("rank", rank)
    scale = 1.0 if alpha is None else check.number("alpha", alpha) / rank
    check.that(scale > 0, "alpha", "be positive", alpha)
    is_all_linear = isinstance(targets, str) and targets == "all-linear"
    names = _ALL_LINEAR if is_all_linear else targets
    if not names or not set(names) <= set(_TARGETS):
        check.fail("targets", f'be "all-linear", or a list of some of {_TARGETS}', repr(targets))
    whole = {name for name, own in _PROJECTIONS.items() if {own.group, own.whole} & set(names)}
    if both := {name for name in whole if set(_PROJECTIONS[name].parts) & set(names)}:
        raise ValueError(f"add_lora: targets names both {min(both)} and a part of it; choose one")

    wanted = [
        (place, part)
        for place in places(model)
        for part in ([None] if place.name in whole else [p for p in place.parts if p in names])
    ]
    found = {name for place in places(model) for name in _PROJECTIONS[place.name].targets}
    missing = set(names) - found
    if not wanted or (missing and not is_all_linear and targets is not _GROUPS):
        raise ValueError(
            f"add_lora: the model has no projection for {', '.join(sorted(missing))}, and routed "
            f"experts take no adapters; choose targets from {sorted(found)}"
        )
    if taken := {part or place.name for place, part in wanted if not place.is_free(part)}:
        raise ValueError(
            f"add_lora: {', '.join(sorted(taken))} already has an adapter; train that one, name "
            "other targets, or load the model again"
        )
    lora_options.setdefault("dtype", model.dtype)
    for place, part in wanted:
        place.attach(part, place.make(part, rank, scale, rngs=rngs, **lora_options))


@contextlib.contextmanager
def lora_disabled(model: Decoder) -> Iterator[None]:
    """Takes the model's adapters off inside a `with` block, and puts them back at its end.

    That gives the reference model of a KL penalty, with no second copy of the weights. A projection
    that had an adapter gets that one back, even if another was added inside the block.

    >>> from flax import nnx
    >>> from jaxkernels import models
    >>> config = models.Config(
    ...     vocab_size=32, features=16, hidden_features=32, num_layers=1,
    ...     num_heads=2, num_kv_heads=1, head_dim=8, max_positions=64,
    ... )
    >>> model = models.Decoder(config, rngs=nnx.Rngs(0))
    >>> models.add_lora(model, rank=2, rngs=nnx.Rngs(1))
    >>> with models.lora_disabled(model):
    ...     reference = model.logprobs(jnp.array([[3, 1, 4, 1, 5]]))
    """
    removed = [
        (owner, name, module)
        for _, owner in nnx.iter_modules(model)
        for name, module in vars(owner).items()
        if is_adapter(module)
    ]
    try:
        for owner, name, module in removed:
            setattr(owner, name, module.base_module)
        yield
    finally:
        for owner, name, module in removed:
            setattr(owner, name, module)
