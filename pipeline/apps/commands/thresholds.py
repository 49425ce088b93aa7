"""Fits each concept's threshold for a precision, for `export thresholds`."""

import logging

import polars as pl

from pipeline.apps.commands.reading import open_run_results
from pipeline.apps.review.curves import build_concept_curves, create_records, save_thresholds
from pipeline.config.settings import Job
from pipeline.errors import InputError
from pipeline.evaluation import curves
from pipeline.stages.thresholds import describe_records

_COLUMNS = ["concept", "threshold", "precision", "recall", "basis", "expected_precision", "precision_low"]
_COLUMNS += ["precision_high", "example_count", "positive_count", "max_precision"]

_log = logging.getLogger(__name__)


def check_options(table: str, precision: float | None, save: bool) -> None:
    if table != "thresholds":
        if precision is not None or save:
            raise InputError("--precision and --save apply only to `thresholds`.")
    elif precision is None:
        raise InputError("`thresholds` needs a target, such as --precision 0.9.")
    elif not 0 < precision < 1:
        raise InputError(f"Invalid --precision {precision:g}: expected a number above 0 and below 1, such as 0.9.")


def fit_thresholds(job: Job, precision: float, save: bool) -> pl.DataFrame:
    """Return the table of thresholds, and log how far they can be trusted. With `save`, store them with the model."""
    with open_run_results(job, check_source=False) as run:
        table = build_concept_curves(run).select_thresholds(precision)
        records = create_records(table, precision)
        notes = describe_records(records)
        bases = set(table["basis"])
        if curves.TRUTH in bases and run.scanner.feature_store.evaluated_split != "test":
            notes.append("There are no test videos, so the precision is that of training videos, and is optimistic.")
        if curves.ANNOTATIONS in bases:
            notes.append(
                "Random annotations are of training videos, so their precision is optimistic, and their recall is an "
                "estimate. A model that is trained on them needs new ones."
            )
        if save:
            directory = save_thresholds(run, records, precision)
            notes.append(f"Saved in {directory}. Each new model gets its own thresholds for precision {precision:g}.")
        names = pl.Series("concept", [concept.name for concept in run.pair_files.concepts])
        without_classifier = names.filter(run.model_columns.is_null()).to_frame()
        without_classifier = without_classifier.with_columns(basis=pl.lit(run.statistics.basis))
    for note in notes:
        _log.warning(note)
    return pl.concat([table, without_classifier], how="diagonal").select(_COLUMNS)
