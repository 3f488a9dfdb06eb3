"""GGUF files that hold only a tokenizer."""

import json

import gguf

from jaxkernels import models
from tests.models.model_files import DATA

SENTENCEPIECE = json.loads((DATA / "sentencepiece.json").read_bytes())


def write_vocabulary(path, *, other_keys=None, **keys):
    """`keys` go under `tokenizer.ggml`."""
    writer = gguf.GGUFWriter(path, "llama")
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    for key, value in (keys | (other_keys or {})).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def sentencepiece_tokenizer(folder, kind="llama", **changes):
    model = SENTENCEPIECE[kind]
    keys = dict(model="llama", tokens=model["tokens"], token_type=model["token_type"])
    keys["scores"] = [float(score) for score in model["scores"]]
    if kind == "gemma":
        keys["add_space_prefix"] = False
    return models.load_tokenizer(write_vocabulary(folder / "m.gguf", **keys | changes))
