"""The README's chart: a row's time beside its fastest peer's and the floor, on its own scale."""

from collections.abc import Iterator
from html import escape

from bench.report.rows import Record, Report, fastest, find, number, title

# A row's module and name; its label; and whether memory bounds it, so that it has a floor.
_ROWS = [
    ("rope", "qk_norm_rope 16384 bfloat16", "QK norm + RoPE, 16k tokens", True),
    ("rope", "qk_norm_rope backward 16384 bfloat16", "its backward pass alone", True),
    ("rms_norm", "add_rms_norm 16384×4096 bfloat16", "add + RMS norm, 16k tokens", True),
    ("attention", "attention 4×2048 and backward", "attention with gradients, 4 × 2k", False),
    (
        "attention",
        "attention 1×16384 and backward, in 8 segments",
        "packed, with gradients, 16k",
        False,
    ),
    ("paged_attention", "decode 64×4096 heads_first", "paged decode, 64 × 4k tokens", True),
    ("paged_attention", "prefill 4×2048 heads_first", "paged prefill, 4 × 2k tokens", False),
    ("linear", "linear 1×4096→28672 Q4_K", "Q4_K linear, one token", True),
    ("sample", "sample top-p 64×151936 float32", "top-p sampling, 64 rows", True),
    ("model", "Qwen3-0.6B bf16 decode 1×1024", "Qwen3-0.6B decode step", True),
    ("model", "Qwen3-8B bf16 decode 1×1024", "Qwen3-8B decode step", True),
    ("model", "Qwen3-8B Q4_K decode 1×1024", "Qwen3-8B Q4_K decode step", True),
    (
        "training",
        "Qwen3-0.6B training step 4×2048, packed as 1500 + 548",
        "Qwen3-0.6B packed training step",
        False,
    ),
    ("model", "SmolLM2-135M Q4_0 decode 1×256", "SmolLM2 Q4_0 decode step", True),
    ("model", "SmolLM2-135M Q4_0 prefill 1×256", "SmolLM2 Q4_0 prefill, 256 tokens", False),
]
_OURS, _PEER, _INK = "#1f6feb", "#b6bec8", "#24292f"
_WIDTH, _LEFT, _LONGEST, _LINE, _BAR = 820, 240, 320, 36, 13  # in pixels


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}"{style}>{escape(words)}</text>'


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def _time(seconds: float) -> str:
    return f"{number(seconds * 1e6)} µs" if seconds < 0.9995e-3 else f"{number(seconds * 1e3)} ms"


def _bars(y: float, row: Record, label: str, memory_bound: bool) -> Iterator[str]:
    peer, floor = fastest(row), row.get("floor", 0) * memory_bound
    ours, theirs = row["ours"], row["peers"][peer]
    scale = _LONGEST / max(ours, theirs, floor)
    yield _text(_LEFT - 8, y + _BAR + 4, label, ' text-anchor="end"')
    for top, seconds, colour, name in ((y, ours, _OURS, ""), (y + _BAR + 1, theirs, _PEER, peer)):
        yield _box(_LEFT, top, seconds * scale, _BAR, colour)
        words = ", ".join(filter(None, [_time(seconds), name]))
        yield _text(_LEFT + max(seconds, floor) * scale + 6, top + _BAR - 2, words)
    if floor:
        yield _box(_LEFT + floor * scale - 1, y - 2, 2, 2 * _BAR + 5, _INK)


def svg(reports: list[Report]) -> str:
    shapes, y = [], 8
    for report in reports:
        found = [(find(report, module, name), *rest) for module, name, *rest in _ROWS]
        if shown := [entry for entry in found if entry[0].get("peers")]:
            shapes.append(_text(10, y + 16, title(report), ' font-weight="bold"'))
            y += _LINE - 8
        for entry in shown:
            shapes += _bars(y, *entry)
            y += _LINE
    for x, width, colour, words in (
        (_LEFT, 20, _OURS, "jaxkernels"),
        (_LEFT + 110, 20, _PEER, "fastest peer"),
        (_LEFT + 230, 2, _INK, "floor: a copy of as many bytes"),
    ):
        shapes += [_box(x, y + 6, width, _BAR, colour), _text(x + width + 6, y + 17, words)]
    size = f'width="{_WIDTH}" height="{y + 30}" viewBox="0 0 {_WIDTH} {y + 30}"'
    font = f'font-family="sans-serif" font-size="12" fill="{_INK}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>'
    return "\n".join([start, _box(0, 0, _WIDTH, y + 30, "#fff"), *shapes, "</svg>\n"])
