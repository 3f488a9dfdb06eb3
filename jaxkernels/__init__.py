"""LLM kernels for JAX, on CUDA, ROCm and SIMD CPUs."""

from jaxkernels import dsv4
from jaxkernels._core.export import export_checks
from jaxkernels.ops.argmax import argmax
from jaxkernels.ops.attention import attention
from jaxkernels.ops.dequantize import dequantize
from jaxkernels.ops.embedding import embedding
from jaxkernels.ops.kv_cache import KVCache
from jaxkernels.ops.linear import linear
from jaxkernels.ops.paged_attention import paged_attention
from jaxkernels.ops.quantize import quantize
from jaxkernels.ops.quantized_tensor import QuantizedTensor
from jaxkernels.ops.rms_norm import add_rms_norm, rms_norm
from jaxkernels.ops.rope import apply_rotary, qk_norm_rope, rope
from jaxkernels.ops.rope_qkv import rope_qkv, rope_qkv_to_cache
from jaxkernels.ops.rope_table import rope_table
from jaxkernels.ops.sample import sample
from jaxkernels.ops.softmax import softmax
from jaxkernels.ops.swiglu import swiglu
from jaxkernels.ops.write_kv import write_kv

__version__ = "0.1.0"

__all__ = [
    "KVCache",
    "QuantizedTensor",
    "add_rms_norm",
    "apply_rotary",
    "argmax",
    "attention",
    "dequantize",
    "dsv4",
    "embedding",
    "export_checks",
    "linear",
    "paged_attention",
    "qk_norm_rope",
    "quantize",
    "rms_norm",
    "rope",
    "rope_qkv",
    "rope_qkv_to_cache",
    "rope_table",
    "sample",
    "softmax",
    "swiglu",
    "write_kv",
]
