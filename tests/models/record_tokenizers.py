"""Record what sentencepiece encodes, and what transformers makes of a chat.

Needs both, which the test suite does not:  python tests/models/record_tokenizers.py
"""

import io
import json
import random
from pathlib import Path

import sentencepiece
import transformers
from sentencepiece import sentencepiece_model_pb2

DATA = Path(__file__).parent / "data"
CORPUS = (Path(__file__).parents[2] / "LICENSE").read_text().splitlines()
TEXTS = [
    *("", " ", "The License", " the Work", "  of the   Licensor     or \t\r\n\n any  "),
    *("naïve café, 日本語, 🙂 2004", "<0x41> ssss ▁the", " " * 21 + "You" + "-" * 9),
]
# Gemma adds no space in front, and its runs of white space and HTML tags are user-defined.
KINDS = {
    "llama": {},
    "gemma": dict(add_dummy_prefix=False, user_defined_symbols=["▁▁", "▁▁▁", "\n\n", "<b>"]),
    "no bytes": dict(byte_fallback=False, vocab_size=160),
}

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}: {% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}{% endgeneration %}{% else %}{{ m.content }}{% endif %}"
    "{{ '' if m.content == 'th' else '<|im_end|>' }}e{% endfor %}"
)
ANSWERS = ["the capital", "日本語🙂", "th", "\n\n is ", "4"]


def record_sentencepiece(options):
    common = dict(
        model_type="bpe",
        vocab_size=420,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=(model := io.BytesIO()), **common | options
    )
    proto = sentencepiece_model_pb2.ModelProto.FromString(model.getvalue())
    for piece in proto.pieces:  # as in Llama 2, where runs of spaces tie for the lowest score
        if piece.type == 1 and len(piece.piece) > 1 and not piece.piece.strip("▁"):
            piece.score = -1e9
    processor = sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())
    texts = TEXTS + random.Random(0).sample(CORPUS, 12)
    if "user_defined_symbols" in options:
        texts.append("a<b>the <b> Work\n\n\nYou")
    return {
        "tokens": [piece.piece for piece in proto.pieces],
        "scores": [int(piece.score) for piece in proto.pieces],
        "token_type": [piece.type for piece in proto.pieces],
        "texts": texts,
        "ids": (ids := processor.encode(texts)),
        "decoded": [processor.decode(row) for row in ids],
    }


def record_chat():
    tokenizer = transformers.AutoTokenizer.from_pretrained(DATA / "llama")
    turns = [("user", "And 日?", "assistant", answer) for answer in ANSWERS]
    messages = [{"role": t[i], "content": t[i + 1]} for t in turns for i in (0, 2)]

    def chat(messages, template, **options):
        return tokenizer.apply_chat_template(messages, chat_template=template, **options)

    trimming = TEMPLATE.replace("m.content }}", "m.content | trim }}")
    return {
        "template": TEMPLATE,
        "messages": messages,
        "masked": dict(chat(messages, TEMPLATE, return_assistant_tokens_mask=True)),
        "continued": {
            template: chat(messages[:8], template, continue_final_message=True, return_dict=False)
            for template in (TEMPLATE, trimming)
        },
    }


if __name__ == "__main__":
    recorded = {kind: record_sentencepiece(options) for kind, options in KINDS.items()}
    for name, value in (("sentencepiece", recorded), ("chat", record_chat())):
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        (DATA / f"{name}.json").write_text(text + "\n", encoding="utf-8")
