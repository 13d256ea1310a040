"""Shows a comparison as tables, as JSON and as a plot."""

import json
import math
from dataclasses import asdict
from pathlib import Path

from rich.console import Console
from rich.table import Table

from trl_fused.cli.record import FORMAT_VERSION, Record
from trl_fused.cli.verdict import Curves, Difference, curves, differences

_UNPLOTTED = ("learning_rate", "num_tokens", "train_loss")


def report(records: dict[str, Record], precision: str, folder: Path) -> bool:
    """Judges the first two runs, sets any other beside the second, and returns whether the two agree."""
    console = Console(markup=False, highlight=False, emoji=False)
    finished = {name: curves(record) for name, record in records.items() if not record.out_of_memory}
    first, second = list(records)[:2]
    gaps = {
        name: differences(lines, finished[second], precision)
        for name, lines in finished.items()
        if name != second and second in finished
    }
    if finished:
        console.print(_metric_table(finished, gaps, first))
    if any(record.peak_gib for record in records.values()):
        console.print(_cost_table(records))
    for name, record in records.items():
        if record.out_of_memory:
            console.print(f"The {name} run ran out of memory.")
        elif name != first and (apart := [gap.metric for gap in gaps.get(name, []) if not gap.agrees]):
            console.print(f"{name} differs in {', '.join(apart)}. docs/differences.md lists where it is meant to.")

    apart = [gap.metric for gap in gaps.get(first, []) if not gap.agrees]
    verdict = "not compared" if first not in gaps else "different" if apart else "same"
    folder.mkdir(parents=True, exist_ok=True)
    content = {
        "format_version": FORMAT_VERSION,
        "verdict": verdict,
        "precision": precision,
        "differences": {name: [asdict(gap) | {"agrees": gap.agrees} for gap in each] for name, each in gaps.items()},
        "runs": {name: asdict(record) for name, record in records.items()},
    }
    # JSON has no NaN or infinity; they become null.
    (folder / "comparison.json").write_text(
        json.dumps(json.loads(json.dumps(content), parse_constant=lambda _: None), indent=1)
    )
    if finished:
        _plot(finished, folder / "comparison.png")
    console.print(f"Wrote comparison.json{' and comparison.png' * bool(finished)} to {folder}", soft_wrap=True)
    sentences = {
        "same": f"SAME: {first} and {second} agree within the tolerance for {precision} precision.",
        "different": f"DIFFERENT: {first} and {second} disagree in {', '.join(apart)}.",
        "not compared": "NOT COMPARED: try a smaller --per_device_train_batch_size or --max_length.",
    }
    console.print(sentences[verdict], style="bold green" if verdict == "same" else "bold red", soft_wrap=True)
    return verdict == "same"


def _metric_table(runs: dict[str, Curves], gaps: dict[str, list[Difference]], judged: str) -> Table:
    table = Table(title="Last values, and the largest difference over all steps")
    table.add_column("metric", no_wrap=True)
    headings = [
        *runs,
        *("difference" if name == judged else f"from {name}" for name in gaps),
        *["allowed"] * (judged in gaps),
    ]
    for heading in headings:
        table.add_column(heading, justify="right", overflow="fold")
    by_metric = {name: {gap.metric: gap for gap in each} for name, each in gaps.items()}
    for metric in next(iter(runs.values())):
        cells = [f"{lines[metric][max(lines[metric])]:.6g}" if metric in lines else "" for lines in runs.values()]
        cells += [f"{each[metric].largest:.1e}" if metric in each else "" for each in by_metric.values()]
        gap = by_metric.get(judged, {}).get(metric)
        cells += [] if gap is None else ["any" if gap.tolerance is None else f"{gap.tolerance:.1e}"]
        table.add_row(metric, *cells, style=None if gap is None or gap.agrees else "red")
    return table


def _cost_table(records: dict[str, Record]) -> Table:
    table = Table("run", "median step", "peak memory")
    for name, record in records.items():
        seconds, gib = record.step_seconds, record.peak_gib
        table.add_row(name, "" if seconds is None else f"{seconds:.3f} s", "" if gib is None else f"{gib:.2f} GiB")
    return table


def _plot(runs: dict[str, Curves], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    metrics = [name for name in next(iter(runs.values())) if not name.endswith(_UNPLOTTED)]
    rows = max(1, math.ceil(len(metrics) / 4))
    figure = Figure(figsize=(12, 2.2 * rows + 0.4), layout="constrained")
    styles = [("-", 5.0, "#9ecae1"), ("-", 1.3, "#d94801"), (":", 1.3, "black")]
    for index, metric in enumerate(metrics, 1):
        axes = figure.add_subplot(rows, 4, index, title=metric)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        for (name, lines), (style, width, colour) in zip(runs.items(), styles, strict=False):
            points = lines.get(metric, {})
            label = name if index == 1 else None
            axes.plot(
                list(points), list(points.values()), style, lw=width, c=colour, marker=".", ms=2 * width, label=label
            )
    figure.legend(loc="outside upper center", ncols=len(runs), frameon=False)
    figure.supxlabel("step")
    figure.savefig(path, dpi=80)
