"""LLM kernels for JAX, on CUDA, ROCm and SIMD CPUs."""

from jaxkernels._core.export import export_checks
from jaxkernels.ops.kv_cache import KVCache
from jaxkernels.ops.rms_norm import add_rms_norm, rms_norm
from jaxkernels.ops.swiglu import swiglu

__version__ = "0.1.0"

__all__ = [
    "KVCache",
    "add_rms_norm",
    "export_checks",
    "rms_norm",
    "swiglu",
]
