"""Make the tiny models in `data/`, and record what transformers computes from them.

Needs torch and transformers, which the test suite does not:  python tests/models/record.py
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

DATA = Path(__file__).parent / "data"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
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
        weight.normal_(1.0 if "norm" in key else 0.0, 0.3 if "norm" in key else 0.15)
    model.to(torch.bfloat16).save_pretrained(
        folder, max_shard_size="150KB" if name == "llama" else "1GB"
    )

    model = load(folder)
    tokens = torch.randint(3, VOCAB_SIZE, (2, 20))
    np.save(folder / "logits.npy", model(tokens).logits.numpy())
    prompts = [torch.randint(3, VOCAB_SIZE, (length,)).tolist() for length in (1, 17, 40)]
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


def record_smollm2():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    question = [{"role": "user", "content": "Explain why the sky is blue."}]
    prompts = [tokenizer.encode(TEXTS[0]), chat(tokenizer, question)]
    model = load(SMOLLM2)
    recorded = {"prompts": prompts, "greedy": [greedy(model, prompt, 24) for prompt in prompts]}
    (DATA / "smollm2.json").write_text(json.dumps(recorded | record_text(tokenizer)) + "\n")


if __name__ == "__main__":
    with torch.no_grad():
        for name, config in CONFIGS.items():
            record_tiny(name, config)
        record_scalings()
        record_smollm2()
