"""Metrics of training itself: the examples that it selected, and its agreement with held-out pseudo labels."""

import numpy as np
import polars as pl

from pipeline.evaluation.measurement import MIN_LABEL_COUNT, Measurement
from pipeline.evaluation.selection import compute_precision_recall, compute_selection_curve, compute_selection_metrics
from pipeline.models.stored import StoredModel
from pipeline.readers.annotations.pairs import RELEVANT, find_job_concepts
from pipeline.stages.stage import Context


def measure_selection(
    context: Context, stored: StoredModel, ground_truth: pl.DataFrame, annotated_videos: pl.DataFrame, notes: list[str]
) -> tuple[Measurement, list[dict[str, float]]]:
    """Return the selection metrics and their curve, over the training videos that are not in `annotated_videos`."""
    videos = context.feature_store.list_usable_videos("train").join(annotated_videos, on="place", how="anti")
    true_pairs = ground_truth.filter(pl.col("value") == RELEVANT).join(videos, on="place", how="semi")
    if not len(true_pairs) or "stages" not in stored.artifact.metadata:
        return Measurement(), []
    examples = stored.read_selection()
    concept_indices = find_job_concepts(pl.Series(stored.description["concepts"]), context.concepts)
    row_ids = context.catalog.resolve_ids(examples["id"])["place"]
    examples = examples.with_columns(concept=concept_indices.gather(examples["concept"]), place=row_ids)
    examples = examples.join(annotated_videos, on="place", how="anti")
    examples = examples.join(true_pairs, on=["place", "concept"], how="left")
    examples = examples.with_columns(hit=pl.col("value").is_not_null())
    kept_count = int(examples["kept"].sum())
    if min(len(true_pairs), kept_count) < MIN_LABEL_COUNT:
        notes.append(
            f"The selection of examples is not measured: it needs {MIN_LABEL_COUNT} kept examples and "
            f"{MIN_LABEL_COUNT} true pairs among the unannotated training videos, and there are {kept_count:,} and "
            f"{len(true_pairs):,}."
        )
        return Measurement(), []
    # The chance level keeps the same number of examples at random.
    expected_hits = kept_count * int(examples["hit"].sum()) / len(examples)
    baseline = compute_precision_recall(expected_hits, kept_count, len(true_pairs), "selection_")
    curve = compute_selection_curve(examples, len(true_pairs), stored.artifact.metadata["stages"])
    return Measurement(compute_selection_metrics(examples, len(true_pairs)), baseline), curve


def measure_agreement(stored: StoredModel) -> Measurement:
    """Return `held_out_agreement`, the mean over the concepts that have enough labels for one."""
    per_concept = stored.artifact.metadata["concepts"]
    agreement = np.array(per_concept.get("agreement", []), float)  # None becomes NaN
    is_measured = ~np.isnan(agreement) & (np.array(per_concept.get("examples", []), float) >= MIN_LABEL_COUNT)
    if not is_measured.any():
        return Measurement()
    baseline = np.array(per_concept.get("agreement_chance", [None] * len(agreement)), float)[is_measured].mean()
    return Measurement(
        values={"held_out_agreement": float(agreement[is_measured].mean())},
        chance={} if np.isnan(baseline) else {"held_out_agreement": float(baseline)},
    )
