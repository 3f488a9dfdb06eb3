"""Language models from safetensors or GGUF files, to train and to sample from.

In shapes, `B` is the number of rows in a batch, and `W` the model's width.
"""

from jaxkernels._extras import require as _require

_require(
    "jaxkernels.models",
    "models",
    "flax.nnx",
    *("gguf", "huggingface_hub", "jinja2", "safetensors", "tokenizers", "tqdm"),
)

from jaxkernels.models._config import Config  # noqa: E402
from jaxkernels.models._decoder import Decoder  # noqa: E402
from jaxkernels.models._engine.generate import Completion, generate, rollout, stream  # noqa: E402
from jaxkernels.models._formats.tokenizer import Tokenizer, load_tokenizer  # noqa: E402
from jaxkernels.models._load import load  # noqa: E402
from jaxkernels.models._lora import add_lora, lora_disabled  # noqa: E402
from jaxkernels.models._peft import load_adapter, save_adapter  # noqa: E402
from jaxkernels.models._save import save  # noqa: E402

__all__ = [
    "Completion",
    "Config",
    "Decoder",
    "Tokenizer",
    "add_lora",
    "generate",
    "load",
    "load_adapter",
    "load_tokenizer",
    "lora_disabled",
    "rollout",
    "save",
    "save_adapter",
    "stream",
]
