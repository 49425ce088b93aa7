"""Each concept's precision-recall curve on its best basis, and the saving of thresholds that are chosen on it."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from pipeline.apps.review.candidates import compute_candidates, read_cached_candidates
from pipeline.apps.review.check_curves import MIN_RANDOM_CHECKS, build_check_curves, list_curve_checks
from pipeline.apps.review.check_log import CheckLog
from pipeline.apps.review.live_annotations import LiveAnnotations
from pipeline.apps.review.precision import PrecisionEstimator, compute_sample_key
from pipeline.apps.review.run_results import RunResults
from pipeline.errors import InputError
from pipeline.evaluation import curves
from pipeline.models.publication import Publication, find_publication
from pipeline.models.thresholds import ThresholdRecords
from pipeline.readers.annotations.pairs import get_concept_indices
from pipeline.stages import thresholds
from pipeline.storage.output import open_writer


@dataclass(frozen=True)
class ConceptCurves:
    points: pl.DataFrame  # with CURVE_SCHEMA
    concepts: pl.DataFrame  # by column: concept, basis, and the `positive_count` of the basis

    def select_thresholds(self, precision: float) -> pl.DataFrame:
        """Return a row per concept with its point for the target `precision`, and its highest `max_precision`."""
        points = curves.select_points(self.points, np.full(len(self.concepts), precision))
        maxima = self.points.group_by("column").agg(max_precision=pl.col("expected_precision").max())
        return self.concepts.hstack(points).join(maxima, on="column", how="left", maintain_order="left").drop("column")

    def get_points(self, column: int) -> pl.DataFrame:
        """Return one concept's curve, by descending threshold."""
        start, end = self.points["column"].search_sorted(pl.Series([column, column + 1], dtype=pl.Int32), "left")
        return self.points[start:end]


def _load_estimator(run: RunResults, columns: list[int]) -> PrecisionEstimator | None:
    """Return None, and so score no video, unless the log has enough videos of one of `columns` under this model."""
    log = CheckLog(run)
    sample_key = compute_sample_key(run)
    samples = (log.get_samples(run.model_concepts[column]).get(sample_key, {}) for column in columns)
    if not run.job.reviewed or all(len(sample) < MIN_RANDOM_CHECKS for sample in samples):
        return None
    candidates = read_cached_candidates(run) or compute_candidates(run)
    estimator = PrecisionEstimator(run, candidates, log)
    estimator.set_verdicts(LiveAnnotations(run, candidates.positive_pairs).snapshot.annotations.verdicts)
    return estimator


def build_concept_curves(run: RunResults, estimator: PrecisionEstimator | None = None) -> ConceptCurves:
    """Return each concept's curve: from the truth if that has a video of it, or else from its random checks.

    The other concepts use the calibration if the job has no truth, and otherwise have no curve.
    `estimator` saves loading one.
    """
    statistics = run.statistics
    concepts = statistics.histograms.select(
        concept=pl.Series(run.model_concepts), basis=pl.lit(statistics.basis), positive_count="positive_count"
    )
    points = statistics.build_curves()
    unmeasured_columns = (concepts["positive_count"].fill_null(0) == 0).arg_true().to_list()
    estimator = estimator or _load_estimator(run, unmeasured_columns)
    if not estimator or (checks := list_curve_checks(estimator, unmeasured_columns)).is_empty():
        return ConceptCurves(points, concepts)
    checks = checks.with_columns(pl.col("is_right").fill_null(False))
    points = points.join(checks, on="column", how="anti")
    points = points.vstack(build_check_curves(estimator, checks, statistics.counts))
    is_checked = pl.int_range(pl.len()).is_in(checks["column"].unique().to_list())
    right_counts = pl.Series(np.bincount(checks["column"], checks["is_right"], len(concepts)), dtype=pl.Int64)
    concepts = concepts.with_columns(
        basis=pl.when(is_checked).then(pl.lit(curves.ANNOTATIONS)).otherwise("basis"),
        positive_count=pl.when(is_checked).then(right_counts).otherwise("positive_count"),
    )
    return ConceptCurves(points.sort("column", "threshold", descending=[False, True]), concepts)


@contextlib.contextmanager
def _open_publication(run: RunResults) -> Iterator[Publication]:
    """Yield the publication whose current model is the run's, while holding the output's lease."""
    with open_writer(run.model.output.location):
        publication = find_publication(run.model.output, "model", run.model.key)
        if not publication:
            raise InputError(
                f"Thresholds are saved with the current model, and model {run.model.key} is not. "
                "Run the job, or use `webly promote`."
            )
        yield publication


def _write_records(run: RunResults, publication: Publication, records: ThresholdRecords) -> None:
    for directory in (run.model.directory, publication.directory):
        thresholds.write_threshold_records(directory, run.model.description["weights"], records)


def create_records(table: pl.DataFrame, precision: float) -> ThresholdRecords:
    """Return the records of the result of `select_thresholds`."""
    return {row["concept"]: thresholds.create_record(row, precision) for row in table.to_dicts()}


def save_thresholds(run: RunResults, records: ThresholdRecords, precision: float) -> str:
    """Replace the model's thresholds, make `precision` every concept's target, and return the model's directory."""
    with _open_publication(run) as publication:
        thresholds.write_targets(publication, thresholds.PrecisionTargets(precision))
        _write_records(run, publication, records)
    return publication.directory


@dataclass(frozen=True)
class ThresholdState:
    """What is stored about one concept's threshold. Without a `record`, it uses the default threshold."""

    record: dict[str, Any] | None = None
    target: float | None = None  # the precision for which later models' thresholds are fitted


def read_threshold_state(run: RunResults, name: str) -> ThresholdState:
    publication = find_publication(run.model.output, "model", run.model.key)
    target = thresholds.read_targets(publication).get_target(name) if publication else None
    return ThresholdState(thresholds.read_reusable_records(run.model).get(name), target)


def write_threshold_state(run: RunResults, name: str, state: ThresholdState) -> None:
    """Replace the record and the target of the model's concept `name`."""
    with _open_publication(run) as publication:
        targets = thresholds.read_targets(publication)
        concept_targets = targets.concepts | {name: state.target}
        if state.target == targets.default:
            del concept_targets[name]
        records = {key: record for key, record in thresholds.read_reusable_records(run.model).items() if key != name}
        thresholds.write_targets(publication, dataclasses.replace(targets, concepts=concept_targets))
        _write_records(run, publication, records | ({name: state.record} if state.record else {}))


def save_concept_threshold(
    run: RunResults, all_curves: ConceptCurves, concept: str, threshold: float
) -> dict[str, Any]:
    """Save the point of a concept's curve that is nearest to `threshold`, and return its record.

    Its expected precision becomes the concept's target, for which later models get their own threshold.
    """
    column = get_concept_indices(pl.Series([concept]), run.model_concepts).item()
    if column is None:
        raise InputError(f"The model has no concept '{concept}'.")
    if not 0 <= threshold <= 1:
        raise InputError(f"Invalid threshold {threshold}: expected a score from 0 to 1.")
    points = all_curves.get_points(column)
    if points.is_empty():
        raise InputError(f"The concept '{concept}' has no precision-recall curve, since it has no true video.")
    point = points.row(int(np.abs(points["threshold"].to_numpy() - threshold).argmin()), named=True)
    name, basis = all_curves.concepts.select("concept", "basis").row(column)
    record = thresholds.create_record(point | {"basis": basis}, point["expected_precision"])
    write_threshold_state(run, name, ThresholdState(record, record["target"]))
    return record
