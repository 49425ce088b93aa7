"""Each concept's statistics under this model and the one that it replaced.

Models that differ only by annotations share a history file. It holds `models`: by model key and concept name, the
`found` and `quality` that were shown.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.apps.review.candidates import CACHE_DIRECTORY, ReviewCandidates
from pipeline.apps.review.flags import find_low_qualities
from pipeline.apps.review.run_results import RunResults
from pipeline.models.publication import Publication, find_publication
from pipeline.models.stored import StoredModel
from pipeline.storage import files
from pipeline.storage.artifact import ManifestEntry
from pipeline.storage.metadata import EvaluationMetadata

_MAX_RECORDED_MODELS = 8  # so that a promoted model can still be compared
_PAGE_KEYS = {"found": "positiveCount", "quality": "quality"}  # by key in the history file

Stats = dict[str, Any]  # of one concept: `ConceptMetrics` in static/types.d.ts


@dataclass(frozen=True)
class ConceptStats:
    current: dict[str, Stats]  # by concept name
    previous: dict[str, Stats] | None  # of the model that this one replaced
    previous_model: str | None  # its key
    updated_history: dict[str, Any] | None  # None if the stored history is up to date


def _get_history_location(model: StoredModel) -> str:
    return model.output.get_path(CACHE_DIRECTORY, f"{model.artifact.metadata.get('unmarked', model.key)}.json")


def _read_history(model: StoredModel) -> dict[str, Any]:
    return files.read_json(_get_history_location(model)) or {"models": {}}


def write_history(model: StoredModel, history: dict[str, Any]) -> None:
    files.write_json(_get_history_location(model), history)


def _build_stats(model: StoredModel, evaluation: EvaluationMetadata, records: dict[str, Any]) -> dict[str, Stats]:
    """Return each concept's match counts and AP, with its entry in `records`, the model's part of the history."""
    names = model.description["concepts"]
    matches = model.read_selection().filter("matched")
    match_counts = np.bincount(matches["concept"], minlength=len(names)).tolist()
    kept_counts = np.bincount(matches.filter("kept")["concept"], minlength=len(names)).tolist()
    return {
        name: {"matchCount": match_count, "keptCount": kept_count, "ap": evaluation.get("ap", {}).get(name)}
        | {_PAGE_KEYS[key]: value for key, value in records.get(name, {}).items() if key in _PAGE_KEYS}
        for name, match_count, kept_count in zip(names, match_counts, kept_counts, strict=True)
    }


def _read_previous_stats(model: StoredModel) -> tuple[str | None, dict[str, Stats] | None]:
    """Return the key and the statistics of the model that was current before `model`, which no held-back one was."""
    publication = find_publication(model.output, "model", model.key)
    entry = publication.read_history().get("previous") if publication else Publication(model.output).read_current()
    if not entry or not (previous := StoredModel(model.output, entry["model"])).exists:
        return None, None
    directory = entry.get("evaluation")
    evaluation: Any = model.output.open_artifact(directory, ManifestEntry).metadata if directory else {}
    return previous.key, _build_stats(previous, evaluation, _read_history(previous)["models"].get(previous.key, {}))


def _count_accepted_matches(run: RunResults, candidates: ReviewCandidates) -> list[int]:
    """Return each concept's number of title matches that score 0.5 or more."""
    matches = run.selection.filter("matched").join(candidates.positive_pairs, on=["place", "concept"], how="semi")
    return np.bincount(matches["concept"], minlength=len(run.model_concepts)).tolist()


def compute_concept_stats(run: RunResults, candidates: ReviewCandidates, positive_counts: list[int]) -> ConceptStats:
    history = _read_history(run.model)
    stored_records = history["models"].get(run.model.key, {})
    qualities = candidates.concept_metrics["quality"]
    records = {
        name: {"found": positive_count} | stored_records.get(name, {}) | {"quality": round(quality, 3)}
        for name, positive_count, quality in zip(run.model_concepts, positive_counts, qualities, strict=True)
    }
    other_models = [item for item in history["models"].items() if item[0] != run.model.key]
    history["models"] = dict(other_models[1 - _MAX_RECORDED_MODELS :]) | {run.model.key: records}
    current = _build_stats(run.model, run.evaluation, records)
    match_counts = _count_accepted_matches(run, candidates)
    low_qualities = find_low_qualities(qualities.to_numpy())
    for stats, match_count, is_low in zip(current.values(), match_counts, low_qualities, strict=True):
        stats.update(acceptedMatchCount=match_count, isLowQuality=is_low)
    previous_model, previous = _read_previous_stats(run.model)
    return ConceptStats(current, previous, previous_model, history if records != stored_records else None)
