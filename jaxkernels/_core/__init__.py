"""How an op becomes a JAX primitive."""

from jaxkernels._core import versions  # noqa: F401  # First: the rest may not import on an old JAX.
from jaxkernels._core.backends import CONSTANTS
from jaxkernels._core.checks import Checker
from jaxkernels._core.description import Backward
from jaxkernels._core.entry import public
from jaxkernels._core.integers import renumber_labels, saturate_indices
from jaxkernels._core.lowering import call_handler
from jaxkernels._core.op import Op
from jaxkernels._core.signature import Implementation, Shaped, like

__all__ = [
    "CONSTANTS",
    "Backward",
    "Checker",
    "Implementation",
    "Op",
    "Shaped",
    "call_handler",
    "like",
    "public",
    "renumber_labels",
    "saturate_indices",
]
