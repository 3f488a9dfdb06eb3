"""Records transformers' rotary tables and results in rope.npz. Needs torch and transformers."""

import json
from pathlib import Path

import numpy as np
import torch
from transformers import LlamaConfig, Qwen2VLTextConfig, Qwen3VLTextConfig
from transformers.models.gptj import modeling_gptj as gptj
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen2_vl import modeling_qwen2_vl as qwen2_vl
from transformers.models.qwen3_vl import modeling_qwen3_vl as qwen3_vl

SHAPE = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
ORIGINAL = {"original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}
LONGROPE = {
    "rope_type": "longrope",
    "factor": 4.0,
    "short_factor": np.linspace(1, 2, 16).tolist(),
    "long_factor": np.linspace(1, 9, 16).tolist(),
    **ORIGINAL,
}
# Each is a table's length and its scaling.
TABLES = [
    (256, {"rope_type": "default"}),
    (256, {"rope_type": "linear", "factor": 4.0}),
    (48, {"rope_type": "dynamic", "factor": 2.0, **ORIGINAL}),
    (256, {"rope_type": "dynamic", "factor": 2.0, **ORIGINAL}),
    (256, YARN),
    (256, {**YARN, "truncate": False, "beta_fast": 8.0, "beta_slow": 2.0}),
    (256, {**YARN, "mscale": 1.0, "mscale_all_dim": 0.7}),
    (256, {**YARN, "attention_factor": 1.25}),
    (
        256,
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            **ORIGINAL,
        },
    ),
    (64, LONGROPE),
    (256, LONGROPE),
]


def table_rows(length, scaling):
    """The rows 1, length / 2 and length - 1."""
    longest = 64 if scaling["rope_type"] == "dynamic" else 256
    config = LlamaConfig(**SHAPE, max_position_embeddings=longest, rope_parameters=dict(scaling))
    positions = torch.tensor([[1, length // 2, length - 1]])
    cos, sin = llama.LlamaRotaryEmbedding(config)(torch.zeros(1), positions)
    return torch.cat([cos[0, :, :16], sin[0, :, :16]], -1)


def main():
    torch.manual_seed(0)
    tables = [(length, {**scaling, "rope_theta": 5000.0}) for length, scaling in TABLES]
    q, k = torch.randn(2, 2, 5, 32), torch.randn(2, 1, 5, 32)  # batch, heads, tokens, head size
    positions = torch.randint(0, 40, (3, 2, 5))
    plain = {"rope_type": "default", "rope_theta": 10000.0}

    config = LlamaConfig(**SHAPE, rope_parameters=dict(plain))
    angles = {"llama": llama.LlamaRotaryEmbedding(config)(q, positions[0])}
    results = {"llama": llama.apply_rotary_pos_emb(q, k, *angles["llama"])}

    config = Qwen2VLTextConfig(**SHAPE, rope_parameters={**plain, "mrope_section": [4, 6, 6]})
    cos, sin = qwen2_vl.Qwen2VLRotaryEmbedding(config)(q, positions)
    if hasattr(qwen2_vl, "apply_multimodal_rotary_pos_emb"):
        results["qwen2_vl"] = qwen2_vl.apply_multimodal_rotary_pos_emb(q, k, cos, sin, [4, 6, 6])
    else:
        results["qwen2_vl"] = qwen2_vl.apply_rotary_pos_emb(q, k, cos, sin)

    config = Qwen3VLTextConfig(**SHAPE, rope_parameters={**plain, "mrope_section": [8, 4, 4]})
    angles["qwen3_vl"] = qwen3_vl.Qwen3VLTextRotaryEmbedding(config)(q, positions)
    results["qwen3_vl"] = qwen3_vl.apply_rotary_pos_emb(q, k, *angles["qwen3_vl"])

    q, k = q.transpose(1, 2), k.transpose(1, 2)
    results = {name: [x.transpose(1, 2) for x in pair] for name, pair in results.items()}
    sin, cos = gptj.create_sinusoidal_positions(40, 16)[positions[0]].chunk(2, -1)
    results["gptj"] = [
        torch.cat([gptj.apply_rotary_pos_emb(x[..., :16], sin, cos), x[..., 16:]], -1)
        for x in (q, k)
    ]

    np.savez_compressed(
        Path(__file__).with_name("rope.npz"),
        scalings=json.dumps(tables),
        tables=torch.stack([table_rows(*table) for table in tables]),
        q=q,
        k=k,
        positions=positions,
        **{f"{name}_angles": torch.stack(pair) for name, pair in angles.items()},
        **{name: torch.cat(pair, dim=2) for name, pair in results.items()},
    )


if __name__ == "__main__":
    main()
