"""Each module here lists `CASES`: small calls that `test_transformations.py` transforms."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class Case:
    name: str
    # (*arguments, implementation=...) to a pytree of arrays.
    function: Callable
    # (rng, tokens) to a tuple of NumPy arrays or pytrees of them, in float32. Tests pass 4 and 0.
    arguments: Callable
    # Where the token axis is in each argument, or None. Mapping these must keep the kernel.
    token_axes: tuple
    # The arguments that have derivatives. If `inference_only`, asking for them must raise.
    differentiable: tuple = ()
    inference_only: bool = False
    # Each way to shard over the two devices of the axis "x": a PartitionSpec for each argument.
    splits: dict = field(default_factory=dict)
    # The splits whose forward pass sums over devices.
    all_reduces: tuple = ()
    tolerance: float = 2e-5
    has_kernel: bool = True  # False where the op lowers to XLA's own code on the CPU


def all_cases():
    modules = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    return [case for module in modules for case in importlib.import_module(module).CASES]
