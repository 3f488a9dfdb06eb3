"""Decoders from safetensors or GGUF files, to train and to sample from."""

from jaxkernels._extras import require as _require

_require(
    "jaxkernels.models",
    "models",
    "flax.nnx",
    *("gguf", "huggingface_hub", "jinja2", "safetensors", "tokenizers"),
)

from jaxkernels.models._config import Config  # noqa: E402
from jaxkernels.models._decoder import Decoder  # noqa: E402
from jaxkernels.models._engine.generate import generate, stream  # noqa: E402
from jaxkernels.models._formats.tokenizer import Tokenizer, load_tokenizer  # noqa: E402
from jaxkernels.models._load import load  # noqa: E402
from jaxkernels.models._lora import add_lora  # noqa: E402

__all__ = [
    "Config",
    "Decoder",
    "Tokenizer",
    "add_lora",
    "generate",
    "load",
    "load_tokenizer",
    "stream",
]
