"""Formats the commands' results for a terminal."""

import logging
import sys
from collections.abc import Sequence
from typing import Any

from rich.filesize import decimal as format_size

from pipeline.apps.prediction_text import format_interval, sanitize_text
from pipeline.errors import format_count, format_truncated_list
from pipeline.progress import format_duration

_METRIC_LABELS = {
    "map": "mAP",
    "map_judged": "mAP on the videos in the ground truth",
    "map_seconds": "mAP over seconds",
    "temporal_map": "temporal mAP",
    "precision_at_10": "P@10",
    "gap": "GAP",
    "label_precision": "precision of the pseudo labels",
    "label_recall": "recall of the pseudo labels",
    "selection_precision": "precision of the kept examples",
}
_METRIC_LABELS_WITHOUT_GROUND_TRUTH = {"held_out_agreement": "mAP against held-out pseudo labels"}
_RANKING_METRICS = ("map", "precision_at_10", "precision_at_100", "gap")
_SELECTION_METRICS = ("selection_precision", "selection_recall", "selection_map")


class _LogFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = "note" if record.levelno >= logging.WARNING else self.formatTime(record, "%H:%M:%S")
        return f"{prefix}: {sanitize_text(record.getMessage())}"


def configure_logging(verbose: bool) -> None:
    """Print warnings to standard error as notes, and with `verbose` the INFO messages too."""
    handler = logging.StreamHandler()
    handler.setFormatter(_LogFormatter())
    logger = logging.getLogger("pipeline")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if verbose else logging.WARNING)


def _format_cell(value: Any) -> str:
    if isinstance(value, int | float):
        return f"{value:.3f}" if isinstance(value, float) else f"{value:,}"
    return sanitize_text("" if value is None else str(value))


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Print one line per row, never wrapped or truncated as rich's tables are. Numbers are right-aligned."""
    columns = []
    for index, title in enumerate(header):
        cells = [title, *(_format_cell(row[index]) for row in rows)]
        justify = str.rjust if any(isinstance(row[index], int | float) for row in rows) else str.ljust
        width = max(map(len, cells))
        columns.append([justify(cell, width) for cell in cells])
    for line in zip(*columns, strict=True):
        print("  ".join(line).rstrip())


def print_notes(notes: list[str]) -> None:
    for note in notes:
        print(f"note: {sanitize_text(note)}", file=sys.stderr)


def _print_metrics(metrics: dict[str, float], baselines: dict[str, dict[str, float]]) -> None:
    """Print the main metrics, with a column for each baseline that any of them has."""
    labels = _METRIC_LABELS if _METRIC_LABELS.keys() & metrics.keys() else _METRIC_LABELS_WITHOUT_GROUND_TRUTH
    names = [name for name in labels if name in metrics]
    columns = {"value": metrics, "chance": baselines["chance"], "zero-shot": baselines["zero_shot"]}
    columns = {header: values for header, values in columns.items() if values.keys() & set(names)}
    if names:
        rows = [[labels[name], *(values.get(name) for values in columns.values())] for name in names]
        print_table(["metric", *columns], rows)


def print_run_summary(result: dict[str, Any]) -> None:
    columns = ["computed", "reused", "failed", "precision"]
    print_table(["stage", *columns], [[name, *map(stage.get, columns)] for name, stage in result["stages"].items()])
    if "matches" in result:
        print_table(["concept", "matching training videos"], list(result["matches"].items()))
    _print_metrics(result["metrics"], result["baselines"])


def print_status(result: dict[str, Any]) -> None:
    columns = ["computed", "reused", "failed"]
    rows = [[name, *map(stage.get, columns), result["why"].get(name)] for name, stage in result["stages"].items()]
    print_table(["stage", "to compute", "reused", "failed", "why"], rows)
    if not result["why"]:
        print("Everything is up to date.")
    elif result["seconds"] is None:
        print("No rates are measured yet. A run with limit=200 measures them, and its features are reused.")
    else:
        core_hours = f"{result['core_hours']:,.{0 if result['core_hours'] >= 100 else 2}f} core-hours"
        core_hours = "under 0.01 core-hours" if result["core_hours"] < 0.01 else core_hours
        print(f"About {format_duration(result['seconds'])} ({core_hours}) at the rates measured so far.")
        if result["unmeasured_stages"]:
            print(f"That omits the stages that were never timed: {', '.join(result['unmeasured_stages'])}.")
    pending = f" The run will write about {format_size(result['bytes'])} more." if result["bytes"] else ""
    print(f"The job's stored results take {format_size(result['stored_bytes'])}.{pending}")


