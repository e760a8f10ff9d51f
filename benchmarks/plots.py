"""The two plots in docs/performance.md."""

import statistics
from pathlib import Path

import matplotlib.pyplot as plt

FOLDER = Path(__file__).parents[1] / "docs/images"
OURS, PEER = "#1f6feb", "#8b949e"


def _save(figure, axes, name):
    axes.spines[["top", "right"]].set_visible(False)
    figure.tight_layout()
    figure.savefig(FOLDER / name, dpi=110)


def cost(results):
    ours = {f"harmony-sse, {form}": results[f"prose, {form}"]["harmony-sse"] for form in ("parsed", "raw", "tapped")}
    bars = ours | {name: figures for name, figures in results["prose, raw"].items() if name != "harmony-sse"}
    bars = dict(sorted(bars.items(), key=lambda bar: -bar[1]["ratio"]["median"]))
    figure, axes = plt.subplots(figsize=(7.5, 3))
    drawn = axes.barh(
        list(bars),
        [bar["ratio"]["median"] for bar in bars.values()],
        color=[OURS if name in ours else PEER for name in bars],
    )
    axes.bar_label(drawn, fmt="%.2f", padding=3)
    axes.set(xlabel="added CPU per event (json.loads + json.dumps = 1)", title="Cost per event, vLLM's envelope")
    _save(figure, axes, "cost.png")


def latency(results):
    figure, axes = plt.subplots(figsize=(7.5, 3.4))
    for name, label, colour in (
        ("harmony-sse", "harmony-sse", OURS),
        ("bare again", "a second bare run (noise)", PEER),
    ):
        added = {n: [a - b for a, b in zip(runs[name], runs["bare"], strict=True)] for n, runs in results.items()}
        axes.plot(
            list(added), [statistics.median(values) for values in added.values()], "-o", color=colour, label=label
        )
        axes.vlines(
            list(added), list(map(min, added.values())), list(map(max, added.values())), color=colour, alpha=0.4
        )
    axes.axhline(1, color="#cf222e", linestyle=":", label="target")
    axes.set(
        xlabel="open streams", ylabel="added p99 delay (ms)", title="Added latency: median and range of the rounds"
    )
    axes.legend(frameon=False)
    _save(figure, axes, "latency.png")
