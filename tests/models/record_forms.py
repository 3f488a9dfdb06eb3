"""Records the name, type, shape and checksum of each leaf of the state that 0.2.0 added.

The weights are those of the tiny checkpoints, whose logits other tests check. So while these
records hold, state that 0.2.0 stored restores and means the same. Add records, but change none.
"""

import json
import zlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxkernels as jk
from jaxkernels import models
from tests.models.model_files import DATA

RECORDS = DATA / "stored-forms.json"


def model_state(name, adapter=None):
    model = models.load(DATA / name, adapter=adapter and DATA / adapter)
    recurrent = any(layer.is_recurrent for layer in model.layers)
    model.init_cache(num_pages=3, page_size=4, sequences=2 if recurrent else None)
    return nnx.to_pure_dict(nnx.state(model))


def fp8_weight():
    values = (np.arange(5 * 200) % 127).astype(np.uint8).reshape(5, 200).view(jnp.float8_e4m3fn)
    return jk.QuantizedTensor.from_fp8(values, np.float32([[0.5, 3]]))


STATES = {
    "deepseek_v3": partial(model_state, "deepseek_v3", "deepseek_v3-adapter"),
    "deepseek_v3-direct": partial(model_state, "deepseek_v3-direct"),
    "gemma3": partial(model_state, "gemma3"),
    "gpt_oss": partial(model_state, "gpt_oss"),
    "qwen3": partial(model_state, "qwen3", "qwen3-adapter"),
    "qwen3_5_moe": partial(model_state, "qwen3_5_moe"),
    "FP8": fp8_weight,
}


def named_leaves(tree):
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def form(state):
    leaves = {}
    for name, leaf in named_leaves(state).items():
        leaves[name] = f"{leaf.dtype}{list(leaf.shape)}"
        if not name.endswith("rope.table"):  # whose last bits depend on the machine's cosine
            leaves[name] += f" {zlib.crc32(np.asarray(leaf).tobytes()):08x}"
    return leaves


if __name__ == "__main__":
    old = json.loads(RECORDS.read_text()) if RECORDS.exists() else {}
    new = {name: form(make()) for name, make in STATES.items() if name not in old}
    RECORDS.write_text(json.dumps(old | new, indent=1) + "\n")