def print_search_hits(hits: list[dict[str, Any]]) -> None:
    header = ["score", "id", *(["when"] if hits and "start" in hits[0] else []), "title"]
    rows = [hit | {"title": (hit["title"] or "")[:80], "when": format_interval(hit)} for hit in hits]
    print_table(header, [[row[name] for name in header] for row in rows])


def print_suggestions(rows: list[dict[str, Any]]) -> None:
    columns = ["concept", "videos", "uploaders", "picturable"]
    if any(row["coherence"] is not None for row in rows):
        columns.append("coherence")
    print_table([*columns, "synonyms"], [[*map(row.get, columns), ", ".join(row["synonyms"])] for row in rows])


def print_comparison(result: dict[str, Any], requested_metrics: list[str] | None) -> None:
    rows = result["rows"]
    measured = list(dict.fromkeys(name for row in rows for name in row["metrics"]))
    preferred = requested_metrics or _RANKING_METRICS + _SELECTION_METRICS
    names = [name for name in preferred if name in measured] or measured
    cells = [[*row["variant"].values(), *map(row["metrics"].get, names)] for row in rows]
    print_table([*rows[0]["variant"], *names], cells)
    print(f"Every metric is in {result['csv']}.")


def _format_changes(changes: dict[str, dict[str, Any]]) -> str:
    assignments = [f"{name}={'null' if change['to'] is None else change['to']}" for name, change in changes.items()]
    return format_truncated_list(assignments, max_count=4, quote="")


def _format_model_state(row: dict[str, Any]) -> str:
    if row["is_current"]:
        return "current"
    states = {"held back": row["held_back"], "unavailable": not row["can_promote"]}
    return ", ".join(state for state, applies in states.items() if applies)


def print_history(rows: list[dict[str, Any]]) -> None:
    metrics = {"map": "mAP", "held_out_agreement": "label agreement"}
    metrics = {name: label for name, label in metrics.items() if any(name in row["metrics"] for row in rows)}
    cells = [
        [
            row["model"],
            row["created_at"][:16].replace("T", " "),
            row["video_count"],
            *map(row["metrics"].get, metrics),
            _format_model_state(row),
            _format_changes(row["changed_settings"]),
        ]
        for row in rows
    ]
    print_table(["model", "created (UTC)", "videos", *metrics.values(), "state", "changed settings"], cells)
    for row in rows:
        if row["held_back"]:
            print(f"Model {row['model']} was held back: {row['held_back']}.")
    if not all(row["can_promote"] for row in rows):
        print("An unavailable model cannot be promoted: it was removed, or an earlier release recorded no encoders.")


def print_promotion(result: dict[str, Any]) -> None:
    if result["previous"] == result["model"]:
        print(f"{result['directory']} is already model {result['model']}.")
    else:
        replaced = f", in place of {result['previous']}" if result["previous"] else ""
        print(f"{result['directory']} is now model {result['model']}{replaced}.")


def print_clean_items(items: list[dict[str, Any]]) -> None:
    print_table(["size", "what", "path"], [[format_size(item["bytes"]), item["what"], item["path"]] for item in items])


def print_clean_summary(result: dict[str, Any]) -> None:
    if removed := [item for item in result["items"] if item["removed"]]:
        print_clean_items(removed)
    print(f"Removed {format_count(result['removed'], 'unused result[s]')} ({format_size(result['bytes'])}).", end=" ")
    print(f"Compacted {format_count(result['shards_before'], 'shard[s]')} into {result['shards']:,}.")
    if retained := [item for item in result["items"] if not item["removed"]]:
        print("These results are unused but were kept. --yes removes them.")
        print_clean_items(retained)


def print_fetch_summary(result: dict[str, Any]) -> None:
    file_count = format_count(result["files"], "file[s]")
    print(f"{file_count} ({result['downloaded']:,} new) with {format_count(result['videos'], 'video[s]')}.")
    if result["next"]:
        print(f"{format_count(result['urls'], 'of them [is|are]')} on YouTube. Get their titles with:")
        print(f"  {result['next']}")
