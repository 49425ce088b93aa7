"""Writes the summary of data and metrics beside a stored model, from which the model card is rendered."""

from typing import Any

import polars as pl

from pipeline.models.model_card import ABOUT_FILE
from pipeline.models.stored import StoredModel
from pipeline.readers.annotations.pairs import RELEVANT
from pipeline.stages.stage import Context
from pipeline.storage import files
from pipeline.storage.metadata import EvaluationMetadata


def _count_annotations(context: Context) -> dict[str, int]:
    """Return the numbers of right and of wrong annotations, and the number that have a time interval."""
    annotations = context.open_pair_files().read_verdicts()
    is_right = pl.col("value") == RELEVANT
    counts = annotations.select(right=is_right.sum(), wrong=(~is_right).sum(), timed=pl.col("start").count())
    return counts.row(0, named=True)


def _describe_concepts(
    context: Context, stored: StoredModel, evaluation: EvaluationMetadata
) -> dict[str, dict[str, Any]]:
    labels = context.labels
    matches = dict(zip(context.concept_names, labels.artifact.metadata["matches"], strict=True)) if labels else {}
    baselines = evaluation["ap_baselines"]
    learned = stored.get_learned_flags()
    return {
        name: {
            "matches": matches.get(name),
            "learned": learned.get(name),
            "ap": evaluation["ap"].get(name),
            "chance_ap": baselines["chance"].get(name),
            "zero_shot_ap": baselines["zero_shot"].get(name),
        }
        for name in context.concept_names
    }


def _describe_labels(context: Context) -> str:
    if context.job.noise is not None:
        return "simulated"
    return "given in a file" if context.job.labels else "matched in the videos' text"


def write_about(context: Context, stored: StoredModel, evaluation: EvaluationMetadata, directory: str) -> None:
    """Write the model's data and measured quality to `directory`, unless the file there is up to date."""
    about = {
        "weights": stored.description["weights"],
        "metrics": evaluation["metrics"],
        "baselines": evaluation["baselines"],
        "evaluation_notes": evaluation["card_notes"],
        "has_zero_shot": evaluation["has_zero_shot"],
        "method": stored.artifact.metadata.get("method"),
        "videos": context.catalog.count_videos(),
        "training_videos": stored.artifact.metadata.get("videos"),
        "tests": evaluation["video_count"] if context.feature_store.evaluated_split == "test" else 0,
        "labels": _describe_labels(context),
        "annotations": _count_annotations(context),
        "concepts": _describe_concepts(context, stored, evaluation),
    }
    location = files.join(directory, ABOUT_FILE)
    if files.read_json(location) != about:
        files.write_json(location, about)
