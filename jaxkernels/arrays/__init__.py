"""The pytrees that ops take in place of a plain array: caches and quantised weights."""

import sys

from jaxkernels.arrays import kv_cache, quantized_tensor

# Pickles from version 0.1 name the classes' modules this way.
sys.modules["jaxkernels.ops.kv_cache"] = kv_cache
sys.modules["jaxkernels.ops.quantized_tensor"] = quantized_tensor
