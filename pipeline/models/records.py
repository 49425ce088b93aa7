"""OUTPUT/history: a record of each model, which outlives the model, and the files of the models' custom encoders."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import Any, TypedDict

from pipeline.models.stored import StoredModel
from pipeline.storage import files
from pipeline.storage.artifact import IO_THREAD_COUNT
from pipeline.storage.output import Output

HISTORY_DIRECTORY = "history"
_RECORD_FILE = re.compile(r"([0-9a-f]{16})\.json")


class ModelRecord(TypedDict, total=False):
    """The keys are stored. The record of an earlier release's model has only some of them."""

    model: str  # its key
    base: str | None  # the key of the model that fusion extended
    weights: str  # the name of its weights file, which `--force train` may change under the same key
    created_at: str  # ISO 8601, in UTC
    sequence: int  # orders the models of one second
    publication: str  # the name of the publication that it was trained for; `compare` has none
    job: str  # the signature of its job
    settings: dict[str, Any]  # by dotted job key
    settings_key: str  # a hash of the settings, concepts and encoders
    data_key: str  # a hash of the training videos, their features and their labels
    video_count: int | None
    subset: str | None  # the setting that restricted its corpus
    encoders: dict[str, Any]  # as in a published description, with paths relative to HISTORY_DIRECTORY
    evaluation: str  # the directory of its last evaluation
    metrics: dict[str, float]
    held_back: dict[str, Any] | None  # the comparison that it last failed


def read_record(output: Output, key: str) -> ModelRecord:
    """Return the model's record, which is empty if there is none."""
    return files.read_json(output.get_path(HISTORY_DIRECTORY, f"{key}.json")) or ModelRecord()


def describe_weights(stored: StoredModel) -> ModelRecord:
    """Return the fields of a record that follow from the model's weights file."""
    entry = stored.artifact.entries["weights"]
    created_at = datetime.fromtimestamp(entry.mtime // 10**9, UTC).isoformat()
    return {"model": stored.key, "weights": entry.file_name, "created_at": created_at, "sequence": entry.mtime}


def update_record(stored: StoredModel, fields: ModelRecord) -> ModelRecord:
    """Add `fields` to the model's record, and return it. The file is written only if it changes."""
    previous = read_record(stored.output, stored.key)
    record = previous | fields
    if record.get("weights") != stored.description["weights"]:
        record |= describe_weights(stored)
        record["sequence"] = time.time_ns()
    if record != previous:
        files.write_json(stored.output.get_path(HISTORY_DIRECTORY, f"{stored.key}.json"), record)
    return record


def sort_records(records: list[ModelRecord]) -> list[ModelRecord]:
    return sorted(records, key=lambda record: (record["created_at"], record["sequence"]))


def list_records(output: Output) -> list[ModelRecord]:
    """Return the stored records, oldest first."""
    matches = map(_RECORD_FILE.fullmatch, files.list_files(output.get_path(HISTORY_DIRECTORY), recursive=False))
    with ThreadPoolExecutor(IO_THREAD_COUNT) as pool:
        records = pool.map(lambda key: read_record(output, key), [match[1] for match in matches if match])
        return sort_records([record for record in records if record])
