from jax.sharding import PartitionSpec as P

import jaxkernels as jk
from tests.support import normal
from tests.support.cases import Case


def round_trip(weight, implementation=None):
    quantized = jk.quantize(weight, "Q4_0", implementation=implementation)
    return jk.dequantize(quantized, implementation=implementation)


CASES = [
    Case(
        "quantize_dequantize",
        round_trip,
        lambda rng, tokens: (normal(rng, (tokens, 64)),),
        token_axes=(0,),
        splits={"rows": (P("x"),), "blocks": (P(None, "x"),)},
    )
]
