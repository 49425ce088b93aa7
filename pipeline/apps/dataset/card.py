"""The data set card: a README.md with the YAML header that the Hugging Face Hub and `datasets` read."""

import glob
import logging
import re
from typing import Any

import polars as pl
import yaml

from pipeline.apps.review.run_results import RunResults
from pipeline.models.model_card import escape_markdown, format_table
from pipeline.storage import files
from pipeline.storage.hashing import hash_to_key

_SIZE_CATEGORIES = ("n<1K", "1K<n<10K", "10K<n<100K", "100K<n<1M", "1M<n<10M", "10M<n<100M", "100M<n<1B")
_CHECKSUM_LINE = "<!-- webly replaces this card at the next export, unless it is edited. Checksum: {} -->\n"
_UNSIGNED_CARD = re.compile(r"---\nconfigs:\n(.*\n){2,6}---\n\nwebly assigned the concepts in this data set.*\n.*\n")
_EVIDENCE = {
    "title": "The video has a pseudo label for the concept, which is {origin}.",
    "content": "The model finds the concept in the video's frames or audio.",
    "mark": "The job's annotations mark the pair as right. Their author is not recorded.",
}
_COLUMNS = {
    "`concept`, `label`": "The concept's name, and its index. A video with several concepts has a row for each.",
    "`score`": "The estimated probability that the concept is present, or 1 for an annotated pair.",
    "`evidence`": "The kinds of evidence above, joined by `+`.",
    "`id`, `path`, `title`, `url`": "The source video.",
    "`start`, `end`": "The clip's interval in the source video, in seconds.",
    "`split`": "The source video's split in the job that made the labels: `train` or `test`.",
}
_USAGE = """\
```python
import datasets

dataset = datasets.load_dataset("DIRECTORY_OR_REPOSITORY", split="{split}")
dataset = dataset.cast_column("{video}", datasets.Video(decode=False))  # omit this line if torchcodec is installed
row = dataset[0]
print(dataset.features["{label}"].int2str(row["{label}"]), row["{video}"]["path"])
```"""

_log = logging.getLogger(__name__)


def _describe_labels(run: RunResults, rows: pl.DataFrame) -> str:
    origin = "given in a table" if run.job.labels else "matched in its title or other text"
    evidence = [
        [f"`{name}`", f"{rows['evidence'].str.contains(name).sum():,}", meaning.format(origin=origin)]
        for name, meaning in _EVIDENCE.items()
    ]
    method = run.model.artifact.metadata.get("method")
    modalities = ", ".join(map(escape_markdown, run.model.description["modalities"]))
    summary = (
        f"webly scored {run.catalog.count_videos():,} videos with a classifier of the modalities {modalities}"
        f"{f', trained on noisy pseudo labels with the method `{method}`' if method else ''}. "
        "It combined each score with the video's pseudo labels and any annotations, kept the probable pairs of video "
        "and concept, and cut each video to the concept's moment. Duplicate videos are included once."
    )
    quality = "The model was not measured against ground truth."
    if (mean_ap := run.evaluation.get("metrics", {}).get("map")) is not None:
        split = "test" if run.scanner.feature_store.evaluated_split == "test" else "training"
        quality = f"On the {split} videos, the model's mAP against the job's ground truth is {mean_ap:.3f}."
    quality += " The precision of the labels in this data set was not measured."
    return "\n\n".join([summary, format_table(["Evidence", "Clips", "Meaning"], evidence), quality])


def _render_card(run: RunResults, rows: pl.DataFrame, header: dict[str, Any], usage: str) -> str:
    size_index = min(max(len(str(len(rows))) - 3, 0), len(_SIZE_CATEGORIES) - 1)
    header = {
        "task_categories": ["video-classification"],
        "annotations_creators": ["machine-generated"],
        "size_categories": [_SIZE_CATEGORIES[size_index]],
        "tags": ["video", "webly", "model-labelled"],
        **header,
    }
    counts = dict(rows["concept"].value_counts().iter_rows())
    concepts = [
        [str(index), escape_markdown(name), f"{counts.get(name, 0):,}"] for index, name in enumerate(run.model_concepts)
    ]
    sections = {
        "# Model-labelled video clips": f"{len(rows):,} clips from {rows['id'].n_unique():,} videos. "
        "**The labels are model-labelled, and are not ground truth.** Some are wrong, a clip may show concepts that "
        "it has no row for, and no split is a test set. The source videos' licenses are not recorded.",
        "## How the labels were made": _describe_labels(run, rows),
        "## Loading": usage,
        "## Columns": format_table(["Column", "Meaning"], [list(item) for item in _COLUMNS.items()]),
        "## Concepts": format_table(["Label", "Concept", "Clips"], concepts),
    }
    body = "\n\n".join(f"{heading}\n\n{text}" for heading, text in sections.items())
    return f"---\n{yaml.safe_dump(header, sort_keys=False, allow_unicode=True)}---\n\n{body}\n\n"


def _append_checksum(card: str, export_name: str) -> str:
    return card + _CHECKSUM_LINE.format(hash_to_key(export_name, card))


def _write_card(directory: str, card: str, export_name: str) -> None:
    """Write README.md, unless there is one that the user or another export than `export_name` has written."""
    location = files.join(directory, "README.md")
    existing = files.read(location).decode(errors="replace") if files.stat(location) else ""
    is_unedited = existing == _append_checksum(existing.rpartition("<!--")[0], export_name)
    if not existing or is_unedited or _UNSIGNED_CARD.fullmatch(existing):
        files.write(location, _append_checksum(card, export_name).encode())
    else:
        _log.warning("%s was edited or is not from this export, so it is kept. Delete it to get a new card.", location)


def write_directory_card(run: RunResults, rows: pl.DataFrame, directory: str, split_names: list[str]) -> None:
    """The class names are in the tables and not in the header, so that a card that the user edits cannot get stale."""
    data_files = [{"split": name, "path": f"{name}/*"} for name in split_names]
    usage = _USAGE.format(split=next(iter(split_names), "train"), video="video", label="label")
    usage += "\n\nThe split `pseudo_labeled` has the videos that the model was not trained on."
    header = {"configs": [{"config_name": "default", "data_files": data_files}]}
    _write_card(directory, _render_card(run, rows, header, usage), "")


def write_shard_card(run: RunResults, rows: pl.DataFrame, location: str, shard_names: list[str]) -> None:
    """Write the card beside the shards of the export at `location`. Only its header can declare their class names."""
    dtypes = {pl.String: "string", pl.Int64: "int64"}
    schema = rows.drop("file_name").schema
    fields = [{"name": name, "dtype": dtypes.get(dtype.base_type(), "float64")} for name, dtype in schema.items()]
    class_names = {str(index): name for index, name in enumerate(run.model_concepts)}
    features = [
        {"name": "mp4", "dtype": "video"},
        {"name": "cls", "dtype": {"class_label": {"names": class_names}}},
        {"name": "json", "struct": fields},
        *({"name": name, "dtype": "string"} for name in ("__key__", "__url__")),
    ]
    data_files = [{"split": "train", "path": list(map(glob.escape, shard_names))}]
    header = {"configs": [{"config_name": "default", "data_files": data_files}], "dataset_info": {"features": features}}
    usage = _USAGE.format(split="train", video="mp4", label="cls")
    usage += "\n\nThe columns below are in each sample's `json`, and `cls` repeats `label`."
    _write_card(files.get_parent(location), _render_card(run, rows, header, usage), files.get_name(location))
