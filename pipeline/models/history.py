"""The models of an output in order of time, including those that an earlier release stored without a record."""

import re
from typing import Any

from pipeline.models import portable
from pipeline.models.model import DESCRIPTION_FILE
from pipeline.models.model_card import ABOUT_FILE
from pipeline.models.publication import Publication, list_publications
from pipeline.models.records import (
    HISTORY_DIRECTORY,
    ModelRecord,
    describe_weights,
    list_records,
    read_record,
    sort_records,
    update_record,
)
from pipeline.models.stored import StoredModel
from pipeline.storage import files
from pipeline.storage.artifact import MANIFEST_NAME, ManifestEntry
from pipeline.storage.output import Output

RETAINED_MODEL_COUNT = 3  # on each side of the current model


def _list_artifact_keys(output: Output, parent: str) -> list[str]:
    """Return the keys of the artifacts in the directory `parent`, oldest manifest first."""
    stats = files.list_files(output.get_path(parent))
    paths = sorted(stats, key=lambda path: stats[path].mtime)
    return [match[1] for path in paths if (match := re.fullmatch(rf"([0-9a-f]{{16}})/{MANIFEST_NAME}", path))]


def _infer_records(output: Output, keys: list[str]) -> list[ModelRecord]:
    """Return what the manifests and the publications tell about those of the models `keys` that exist."""
    records: dict[str, Any] = {}
    for stored in (StoredModel(output, key) for key in keys):
        if stored.exists:
            records[stored.key] = describe_weights(stored) | {"video_count": stored.artifact.metadata.get("videos")}
    if not records:
        return []
    for key in _list_artifact_keys(output, "evaluations"):
        if record := records.get(output.open_artifact(f"evaluations/{key}", ManifestEntry).metadata.get("model")):
            record["evaluation"] = f"evaluations/{key}"
    for publication in list_publications(output):
        history = publication.read_history()
        about = files.read_json(files.join(publication.directory, ABOUT_FILE)) or {}
        for entry in filter(None, map(history.get, ("previous", "current"))):
            if record := records.get(entry["model"]):
                if about.get("weights") == record["weights"]:
                    record["video_count"] = about["videos"]
                record |= {"publication": publication.name} | entry
    for record in records.values():
        if "evaluation" in record:
            record["metrics"] = output.open_artifact(record["evaluation"], ManifestEntry).metadata.get("metrics", {})
    return list(records.values())


def list_models(output: Output) -> list[ModelRecord]:
    """Return a record of every model, oldest first. A model that only served as the base of fusion is left out."""
    records = list_records(output)
    known_keys = {key for record in records for key in (record["model"], record.get("base"))}
    other_keys = [key for key in _list_artifact_keys(output, "models") if key not in known_keys]
    return sort_records([*records, *_infer_records(output, other_keys)])


def infer_encoders(publication: Publication, stored: StoredModel) -> dict[str, Any] | None:
    """Return the encoders of a model whose record lacks them, if those of the published model must be the same."""
    published = files.read_json(files.join(publication.directory, DESCRIPTION_FILE)) or {"encoders": {}}
    description = stored.description
    if not description["modalities"].keys() <= published["encoders"].keys():
        return None
    encoders = {name: published["encoders"][name] for name in description["modalities"]}
    if published["weights"] != description["weights"]:
        for name, encoder in encoders.items():
            if _list_artifact_keys(stored.output, f"features/{name}") != [encoder["key"]]:
                return None
    return portable.resolve_encoder_paths(encoders, publication.directory)


def record_earlier_models(publication: Publication) -> None:
    """Write the records that an earlier release did not, before the encoders and card in `publication` are replaced."""
    output = publication.output
    current_key = publication.read_current().get("model")
    if not current_key or read_record(output, current_key):
        return
    about = files.read_json(files.join(publication.directory, ABOUT_FILE)) or {}
    for record in sorted(list_models(output), key=lambda record: record["model"] == current_key):
        stored = StoredModel(output, record["model"])
        if "encoders" in record or not stored.exists:
            continue
        if about.get("weights") == record["weights"]:
            files.write_json(files.join(stored.directory, ABOUT_FILE), about)
        if encoders := infer_encoders(publication, stored):
            record["encoders"] = portable.pack_encoders(encoders, output.get_path(HISTORY_DIRECTORY))
        update_record(stored, record)


def list_retained_models(publication: Publication, records: list[ModelRecord]) -> list[ModelRecord]:
    """Return the models of `publication` that `clean` keeps.

    They are the current model, the one that it replaced, the last run's, and the newest few that were not held back,
    both before the current one and, after a rollback, after it.
    """
    history = publication.read_history()
    keys = {history[name]["model"] for name in ("current", "previous", "latest") if history.get(name)}
    older: list[str] = []
    newer: list[str] = []
    group = older
    for record in records:
        if record["model"] == history.get("current", {}).get("model"):
            group = newer
        elif record.get("publication") == publication.name and not record.get("held_back"):
            group.append(record["model"])
    keys.update(older[-RETAINED_MODEL_COUNT:], newer[-RETAINED_MODEL_COUNT:])
    return [record for record in records if record["model"] in keys]
