"""Explains the scores of one model. It is opened once, and then reads one video's rows per explanation."""

import functools
from typing import Any

import numpy as np
import polars as pl

from pipeline.apps.explanation.neighbors import NeighborFinder
from pipeline.apps.review.run_results import RunResults
from pipeline.data.catalog.rows import ROW_BITS, format_shard_name
from pipeline.data.feature_store.annotations import Annotations
from pipeline.errors import InputError, format_suggestion
from pipeline.features.search.stored_index import open_index
from pipeline.models import pooling
from pipeline.models.attribution import Attribution, attribute_score
from pipeline.models.model import compute_probabilities
from pipeline.models.timeline import Timeline
from pipeline.names import normalize_name
from pipeline.readers.concepts import index_concept_names
from pipeline.storage.artifact import read_row

DEFAULT_NEIGHBOR_COUNT = 5
_OTHER_TERMS = ("baseline", "name", "title", "annotation")


def _format_modality_key(modality: str) -> str:
    """Return the modality's key in `contributions`, which must differ from those of the other terms."""
    return f"features.{modality}" if modality in _OTHER_TERMS else modality


class Explainer:
    """A `column` is an index among the model's concepts."""

    def __init__(self, run: RunResults) -> None:
        self._run = run
        self._model = run.model.load()
        self._selection = run.model.read_selection().select("id", "concept", "matched", "mark", "weight", "kept")
        self._modalities = list(dict.fromkeys([*run.scanner.feature_store.features, *self._model.feature_dims]))
        index = open_index(run.job, run.catalog, run.model, self._model) if len(self._selection) else None
        normalizer = self._model.branches[-1].normalizer
        example_ids = self._selection["id"].rle().struct.field("value")  # a video's pairs are adjacent
        self._neighbors = NeighborFinder(run.model_features, normalizer, example_ids, index)

    def find_column(self, concept: str) -> int:
        """Return the column of a concept's name. Raise InputError if the model has none."""
        concepts = self._model.concepts
        if concept in concepts:
            return concepts.index(concept)
        name = normalize_name(concept)
        if name in (names := list(map(normalize_name, concepts))):
            return names.index(name)
        if (index := index_concept_names(self._run.pair_files.concepts).get(name)) is not None:
            if (column := self._run.model_columns[index]) is not None:  # the concept was renamed
                return column
            raise InputError(f"The model does not score '{concept}': it had no training example, or was added since.")
        raise InputError(f"The model has no concept '{concept}'.{format_suggestion(concept, concepts)}")

    def _describe_video(self, row_id: int) -> dict[str, Any]:
        catalog = self._run.catalog
        shard_number, index = divmod(row_id, 1 << ROW_BITS)
        shard = format_shard_name(shard_number)
        row = catalog.get_shard_rows(shard).row(index, named=True)
        return {
            "id": row["id"],
            "title": read_row(catalog.texts.get_location(shard), index)["title"].item(),
            "path": catalog.format_path(row["path"]) if self._run.job.has_videos and row["present"] else None,
            "split": "test" if row["test"] else "train",
        }

    def _list_terms(self, attribution: Attribution) -> dict[str, float]:
        """Return the flat terms. The title's is 0, because a model reads no text: titles only label its examples."""
        terms = {_format_modality_key(name): attribution.modalities.get(name, 0.0) for name in self._modalities}
        return {"baseline": attribution.baseline} | terms | {"name": attribution.name, "title": 0.0}

    def _find_best_moment(
        self, video_ids: pl.Series, timeline: Timeline, column: int, annotations: Annotations
    ) -> dict[str, float] | None:
        """Return start, end and score as `export moments` does, or None for a video without timestamps."""
        if np.isnan(timeline.times).any():
            return None
        score = functools.partial(self._model.compute_concept_logits, concepts=np.array([column]))
        logits = self._model.pooling.score_segments(timeline, score)
        logits = annotations.select_concepts([self._model.concepts[column]]).apply_to_segments(
            video_ids, timeline, logits
        )
        best = pooling.find_moments(timeline, logits).sort("logit", descending=True, maintain_order=True).head(1)
        times = best.select(pooling.round_seconds(pl.col("start", "end"))).row(0, named=True)
        return times | {"score": compute_probabilities(best["logit"].to_numpy()).item()}

    def _read_label_columns(self, row_id: int) -> list[int | None] | None:
        """Return the columns of a video's pseudo labels, or None if the job's labels are not computed."""
        labels = self._run.labels
        shard_number, index = divmod(row_id, 1 << ROW_BITS)
        shard = format_shard_name(shard_number)
        if not labels or shard not in labels.artifact.entries or shard in labels.tasks:
            return None
        concepts = read_row(labels.artifact.get_location(shard), index)["concept"].item()
        return self._run.model_columns.gather(concepts).to_list()

    def _describe_label(self, row_id: int, video_id: str, column: int) -> dict[str, Any]:
        """Return whether the pair has a pseudo label, and what training made of it. A duplicate has its group's."""
        job = self._run.job
        groups = self._run.pair_files.duplicates.represented.filter(id=video_id)["group"]
        representative = groups[0] if len(groups) else None
        pairs = self._selection.filter(id=representative or video_id, concept=column).to_dicts()
        example = pairs[0] if pairs else {}
        columns = self._read_label_columns(row_id)
        return {
            "source": None if job.model else "noise" if job.noise is not None else "labels" if job.labels else "text",
            "matched": bool(example.get("matched")) if columns is None else column in columns,
            "kept": example.get("kept"),
            "weight": example.get("weight"),
            "representative": representative,
        }

    def _list_neighbors(self, video_id: str, timeline: Timeline, count: int) -> list[dict[str, Any]]:
        if not count or self._selection.is_empty():
            return []
        neighbors = self._neighbors.find_neighbors(video_id, timeline.means, count)
        pairs = self._selection.filter(pl.col("id").is_in(neighbors["id"].implode()))
        pairs = pairs.with_columns(name=pl.Series(self._model.concepts).gather(pairs["concept"]))
        labels = pairs.group_by("id").agg(
            labels=pl.col("name").filter(pl.col("matched") | (pl.col("mark") > 0)),
            rejected=pl.col("name").filter(~pl.col("kept")),
        )
        return neighbors.join(labels, on="id", maintain_order="left").to_dicts()

    @functools.cached_property
    def notes(self) -> list[str]:
        """The limits of this model's explanations."""
        notes = []
        run = self._run
        has_name_weight = any(branch.name_weight is not None for branch in self._model.branches)
        reads_text = any(item.artifact.metadata.get("reads_text") for item in run.model_features.features.values())
        if reads_text and run.job.train.uses_names and not run.job.adapt and not has_name_weight:
            notes.append(
                "This model does not record the names' part of its weights, so any such part counts under the "
                "modalities. Training it again, with `--force train`, records it."
            )
        if len(self._selection) and self._neighbors.is_partial:
            notes.append(
                "The neighbors are from a part of the training videos, because this model has no search index."
            )
        return notes

    def explain_score(
        self, row_id: int, column: int | None, annotations: Annotations, neighbor_count: int = DEFAULT_NEIGHBOR_COUNT
    ) -> dict[str, Any]:
        """Return the explanation of a video's score for `column`, or for its top concept if that is None.

        `annotations` must be indexed by the model's columns. docs/explanations.md describes the result.
        """
        video = self._describe_video(row_id)
        timeline = self._run.model_features.read_timeline(row_id)
        if timeline is None:
            raise InputError(
                f"The video '{video['id']}' has no features to score. `webly export JOB failures FILE` says why."
            )
        video_ids = pl.Series([video["id"]])
        model_logits = self._model.score_videos(timeline)
        logits = annotations.apply_to_videos(video_ids, timeline, model_logits)
        if column is None:
            column = int(np.lexsort((model_logits[0], logits[0]))[-1])
        model_logit, logit = model_logits[0, column].item(), logits[0, column].item()
        model_score, score = compute_probabilities(np.array([model_logit, logit])).tolist()
        verdict = None if logit == model_logit else "right" if logit > 0 else "wrong"
        contributions, log_odds = map(self._list_terms, attribute_score(self._model, timeline, column, model_logit))
        present = {name for name, means in timeline.means.items() if means.any()}
        return video | {
            "concept": self._model.concepts[column],
            "score": score,
            "contributions": contributions | {"annotation": score - model_score},
            "model": self._run.model.key,
            "model_score": model_score,
            "log_odds": log_odds,
            "missing_modalities": [_format_modality_key(name) for name in self._modalities if name not in present],
            "annotation": verdict,
            "pseudo_label": self._describe_label(row_id, video["id"], column),
            "moment": None if verdict == "wrong" else self._find_best_moment(video_ids, timeline, column, annotations),
            "neighbors": self._list_neighbors(video["id"], timeline, neighbor_count),
            "notes": self.notes,
        }
