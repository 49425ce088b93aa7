"""The directories of an output that hold a usable model, and the history of each."""

import dataclasses
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.errors import InputError
from pipeline.models import portable
from pipeline.models.model import DESCRIPTION_FILE
from pipeline.models.model_card import ABOUT_FILE
from pipeline.models.records import HISTORY_DIRECTORY, read_record
from pipeline.models.stored import StoredModel
from pipeline.models.thresholds import THRESHOLDS_FILE
from pipeline.storage import files
from pipeline.storage.output import Output

MAIN_PUBLICATION = "model"
TRIAL_SUFFIX = "-trial"
MIRRORED_FILES = (ABOUT_FILE, THRESHOLDS_FILE)  # JSON files that a publication copies from its stored model
_CURRENT_FIELDS = ("model", "job", "video_count", "subset", "evaluation")
_HISTORY_FILE = re.compile(r"history(-.+)?\.json")


@dataclass(frozen=True)
class Publication:
    """`OUTPUT/model`, or `OUTPUT/model-NAME` for a second job file or a trial."""

    output: Output
    name: str = MAIN_PUBLICATION

    @property
    def directory(self) -> str:
        return self.output.get_path(self.name)

    @property
    def _history_path(self) -> str:
        return self.output.get_path("models", f"history{self.name.removeprefix(MAIN_PUBLICATION)}.json")

    def has_model(self) -> bool:
        return files.stat(files.join(self.directory, DESCRIPTION_FILE)) is not None

    def read_history(self) -> dict[str, Any]:
        """Return the entries `current`, `previous` and `latest`, where they exist.

        `latest` is the model of the last run. It differs from `current` after a promotion, or if it is `held_back`.

        An entry has the key of a `model` and the signature of its `job`. It may have the directory of its
        `evaluation`, its `job_file`, its `video_count`, and the `subset` setting that restricted its corpus.
        """
        return files.read_json(self._history_path) or {}

    def read_current(self) -> dict[str, Any]:
        return self.read_history().get("current", {})

    def read_video_count(self) -> float:
        """Return the size of the published model's corpus, or infinity if an earlier release did not record it."""
        about = files.read_json(files.join(self.directory, ABOUT_FILE)) or {}
        return self.read_current().get("video_count", about.get("videos", math.inf))

    def copy_model(self, stored: StoredModel) -> None:
        """Make the directory a copy of a stored model, with the encoders of its record. Equal files are not written."""
        directory = self.directory
        encoders = read_record(self.output, stored.key)["encoders"]
        encoders = portable.resolve_encoder_paths(encoders, self.output.get_path(HISTORY_DIRECTORY))
        encoders = portable.pack_encoders(encoders, directory)
        description = stored.description
        weights = files.join(directory, description["weights"])
        is_intact = files.stat(weights) and files.compute_checksum(weights) in description["weights"]
        published_description = files.read_json(files.join(directory, DESCRIPTION_FILE))
        if not is_intact or published_description != description | {"encoders": encoders}:
            dataclasses.replace(stored.load(), encoders=encoders).save(directory)
            portable.remove_unused_encoders(encoders, directory)
        self.mirror_files(stored)

    def mirror_files(self, stored: StoredModel) -> None:
        """Copy the stored model's MIRRORED_FILES into the directory, and delete those that it lacks."""
        for name in MIRRORED_FILES:
            document = files.read_json(files.join(stored.directory, name))
            location = files.join(self.directory, name)
            if document is None:
                files.delete_file(location)
            elif document != files.read_json(location):
                files.write_json(location, document)

    def refresh_current(self, stored: StoredModel) -> None:
        """Update the directory and the history after a change to the files or the record of `stored`, if current."""
        history = self.read_history()
        if history.get("current", {}).get("model") == stored.key:
            self.mirror_files(stored)
            self._record_current(stored, None, history["latest"])

    def publish_model(self, stored: StoredModel, job_file: str | None, latest: dict[str, Any]) -> None:
        """Make a stored model current. The caller holds the output's lease.

        `job_file` is the encoded path of the job file that owns the directory, and `latest` the entry of that name.
        """
        self.copy_model(stored)
        self._record_current(stored, job_file, latest)

    def _record_current(self, stored: StoredModel, job_file: str | None, latest: dict[str, Any]) -> None:
        record: dict[str, Any] = dict(read_record(self.output, stored.key))
        history = self.read_history()
        current = history.get("current", {})
        entry = {name: record[name] for name in _CURRENT_FIELDS if record.get(name) is not None}
        updated_history = {
            "current": entry | {"job_file": job_file or current.get("job_file")},
            "previous": history.get("previous") if current.get("model") == stored.key else current,
            "latest": latest,
        }
        if updated_history != history:
            files.write_json(self._history_path, updated_history)


