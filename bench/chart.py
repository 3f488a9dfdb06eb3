"""The README's chart: each headline row's time, beside its best peer's and the floor."""

from pathlib import Path
from typing import Any

# Row name: its label, and whether memory bounds it, so that its floor means something.
HEADLINES = {
    "qk_norm_rope 16384 bfloat16": ("QK norm + RoPE, 16k tokens", True),
    "qk_norm_rope backward 16384 bfloat16": ("its backward pass", True),
    "add_rms_norm 16384×4096 bfloat16": ("add + RMS norm, 16k tokens", True),
    "decode 64×4096 heads_first": ("paged decode, 64 × 4k tokens", True),
    "prefill 4×2048 heads_first": ("paged prefill, 4 × 2k tokens", False),
    "linear 1×4096→28672 Q4_K": ("Q4_K linear, one token", True),
    "sample top-p 64×151936 float32": ("top-p sampling, 64 rows", True),
    "Qwen3-0.6B bf16 decode 1×1024": ("Qwen3-0.6B decode step", True),
    "Qwen3-8B bf16 decode 1×1024": ("Qwen3-8B decode step", True),
    "Qwen3-8B Q4_K decode 1×1024": ("the same in Q4_K", True),
    "SmolLM2-135M Q4_0 decode 1×256": ("SmolLM2 Q4_0 decode step", True),
    "SmolLM2-135M Q4_0 prefill 1×256": ("SmolLM2 Q4_0 prefill, 256 tokens", False),
}
OURS, PEER, INK = "#1f6feb", "#b6bec8", "#24292f"


def headlines(reports: list[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    """Each device's headline rows that have a peer. A later report's row replaces an earlier's."""
    found: dict[str, dict[str, Any]] = {}
    for report in reports:
        for row in report["rows"]:
            if row["name"] in HEADLINES and row.get("peers"):
                found.setdefault(report["device"], {})[row["name"]] = row
    return {device: [rows[n] for n in HEADLINES if n in rows] for device, rows in found.items()}


def _time(seconds: float) -> str:
    return f"{seconds * 1e6:.3g} µs" if seconds < 0.9995e-3 else f"{seconds * 1e3:.3g} ms"


def draw(groups: dict[str, list[dict[str, Any]]], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    lines = sum(len(rows) + 0.9 for rows in groups.values())
    figure = Figure(figsize=(7.6, 0.36 * lines + 0.4))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-0.72, 1.5), ylim=(lines + 0.5, -0.6))
    axes.set_axis_off()

    def write(x: float, y: float, text: str, size: float = 8, **style: Any) -> None:
        axes.text(x, y, text, size=size, va="center", color=INK, **style)

    y, legend = 0.0, {}
    for device, rows in groups.items():
        write(-0.7, y, device, 9.5, weight="bold")
        y += 0.9
        for row in rows:
            label, memory_bound = HEADLINES[row["name"]]
            peer = min(row["peers"], key=row["peers"].get)
            ours, theirs = row["ours"], row["peers"][peer]
            unit = max(ours, theirs, row["floor"] * memory_bound)  # Each row has its own scale.
            write(-0.02, y, label, 9, ha="right")
            legend["jaxkernels"] = axes.barh(y - 0.19, ours / unit, 0.36, color=OURS)
            legend["best peer"] = axes.barh(y + 0.19, theirs / unit, 0.36, color=PEER)
            floor = row["floor"] / unit * memory_bound
            write(max(ours / unit, floor) + 0.015, y - 0.19, _time(ours), weight="bold")
            write(max(theirs / unit, floor) + 0.015, y + 0.21, f"{_time(theirs)}, {peer}")
            if memory_bound:
                (tick,) = axes.plot([floor] * 2, [y - 0.42, y + 0.42], color=INK, linewidth=1.2)
                legend["floor: a copy of as many bytes"] = tick
            y += 1
    figure.legend(
        legend.values(), legend.keys(), loc="lower center", ncols=3, frameon=False, fontsize=8.5
    )
    # Text stays text, and the same results give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jaxkernels"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
