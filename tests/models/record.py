"""Make the tiny models in `data/`, and record what transformers computes from them.

Needs torch, transformers and peft, which the test suite does not:  python tests/models/record.py
With the names of models, it records only those.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import peft
import safetensors.torch
import tokenizers
import torch
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

DATA = Path(__file__).parent / "data"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
VOCAB_SIZE = 320

TEXTS = [
    "The capital of France is",
    "  It's 12345 o'clock,\r\n\n\tisn't it?  ",
    "naïve café, 日本語, 🙂",
    "<|im_start|>user\nthe<|im_end|>",
    "",
]
MESSAGES = [
    {"role": "user", "content": "What is 2 + 2?"},
    {"role": "assistant", "content": "4"},
    {"role": "user", "content": "And in 日本語?"},
]
TEMPLATE = """\
{{ bos_token or '' }}
{%- for message in messages %}
    {% if message.role == 'tool' %}{% continue %}{% endif %}
<|im_start|>{{ message.role }}
{{ message.content | tojson }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}"""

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


def train_tokenizer(llama):
    """Byte-level BPE, set up as Llama 3's or Qwen's is."""
    digits = r"\p{N}{1,3}" if llama else r"\p{N}"
    words = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
        + digits
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=llama))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(words), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    tokenizer.train_from_iterator([*TEXTS[:2] * 9, TEMPLATE, "user assistant the"], trainer)
    if llama:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
        )
    else:
        tokenizer.normalizer = normalizers.NFC()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<|endoftext|>" if llama else None,
        eos_token="<|im_end|>",
        chat_template=TEMPLATE,
    )


def record_text(tokenizer):
    ids = [tokenizer.encode(text) for text in TEXTS]
    return {
        "texts": TEXTS,
        "ids": ids,
        "decoded": [tokenizer.decode(row, skip_special_tokens=True) for row in ids],
        "messages": MESSAGES,
        "chat": chat(tokenizer, MESSAGES),
    }


def chat(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def greedy(model, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    return ids[len(prompt) :]


def load(source):
    return transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, attn_implementation="eager"
    )


def record_tiny(name, config):
    folder = DATA / name
    shutil.rmtree(folder, ignore_errors=True)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    # The default initialisation leaves norms at 1 and biases at 0, which would hide mistakes.
    for key, weight in model.named_parameters():
        is_gain = "norm" in key and (
            not name.startswith(("gemma", "qwen3_5")) or "linear_attn" in key
        )
        weight.normal_(1.0 if is_gain else 0.0, 0.3 if "norm" in key else 0.15)
    for key, buffer in model.named_buffers():
        if key.endswith("e_score_correction_bias"):
            buffer.normal_(0.0, 0.1)
    model.to(torch.bfloat16).save_pretrained(
        folder, max_shard_size="150KB" if name == "llama" else "1GB"
    )

    model = load(folder)
    tokens = torch.randint(3, config.vocab_size, (2, 20))
    np.save(folder / "logits.npy", model(tokens).logits.numpy())
    prompts = [torch.randint(3, config.vocab_size, (length,)).tolist() for length in (1, 17, 40)]
    recorded = {
        "tokens": tokens.tolist(),
        "prompts": prompts,
        "greedy": [greedy(model, prompt, 20) for prompt in prompts],
    }
    if name in ("llama", "qwen3"):
        tokenizer = train_tokenizer(llama=name == "llama")
        tokenizer.save_pretrained(folder)
        tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
        recorded |= record_text(transformers.AutoTokenizer.from_pretrained(folder))
    (folder / "recorded.json").write_text(json.dumps(recorded) + "\n")


def record_variants():
    """The first logits of the last of the tokens 0, 1, 2 and so on."""
    cases = []
    for name, changes, length in VARIANTS:
        with tempfile.TemporaryDirectory() as folder:
            shutil.copy(DATA / name / "model.safetensors", folder)
            config = json.loads((DATA / name / "config.json").read_text())
            Path(folder, "config.json").write_text(json.dumps(config | changes))
            logits = load(folder)(torch.arange(length)[None]).logits
            cases.append([name, changes, length, logits[0, -1, :16].tolist()])
    (DATA / "variants.json").write_text(json.dumps(cases) + "\n")


def record_vision():
    """The settings and tensor names of vision models, whose text parts are some of the above."""
    sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    sizes |= dict(image_size=8, patch_size=4, depth=1, num_heads=1, out_hidden_size=32)
    kinds = {"gemma3": transformers.Gemma3Config, "mistral": transformers.Mistral3Config}
    kinds |= {"qwen3_5": transformers.Qwen3_5Config, "qwen3_5_moe": transformers.Qwen3_5MoeConfig}
    cases = {}
    for name, kind in kinds.items():
        text = load(DATA / name)
        tied = text.config.tie_word_embeddings
        config = kind(
            text_config=text.config.to_dict(), vision_config=dict(sizes), tie_word_embeddings=tied
        )
        model = transformers.AutoModelForImageTextToText.from_config(config).eval()
        model.model.language_model.load_state_dict(text.model.state_dict())
        model.lm_head.load_state_dict(text.lm_head.state_dict())
        tokens = torch.arange(20)[None]
        torch.testing.assert_close(model(tokens).logits, text(tokens).logits, atol=1e-4, rtol=0)
        layouts = []
        for original in (True, False):
            with tempfile.TemporaryDirectory() as folder:
                model.save_pretrained(folder, save_original_format=original)
                config = json.loads(Path(folder, "config.json").read_text())
                stored = safetensors.torch.load_file(Path(folder, "model.safetensors"))
            # Each name, with the text model's name for the same tensor if it has one.
            own = dict(text.named_parameters()) | {
                key: tensor.float()
                for key, tensor in safetensors.torch.load_file(
                    DATA / name / "model.safetensors"
                ).items()
            }
            layouts.append(
                {
                    key: next((n for n in own if torch.equal(own[n], tensor)), None)
                    for key, tensor in stored.items()
                }
            )
        cases[name] = {"config": config, "layouts": layouts}
    (DATA / "vision.json").write_text(json.dumps(cases) + "\n")


def record_scalings():
    """The first logits of the last token."""
    source, cases = DATA / "llama-biased", []
    tokens = torch.tensor(json.loads((source / "recorded.json").read_text())["tokens"])
    for scaling in SCALINGS:
        with tempfile.TemporaryDirectory() as folder:
            shutil.copy(source / "model.safetensors", folder)
            config = json.loads((source / "config.json").read_text())
            del config["rope_parameters"]
            Path(folder, "config.json").write_text(json.dumps(config | {"rope_scaling": scaling}))
            cases.append([scaling, load(folder)(tokens).logits[0, -1, :16].tolist()])
    (DATA / "scalings.json").write_text(json.dumps(cases) + "\n")


def record_adapters():
    """Adapters that PEFT writes for two of the models, and its logits with them."""
    for name, options in ADAPTERS.items():
        torch.manual_seed(0)
        settings = peft.LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM", **options)
        model, folder = peft.get_peft_model(load(DATA / name), settings), DATA / f"{name}-adapter"
        model.peft_config["default"].base_model_name_or_path = None
        model.save_pretrained(folder)
        (folder / "README.md").unlink()
        saved = json.loads((folder / "adapter_config.json").read_text())
        saved["base_model_name_or_path"] = name
        (folder / "adapter_config.json").write_text(json.dumps(saved) + "\n")
        np.save(folder / "logits.npy", model.eval()(torch.arange(20)[None]).logits[0, -2:].numpy())


def record_gradients():
    """Of the loss with a balance term, in the layout of the model's own file."""
    folder = DATA / "granitemoe"
    model, tokens = (
        load(folder),
        torch.tensor(json.loads((folder / "recorded.json").read_text())["tokens"]),
    )
    model.router_aux_loss_coef = 0.5
    with torch.enable_grad():
        result = model(tokens, labels=tokens, output_router_logits=True)
        result.loss.backward()
    for weight in model.parameters():
        weight.copy_(weight.grad)
    shutil.rmtree(folder := DATA / "granitemoe-gradients", ignore_errors=True)
    model.save_pretrained(folder)
    (folder / "loss.json").write_text(
        json.dumps([result.loss.item(), result.aux_loss.item()]) + "\n"
    )