@dataclass(frozen=True)
class PublishedModel:
    """The result of the publish stage."""

    publication: Publication
    model: StoredModel | None  # the one that readers use; None while its key is unknown
    held_back: dict[str, Any] | None = None  # why the job's newest model is not current
    conflict: str | None = None  # why the current model cannot score the job's features

    def check_readable(self) -> None:
        if self.conflict:
            raise InputError(self.conflict)


def list_publications(output: Output) -> list[Publication]:
    """Return the publications that have a history, the main one first."""
    matches = map(_HISTORY_FILE.fullmatch, files.list_files(output.get_path("models"), recursive=False))
    return [
        Publication(output, name) for name in sorted(MAIN_PUBLICATION + (match[1] or "") for match in matches if match)
    ]


def find_publication(output: Output, field: str, *values: str, entry_name: str = "current") -> Publication | None:
    """Return the first publication whose entry `entry_name` has one of `values` in `field`."""
    publications = list_publications(output)
    return next((item for item in publications if item.read_history().get(entry_name, {}).get(field) in values), None)


def find_held_back_model(current: StoredModel) -> dict[str, str] | None:
    """Return the key (`model`) and the `reason` of the last run's model, if the gate kept `current` instead."""
    publication = find_publication(current.output, "model", current.key)
    latest = publication.read_history().get("latest", {}) if publication else {}
    regression = latest.get("held_back") and read_record(current.output, latest["model"]).get("held_back")
    return {"model": latest["model"], "reason": regression["reason"]} if regression else None


def is_superseded(output: Output, key: str) -> bool:
    """Return whether `key` is the last run's model, or its base, and was held back or replaced by a promotion."""
    for publication in list_publications(output):
        history = publication.read_history()
        latest = history.get("latest", {})
        if key in (latest.get("model"), latest.get("base")) and latest["model"] != history["current"]["model"]:
            return True
    return False


def find_other_owner(output: Output, job_file: str | None, signature: str | None) -> str | None:
    """Return the name of the job file whose model is in OUTPUT/model, if that is another file and still exists.

    A job that is given as a mapping has no `job_file`, and is recognized by its `signature`.
    """
    history = Publication(output).read_history()
    current = history.get("current", {})
    signatures = (current.get("job"), history.get("latest", {}).get("job"))
    if not current.get("job_file") or (not job_file and signature in signatures):
        return None
    path = Path(job_file or "python")
    owner = Path(decode_job_file(output, current["job_file"], str(path.parent)))
    return owner.name if owner.name != path.name and owner.exists() else None


def get_sibling_publication(output: Output, job_file: str | None) -> Publication:
    """Return the publication of a job whose output has another owner."""
    return Publication(output, f"{MAIN_PUBLICATION}-{Path(job_file or 'python').stem}")


def encode_job_file(output: Output, job_file: str) -> str:
    """Return the path to record, which stays valid if the project is moved."""
    return os.path.basename(job_file) if files.is_uri(output.location) else os.path.relpath(job_file, output.location)


def decode_job_file(output: Output, recorded_path: str, job_directory: str) -> str:
    return os.path.normpath(
        os.path.join(job_directory if files.is_uri(output.location) else output.location, recorded_path)
    )
