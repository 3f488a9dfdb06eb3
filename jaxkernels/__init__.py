"""LLM kernels for JAX, on CUDA, ROCm and SIMD CPUs."""

from jaxkernels._core.export import export_checks
from jaxkernels.ops.argmax import argmax
from jaxkernels.ops.kv_cache import KVCache
from jaxkernels.ops.rms_norm import add_rms_norm, rms_norm
from jaxkernels.ops.sample import sample
from jaxkernels.ops.softmax import softmax
from jaxkernels.ops.swiglu import swiglu

__version__ = "0.1.0"

__all__ = [
    "KVCache",
    "add_rms_norm",
    "argmax",
    "export_checks",
    "rms_norm",
    "sample",
    "softmax",
    "swiglu",
]