def record_granite():
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    system = {"role": "system", "content": "Be brief."}  # The template's own has today's date.
    messages = [system, {"role": "user", "content": "Explain why the sky is blue."}]
    prompts, model = [tokenizer.encode(TEXTS[0]), chat(tokenizer, messages)], load(GRANITE)
    recorded = {
        "messages": messages,
        "prompts": prompts,
        "greedy": [greedy(model, p, 24) for p in prompts],
    }
    (DATA / "granite.json").write_text(json.dumps(recorded) + "\n")


def record_smollm2():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    question = [{"role": "user", "content": "Explain why the sky is blue."}]
    prompts = [tokenizer.encode(TEXTS[0]), chat(tokenizer, question)]
    model = load(SMOLLM2)
    recorded = {"prompts": prompts, "greedy": [greedy(model, prompt, 24) for prompt in prompts]}
    (DATA / "smollm2.json").write_text(json.dumps(recorded | record_text(tokenizer)) + "\n")


if __name__ == "__main__":
    with torch.no_grad():
        for name in sys.argv[1:] or CONFIGS:
            record_tiny(name, CONFIGS[name])
        record_variants()
        record_vision()
        record_adapters()
        record_gradients()
        if not sys.argv[1:]:
            record_scalings()
            record_smollm2()
            record_granite()
