"""Lists the models of a job's output, and makes any of them current."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.config.document import JobLike, read_document
from pipeline.config.loading import load_job
from pipeline.errors import InputError, format_truncated_list
from pipeline.features.search.current_index import retarget_index
from pipeline.models import portable
from pipeline.models.history import infer_encoders, list_models, record_earlier_models
from pipeline.models.publication import (
    TRIAL_SUFFIX,
    Publication,
    encode_job_file,
    find_other_owner,
    get_sibling_publication,
)
from pipeline.models.records import HISTORY_DIRECTORY, ModelRecord, read_record, update_record
from pipeline.models.stored import StoredModel
from pipeline.stages.thresholds import describe_thresholds, update_thresholds
from pipeline.storage import marker
from pipeline.storage.output import Output, open_writer


def _open_publication(job: JobLike, overrides: Sequence[str]) -> Publication:
    """Return the job's publication. Only a job file's `output` is read, so its inputs need not exist any more."""
    job_file = None if isinstance(job, Mapping) else os.path.abspath(job)
    location = read_document(job, overrides)["output"]
    if not isinstance(location, str):
        raise InputError(f"output: expected a directory or a URI, not {location!r}.")
    marker.read_marker(location)  # raises for a file or a newer format
    output = Output(location)
    signature = None if job_file else load_job(job, overrides).compute_signature()
    has_other_owner = find_other_owner(output, job_file, signature)
    return get_sibling_publication(output, job_file) if has_other_owner else Publication(output)


def _list_job_models(publication: Publication) -> list[ModelRecord]:
    """Return the output's models, oldest first, except those of other job files."""
    names = (publication.name, publication.name + TRIAL_SUFFIX, None)
    current_key = publication.read_current().get("model")
    records = list_models(publication.output)
    records = [record for record in records if record.get("publication") in names or record["model"] == current_key]
    if not records:
        raise InputError(f"This job has no model in {publication.output.location}. Run it first.")
    return records


def _find_obstacle(publication: Publication, record: ModelRecord) -> str | None:
    """Return why the model cannot be promoted, or None if it can."""
    stored = StoredModel(publication.output, record["model"])
    if not stored.exists:
        return "its files were removed or are damaged"
    if "encoders" not in record and infer_encoders(publication, stored) is None:
        return "the release that trained it did not record its encoders"
    return None


def _compare_settings(previous: ModelRecord, record: ModelRecord) -> dict[str, dict[str, Any]]:
    if "settings" not in previous or "settings" not in record:
        return {}
    old = previous["settings"]
    new = record["settings"]
    return {name: {"from": old.get(name), "to": new.get(name)} for name in old | new if old.get(name) != new.get(name)}


def history(job: JobLike, *overrides: str) -> list[dict[str, Any]]:
    """Return a row for each of the job's models, oldest first.

    A row has `model`, `created_at`, `video_count`, `metrics`, `is_current`, `can_promote`, `held_back` (the reason, or
    None), and `changed_settings`: by job key, the values `from` the previous row and `to` this one.
    """
    publication = _open_publication(job, overrides)
    records = _list_job_models(publication)
    current_key = publication.read_current().get("model")
    return [
        {
            "model": record["model"],
            "created_at": record["created_at"],
            "video_count": record["video_count"],
            "metrics": record.get("metrics", {}),
            "is_current": record["model"] == current_key,
            "changed_settings": _compare_settings(records[max(index - 1, 0)], record),
            "held_back": (record.get("held_back") or {}).get("reason"),
            "can_promote": _find_obstacle(publication, record) is None,
        }
        for index, record in enumerate(records)
    ]


def _select_model(publication: Publication, prefix: str) -> ModelRecord:
    """Return the record of the one model whose key starts with `prefix`, which has to be promotable."""
    matches = [record for record in _list_job_models(publication) if prefix and record["model"].startswith(prefix)]
    if not matches:
        raise InputError(f"No model of this job has a key that starts with '{prefix}'. `webly history` lists them.")
    if len(matches) > 1:
        keys = format_truncated_list([record["model"] for record in matches])
        raise InputError(f"'{prefix}' is the start of several model keys: {keys}. Give more digits.")
    if obstacle := _find_obstacle(publication, matches[0]):
        raise InputError(f"Model {matches[0]['model']} cannot be promoted: {obstacle}.")
    return matches[0]


def promote(job: JobLike, model: str, *overrides: str) -> dict[str, Any]:
    """Make a stored model current. `model` is its key in `history`, or a unique prefix of that.

    It stays current until a run has a different model. The result has the keys `model` and `previous`, the
    `directory` that now holds the model, and `notes`.
    """
    publication = _open_publication(job, overrides)
    output = publication.output
    _list_job_models(publication)  # raises before a lease creates a directory for a job that has never run
    with open_writer(output.location) as writer:
        publication = Publication(Output(output.location), publication.name)  # without the cached manifests
        record = _select_model(publication, model)
        stored = StoredModel(publication.output, record["model"])
        marker.upgrade_marker(output.location)
        record_earlier_models(publication)
        if "encoders" not in read_record(output, stored.key):
            encoders = infer_encoders(publication, stored) or {}
            record["encoders"] = portable.pack_encoders(encoders, output.get_path(HISTORY_DIRECTORY))
            update_record(stored, record)
        record = update_record(stored, {"publication": publication.name})
        previous = publication.read_history()
        latest = previous.get("latest") or previous.get("current") or {"model": stored.key}
        job_file = None if isinstance(job, Mapping) else encode_job_file(output, os.path.abspath(job))
        writer.check_lease()
        update_thresholds(publication, stored)
        publication.publish_model(stored, job_file, latest | {"held_back": False})
        notes = [*retarget_index(stored, record["encoders"]), *describe_thresholds(stored)]
    if latest.get("settings") not in (None, record.get("settings_key")):
        notes.append(
            "The last run had other settings or concepts than this model. Restore them in the job file, "
            "or else the next change of the data trains a model with the newer ones."
        )
    previous_key = previous.get("current", {}).get("model")
    return {"model": stored.key, "previous": previous_key, "directory": publication.directory, "notes": notes}
