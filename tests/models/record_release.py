"""Saves a model's state as format version 1 stores it, and the logits that it gives.

`data/format-1` came from running this file with commit 584459c installed. Never record it again: a
later format gets a folder of its own.
"""

import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx, serialization

import jaxkernels as jk
from jaxkernels import blocks, models
from jaxkernels.nnx import QuantizedWeight

TOKENS, TABLE = np.array([3, 1, 4, 1, 5, 9, 2]), np.array([[1, 0]])


def make_model(seed):
    """With every kind of variable."""
    config = models.Config(
        **dict(vocab_size=16, features=32, hidden_features=32, num_layers=2, max_positions=8),
        **dict(num_heads=2, num_kv_heads=1, head_dim=8, windows=(None, 3)),
        **dict.fromkeys(("qk_norm", "qkv_bias", "out_bias", "mlp_bias"), True),
    )
    model, rng = models.Decoder(config, rngs=nnx.Rngs(0)), np.random.default_rng(seed)
    models.add_lora(model, 2, targets=["qkv"], rngs=nnx.Rngs(0))
    weights = nnx.state(model, nnx.Param)
    nnx.update(model, jax.tree.map(lambda w: w + rng.normal(0, 0.2, w.shape).astype("f"), weights))
    for layer, qtype in zip(model.layers, ("Q8_0", "Q4_0"), strict=True):
        down = layer.feed_forward.down
        down.weight = QuantizedWeight(jk.quantize(down.weight.get_value(), qtype))
    model.init_cache(num_pages=2, page_size=4)
    return model


def step(model, start, end):
    at = np.arange(start, end)
    pages = blocks.Pages(TABLE[0, at // 4] * 4 + at % 4, TABLE, at[-1:] + 1, np.array([0, len(at)]))
    return model.step(TOKENS[at], at, pages)


def logits(model):
    """Of the dense pass; and of the last token, from a cache that holds the others."""
    return np.concatenate([model(TOKENS), step(model, 6, 7)])


if __name__ == "__main__":
    folder, model = Path(sys.argv[1]).resolve(), make_model(seed=1)
    step(model, 0, 6)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "orbax", nnx.state(model))
    stored = serialization.to_bytes(nnx.to_pure_dict(nnx.state(model)))
    (folder / "state.msgpack").write_bytes(stored)
    np.save(folder / "logits.npy", logits(model))
