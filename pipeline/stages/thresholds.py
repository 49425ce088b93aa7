"""A job's precision targets, and the thresholds that are fitted to them for each model that it publishes."""

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from pipeline.errors import InputError, format_count, format_truncated_list
from pipeline.evaluation import curves
from pipeline.evaluation.statistics import ScoreStatistics, read_statistics
from pipeline.models.publication import MAIN_PUBLICATION, Publication
from pipeline.models.records import read_record
from pipeline.models.stored import StoredModel
from pipeline.models.thresholds import (
    THRESHOLDS_FILE,
    ThresholdRecords,
    compute_threshold_logits,
    read_threshold_records,
    read_thresholds,
)
from pipeline.readers.concepts import Concept
from pipeline.storage import files
from pipeline.storage.artifact import ManifestEntry

CALIBRATION_WARNING = (
    "A threshold from the calibration is not measured, and promises no precision: it assumes that the scores are "
    "probabilities, and a concept whose name or titles mislead can be almost all false positives. To measure it, set "
    "`truth`, or use Check its precision in `webly review`."
)
_BASIS_DESCRIPTIONS = {
    curves.TRUTH: "the truth",
    curves.ANNOTATIONS: "random annotations",
    curves.CALIBRATION: "the calibration",
}

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PrecisionTargets:
    """The field names are stored."""

    default: float | None = None  # of the concepts that are not in `concepts`; None leaves them at 0.5
    concepts: dict[str, float | None] = field(default_factory=dict)  # None exempts a concept from `default`

    def get_target(self, concept: str) -> float | None:
        return self.concepts.get(concept, self.default)


def _get_targets_location(publication: Publication) -> str:
    suffix = publication.name.removeprefix(MAIN_PUBLICATION)
    return publication.output.get_path("models", f"precision-targets{suffix}.json")


def read_targets(publication: Publication) -> PrecisionTargets:
    location = _get_targets_location(publication)
    document = files.read_json(location)
    if document is None and files.stat(location):
        raise InputError(f"{location} is damaged. Run `webly export JOB thresholds` with --save again, or delete it.")
    return PrecisionTargets(**document or {})


def write_targets(publication: Publication, targets: PrecisionTargets) -> None:
    files.write_json(_get_targets_location(publication), {"default": targets.default, "concepts": targets.concepts})


def copy_renamed_targets(publication: Publication, concepts: Iterable[Concept]) -> None:
    """Give each concept without a target that of its latest former name. Earlier models still use the former name."""
    targets = read_targets(publication)
    inherited = {
        concept.name: targets.concepts[name]
        for concept in concepts
        for name in concept.former_names
        if name in targets.concepts and concept.name not in targets.concepts
    }
    if inherited:
        write_targets(publication, PrecisionTargets(targets.default, targets.concepts | inherited))


def write_threshold_records(directory: str, weights_file: str, records: ThresholdRecords) -> None:
    """Store the thresholds of the weights `weights_file` in a model's directory. No records delete the file."""
    location = files.join(directory, THRESHOLDS_FILE)
    document = {"weights": weights_file, "concepts": records}
    if not records:
        files.delete_file(location)
    elif files.read_json(location) != document:
        files.write_json(location, document)


def read_reusable_records(stored: StoredModel) -> ThresholdRecords:
    """Return the model's records, or none if the file is damaged or of earlier weights and is to be replaced."""
    document = files.read_json(files.join(stored.directory, THRESHOLDS_FILE)) or {}
    return document["concepts"] if document.get("weights") == stored.description["weights"] else {}


def create_record(point: dict[str, Any], target: float | None) -> dict[str, Any]:
    """Return what is stored for a point of a curve that has a `basis`."""
    return {name: point[name] for name in ("threshold", "precision", "recall", "basis")} | {"target": target}


def find_statistics(stored: StoredModel) -> ScoreStatistics | None:
    """Return the statistics of the model's last evaluation, if it has any."""
    directory = read_record(stored.output, stored.key).get("evaluation")
    if not directory:
        return None
    return read_statistics(stored.output.open_artifact(directory, ManifestEntry), stored.description["weights"])


def _fit_records(stored: StoredModel, targets: dict[str, float]) -> ThresholdRecords:
    """Return a record for each concept in `targets`. Until the model is evaluated, they are provisional."""
    statistics = find_statistics(stored)
    if not statistics:
        point = {"precision": None, "recall": None, "basis": curves.CALIBRATION}
        return {
            name: create_record(point | {"threshold": target}, target) | {"is_provisional": True}
            for name, target in targets.items()
        }
    names = stored.description["concepts"]
    points = curves.select_points(statistics.build_curves(), np.array([targets.get(name, np.inf) for name in names]))
    points = points.with_columns(basis=pl.lit(statistics.basis))
    rows = zip(names, points.to_dicts(), strict=True)
    return {name: create_record(point, targets[name]) for name, point in rows if name in targets}


def update_thresholds(publication: Publication, stored: StoredModel) -> None:
    """Fit the thresholds that `stored` lacks for the publication's targets. Those without a target are left alone."""
    targets = read_targets(publication)
    description = stored.description
    old_records = read_reusable_records(stored)
    records = {}
    missing_targets = {}
    for name in description["concepts"]:
        target = targets.get_target(name)
        record = old_records.get(name)
        if record and record.get("target") == target and not record.get("is_provisional"):
            records[name] = record
        elif target is not None:
            missing_targets[name] = target
    if missing_targets:
        records |= _fit_records(stored, missing_targets)
    write_threshold_records(stored.directory, description["weights"], records)


def copy_thresholds(source_directory: str, stored: StoredModel) -> None:
    """Give the copy of a model the thresholds of its source, apart from those that this job has fitted."""
    source_records = read_threshold_records(source_directory)
    records = {name: create_record(record, None) for name, record in source_records.items()}
    records |= {name: record for name, record in read_reusable_records(stored).items() if record.get("target")}
    write_threshold_records(stored.directory, stored.description["weights"], records)


def describe_records(records: ThresholdRecords) -> list[str]:
    """Return notes on the basis of the thresholds, and on the concepts that have none."""
    notes = []
    counts = Counter(record["basis"] for record in records.values() if record["threshold"] is not None)
    if counts:
        parts = [f"{count:,} from {_BASIS_DESCRIPTIONS[basis]}" for basis, count in counts.most_common()]
        notes.append(f"Thresholds: {', '.join(parts)}.")
    if names := [name for name, record in records.items() if record["threshold"] is None]:
        notes.append(
            f"No threshold reaches the precision for {format_count(len(names), 'concept[s]')}: "
            f"{format_truncated_list(names)}. With saved thresholds, such a concept is never a positive."
        )
    if any(record.get("is_provisional") for record in records.values()):
        notes.append("The model has no evaluation to fit its thresholds on. A `webly run` without --until adds one.")
    elif curves.CALIBRATION in counts:
        notes.append(CALIBRATION_WARNING)
    return notes


def load_threshold_logits(stored: StoredModel) -> np.ndarray:
    """Return the (concepts,) log-odds from which an export counts a positive, and log the notes on saved ones."""
    for note in describe_thresholds(stored):
        _log.warning(note)
    return compute_threshold_logits(read_thresholds(stored.directory), stored.description["concepts"])


def describe_thresholds(stored: StoredModel | None) -> list[str]:
    """Return the notes on a model's stored thresholds, if it has any."""
    if not stored or not files.stat(files.join(stored.directory, THRESHOLDS_FILE)) or not stored.exists:
        return []
    return describe_records(read_reusable_records(stored))
