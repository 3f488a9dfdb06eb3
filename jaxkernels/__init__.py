"""LLM kernels for JAX, on CUDA, ROCm and SIMD CPUs."""

from jaxkernels import dsv4
from jaxkernels._core.export import export_checks
from jaxkernels._core.fuse import fuse
from jaxkernels.arrays.kv_cache import KVCache
from jaxkernels.arrays.latent_cache import LatentCache
from jaxkernels.arrays.quantized_tensor import QuantizedTensor
from jaxkernels.ops.argmax import argmax
from jaxkernels.ops.attention.attention import attention
from jaxkernels.ops.attention.dot_product_attention import dot_product_attention
from jaxkernels.ops.attention.paged_attention import paged_attention
from jaxkernels.ops.attention.write_kv import write_kv
from jaxkernels.ops.attention.write_latent import write_latent
from jaxkernels.ops.experts.experts import experts
from jaxkernels.ops.experts.ragged_dot import ragged_dot
from jaxkernels.ops.experts.route import route
from jaxkernels.ops.linear.dequantize import dequantize
from jaxkernels.ops.linear.embedding import embedding
from jaxkernels.ops.linear.int8 import default_allow_int8
from jaxkernels.ops.linear.linear import linear
from jaxkernels.ops.linear.loss import linear_cross_entropy, linear_logprobs
from jaxkernels.ops.linear.quantize import quantize
from jaxkernels.ops.linear.remat import dots_saveable
from jaxkernels.ops.recurrent.causal_conv1d import causal_conv1d, causal_conv1d_step
from jaxkernels.ops.recurrent.gated_delta_rule import gated_delta_rule, gated_delta_rule_step
from jaxkernels.ops.rms_norm import add_rms_norm, rms_norm
from jaxkernels.ops.rope.rope import apply_rotary, qk_norm_rope, rope
from jaxkernels.ops.rope.rope_qkv import rope_qkv, rope_qkv_to_cache
from jaxkernels.ops.rope.rope_table import rope_table
from jaxkernels.ops.sample import sample
from jaxkernels.ops.softmax import softmax
from jaxkernels.ops.swiglu import SwiGLU, geglu, swiglu

__version__ = "0.2.0"

__all__ = [
    "KVCache",
    "LatentCache",
    "QuantizedTensor",
    "SwiGLU",
    "add_rms_norm",
    "apply_rotary",
    "argmax",
    "attention",
    "causal_conv1d",
    "causal_conv1d_step",
    "default_allow_int8",
    "dequantize",
    "dot_product_attention",
    "dots_saveable",
    "dsv4",
    "embedding",
    "experts",
    "export_checks",
    "fuse",
    "gated_delta_rule",
    "gated_delta_rule_step",
    "geglu",
    "linear",
    "linear_cross_entropy",
    "linear_logprobs",
    "paged_attention",
    "qk_norm_rope",
    "quantize",
    "ragged_dot",
    "rms_norm",
    "rope",
    "rope_qkv",
    "rope_qkv_to_cache",
    "rope_table",
    "route",
    "sample",
    "softmax",
    "swiglu",
    "write_kv",
    "write_latent",
]
