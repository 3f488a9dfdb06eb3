"""The README's figures: a few rows, each against its fastest peer."""

from bench.report.rows import Record, Report, family, fastest, find, markdown, ratio, title

_CUDNN = "plain JAX with cuDNN, in bfloat16"
# A row's module and name; its label; and what its XLA peer is.
_ROWS = [
    ("model", "Qwen3-0.6B bf16 decode 1×1024", "Qwen3-0.6B decode, bfloat16", _CUDNN),
    ("model", "Qwen3-8B bf16 decode 1×1024", "Qwen3-8B decode, bfloat16", _CUDNN),
    ("model", "Qwen3-8B Q4_K decode 1×1024", "Qwen3-8B decode, Q4_K", _CUDNN),
    (
        "training",
        "Qwen3-0.6B training step 4×2048, packed as 1500 + 548",
        "Qwen3-0.6B training step, packed rows",
        _CUDNN,
    ),
    (
        "attention",
        "attention 4×2048 and backward, in segments of 1500 and 548",
        "packed attention and its gradients",
        "plain JAX",
    ),
    (
        "model",
        "SmolLM2-135M Q4_0 decode 1×256",
        "SmolLM2-135M decode, Q4_0",
        "plain JAX, in float32",
    ),
]


def _comparison(row: Record, plain: str) -> list[str]:
    if peer := fastest(row):
        return [ratio(row["speedups"][peer]), plain if peer.startswith("XLA") else family(peer)]
    return []


def table(reports: list[Report]) -> str:
    lines = []
    for report in reports:
        machine = title(report)
        for module, name, label, plain in _ROWS:
            if comparison := _comparison(find(report, module, name), plain):
                lines.append([machine, label, *comparison])
                machine = ""
    return markdown(["machine", "work", "our speed", "against"], lines) if lines else ""
