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
from tiny_configs import ADAPTERS, CONFIGS, SCALINGS, VARIANTS, VOCAB_SIZE
from tokenizers import decoders, normalizers, pre_tokenizers, processors

DATA = Path(__file__).parent / "data"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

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
    """The settings and tensor names of vision models, whose text parts are tiny models."""
    sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    sizes |= dict(image_size=8, patch_size=4, depth=1, num_heads=1, out_hidden_size=32)
    kinds = {"gemma3": transformers.Gemma3Config, "mistral": transformers.Mistral3Config}
    kinds |= {"qwen3_5": transformers.Qwen3_5Config, "qwen3_5_moe": transformers.Qwen3_5MoeConfig}
    cases = {}
    for name, kind in kinds.items():
        text = load(DATA / name)
        text.config.name_or_path = name  # and not the folder that it came from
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
