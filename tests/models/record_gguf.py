"""Convert some of the tiny models in `data/` with llama.cpp's own converter.

Needs torch and a checkout of llama.cpp:  python tests/models/record_gguf.py path/to/llama.cpp
"""

import runpy
import sys
from pathlib import Path

DATA = Path(__file__).parent / "data"
# Its own writing of these rearranges their tensors, which no test should have to imitate.
NAMES = "deepseek_v3", "qwen3_5", "qwen3_5_moe"

if __name__ == "__main__":
    checkout = Path(sys.argv[1])
    sys.path[:0] = [str(checkout), str(checkout / "gguf-py")]
    import conversion

    for name in NAMES:
        settings = conversion.ModelBase.load_hparams(DATA / name, False)
        kind = conversion.get_model_class(settings["architectures"][0])
        kind.set_vocab = lambda self: self._set_vocab_none()
        output = ["--outtype", "bf16", "--outfile", str(DATA / f"{name}.gguf")]
        sys.argv = ["convert", str(DATA / name), *output, *["--no-mtp"] * name.startswith("qwen")]
        runpy.run_path(str(checkout / "convert_hf_to_gguf.py"), run_name="__main__")
