"""The settings of the tiny models and adapters that `record.py` makes."""

import transformers

VOCAB_SIZE = 320
COMMON = dict(
    vocab_size=VOCAB_SIZE,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    max_position_embeddings=256,
    bos_token_id=0,
    eos_token_id=2,
)
CONFIGS = {
    "llama": transformers.LlamaConfig(
        **COMMON,
        num_attention_heads=4,
        num_key_value_heads=2,
        rms_norm_eps=1e-5,
        rope_parameters=dict(
            rope_type="llama3",
            rope_theta=5000.0,
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=32,
        ),
    ),
    "llama-biased": transformers.LlamaConfig(
        **{**COMMON, "num_hidden_layers": 1},
        num_attention_heads=2,
        attention_bias=True,
        mlp_bias=True,
        tie_word_embeddings=True,
    ),
    "qwen2": transformers.Qwen2Config(
        **COMMON,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        use_sliding_window=True,
        sliding_window=8,
        max_window_layers=1,
    ),
    "qwen3": transformers.Qwen3Config(
        **COMMON,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=16,
        tie_word_embeddings=True,
        rope_parameters=dict(
            rope_type="yarn", rope_theta=1e4, factor=4.0, original_max_position_embeddings=64
        ),
    ),
}

# Prompts pass these models' windows, and stay within LongRoPE's short factors.
SMALL = COMMON | dict(
    vocab_size=96,
    intermediate_size=64,
    num_attention_heads=4,
    num_key_value_heads=2,
    pad_token_id=0,
)
GEMMA = SMALL | dict(hidden_size=32, head_dim=16, sliding_window=8, query_pre_attn_scalar=16)
CONFIGS |= {
    "mistral": transformers.MistralConfig(
        **SMALL | dict(hidden_size=32), head_dim=16, sliding_window=8
    ),
    "phi3": transformers.Phi3Config(
        **SMALL,
        sliding_window=11,
        original_max_position_embeddings=64,
        rope_parameters=dict(
            rope_type="longrope",
            rope_theta=1e4,
            partial_rotary_factor=0.75,
            short_factor=[1 + i / 4 for i in range(6)],
            long_factor=[2.0 + i for i in range(6)],
        ),
    ),
    "gemma3": transformers.Gemma3TextConfig(
        **GEMMA | dict(num_hidden_layers=3),
        layer_types=["sliding_attention", "full_attention", "sliding_attention"],
        rope_parameters=dict(
            full_attention=dict(rope_type="linear", factor=8.0, rope_theta=1e6),
            sliding_attention=dict(rope_type="default", rope_theta=100.0),
        ),
    ),
    # For the worked example in docs/adding-a-model.md.
    "gemma2": transformers.Gemma2Config(
        **GEMMA | dict(query_pre_attn_scalar=9),
        attn_logit_softcapping=2.0,
        final_logit_softcapping=3.0,
    ),
}
MIXTURE = SMALL | dict(hidden_size=32, head_dim=16, num_local_experts=6, num_experts_per_tok=2)
CONFIGS |= {
    "qwen3_moe": transformers.Qwen3MoeConfig(
        **MIXTURE, moe_intermediate_size=32, norm_topk_prob=True
    ),
    "qwen3_moe-mixed": transformers.Qwen3MoeConfig(
        **MIXTURE,
        moe_intermediate_size=8,
        mlp_only_layers=[0],
        use_sliding_window=True,
        sliding_window=8,
    ),
    "granitemoe": transformers.GraniteMoeConfig(
        **MIXTURE | dict(intermediate_size=32, rms_norm_eps=0.25),
        embedding_multiplier=3.0,
        residual_multiplier=0.375,
        attention_multiplier=0.125,
        logits_scaling=1.5,
        tie_word_embeddings=True,
    ),
    # Its experts are square, as the real ones are. GGUF has no key for a limit, so it is 7.
    "gpt_oss": transformers.GptOssConfig(
        **MIXTURE | dict(intermediate_size=32),
        sliding_window=8,
        rope_parameters=dict(
            rope_type="yarn",
            rope_theta=1e3,
            factor=4.0,
            truncate=False,
            original_max_position_embeddings=64,
        ),
    ),
}
LATENT = SMALL | dict(
    hidden_size=32,
    num_key_value_heads=4,
    kv_lora_rank=32,
    qk_rope_head_dim=8,
    qk_nope_head_dim=32,
    v_head_dim=16,
    moe_intermediate_size=32,
    n_routed_experts=8,
    num_experts_per_tok=3,
    first_k_dense_replace=1,
)
# The heads of a delta net are three to a key, so that GGUF's order of them is not its own inverse.
HYBRID = SMALL | dict(
    hidden_size=32,
    head_dim=32,
    layer_types=["linear_attention", "full_attention"],
    linear_num_key_heads=2,
    linear_num_value_heads=6,
    linear_key_head_dim=32,
    linear_value_head_dim=32,
)
CONFIGS |= {
    "deepseek_v3": transformers.DeepseekV3Config(
        **LATENT,
        q_lora_rank=32,
        n_group=4,
        topk_group=2,
        rope_parameters=dict(
            rope_type="yarn",
            rope_theta=1e4,
            factor=4.0,
            mscale=1.0,
            mscale_all_dim=1.0,
            original_max_position_embeddings=64,
        ),
    ),
    "deepseek_v3-direct": transformers.DeepseekV3Config(
        **LATENT | dict(num_hidden_layers=1, first_k_dense_replace=0, moe_intermediate_size=8),
        q_lora_rank=None,
        n_group=1,
        topk_group=1,
        n_shared_experts=2,
        norm_topk_prob=False,
        rope_interleave=False,
        attention_bias=True,
        rms_norm_eps=0.25,
    ),
    "qwen3_5": transformers.Qwen3_5TextConfig(**HYBRID, tie_word_embeddings=True),
    "qwen3_5_moe": transformers.Qwen3_5MoeTextConfig(
        **{key: value for key, value in HYBRID.items() if key != "intermediate_size"},
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=32,
        shared_expert_intermediate_size=64,
    ),
}
# Other settings for the same weights, and how many tokens to give each.
VARIANTS = [
    ("mistral", {"sliding_window": None}, 20),
    ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}, 20),
    ("phi3", {}, 64),
    ("phi3", {}, 65),
    ("phi3", {"rope_parameters": None, "rope_theta": 25e4, "sliding_window": None}, 20),
    ("gemma3", {"query_pre_attn_scalar": 5, "final_logit_softcapping": 2.0}, 20),
    ("gemma3", {"layer_types": None, "rope_parameters": None}, 20),
    ("gpt_oss", {"swiglu_limit": 0.5, "layer_types": None, "rope_parameters": None}, 20),
]

ADAPTERS = {
    "qwen3": dict(
        r=2,
        lora_alpha=3,
        target_modules=["q_proj", "v_proj", "up_proj", "down_proj"],
        rank_pattern={"v_proj": 3},
        alpha_pattern={"layers.1.mlp.down_proj": 1},
    ),
    "phi3": dict(r=2, lora_alpha=1, target_modules="all-linear", use_rslora=True),
    "deepseek_v3": dict(
        r=2, target_modules=["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
    ),
    "qwen3_5": dict(r=2, target_modules="all-linear"),
}

# Each replaces the RoPE settings of "llama-biased", in the spelling of transformers 4.
FACTORS = {"short_factor": [1 + i / 8 for i in range(16)], "long_factor": [4.0] * 16}
SCALINGS = [
    {"type": "linear", "factor": 2.0},
    {"type": "dynamic", "factor": 2.0},
    {"rope_type": "yarn", "factor": 4.0, "beta_fast": 8, "truncate": False},
    {"rope_type": "longrope", "original_max_position_embeddings": 64, **FACTORS},
]
