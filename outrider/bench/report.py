"""Shows the figures as tables and as a chart."""

from pathlib import Path

from matplotlib.figure import Figure
from rich.console import Console
from rich.table import Table

from outrider.server.errors import Json

_COLUMNS = {
    "decode_tokens_per_second": "decode\ntokens/s",
    "prompt_tokens_per_second": "prompt\ntokens/s",
    "first_token_ms": "first token\nms",
    "first_token_p99_ms": "first token\np99 ms",
    "gap_ms": "gap\nms",
    "gap_p99_ms": "gap\np99 ms",
}


def print_run(run: Json) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    table = Table("task", title=f"{run['concurrency']} at a time: {run['tokens_per_second']:.1f} tokens/s end to end")
    for heading in _COLUMNS.values():
        table.add_column(heading, justify="right")
    for name, speeds in [*run["tasks"].items(), ("overall", run["overall"])]:
        table.add_row(name, *("-" if speeds[key] is None else f"{speeds[key]:.1f}" for key in _COLUMNS))
    console.print(table)
    notes = {
        "Accepted by position": [f"{share:.0%}" for share in run["acceptance_by_position"]],
        "Accepted by source": [f"{name} {x['accepted']} of {x['drafted']}" for name, x in run["by_source"].items()],
        "A step, prompts included": [f"{phase} {ms:.1f} ms" for phase, ms in run["step_ms"].items()],
        "Not cold! Tokens from the server's cache": [str(run["cached_tokens"])] if run["cached_tokens"] else [],
        f"{len(run['errors'])} failed, the first with": run["errors"][:1],
    }
    for heading, parts in notes.items():
        if parts:
            console.print(f"{heading}: {', '.join(parts)}")


def draw_chart(report: Json, path: Path) -> None:
    runs, first = report["runs"], report["runs"][0]
    decode_speeds = {task: speeds["decode_tokens_per_second"] or 0 for task, speeds in first["tasks"].items()}
    acceptance = {str(position): 100 * rate for position, rate in enumerate(first["acceptance_by_position"][:12], 1)}
    bars_by_title = {
        f"Decode tokens/s, {first['concurrency']} at a time": decode_speeds,
        "End-to-end tokens/s, by concurrency": {str(run["concurrency"]): run["tokens_per_second"] for run in runs},
        "Drafts accepted up to a position, %": acceptance,
        "A step, ms": first["step_ms"],
    }
    panels = [(title, bars) for title, bars in bars_by_title.items() if bars]
    figure = Figure(figsize=(4.5 * len(panels), 3.5), layout="constrained")
    figure.suptitle(report["model"], parse_math=False)
    for axes, (title, bars) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        axes.bar_label(axes.bar(range(len(bars)), list(bars.values())), fmt="%.3g", fontsize=8)
        axes.set_xticks(range(len(bars)), list(bars), parse_math=False)
        axes.set_title(title)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)
