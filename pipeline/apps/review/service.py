"""Builds the data of the pages for one model and the current annotations. static/types.d.ts has the JSON schema."""

import contextlib
import copy
import functools
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import polars as pl

from pipeline.apps.review import charts, concept_stats, flags, questions
from pipeline.apps.review.annotation_store import VERDICT_NAMES, AnnotationStore, Verdicts
from pipeline.apps.review.candidates import compute_candidates, read_cached_candidates, write_cached_candidates
from pipeline.apps.review.check_log import CheckLog
from pipeline.apps.review.curves import ConceptCurves, build_concept_curves
from pipeline.apps.review.live_annotations import LiveAnnotations
from pipeline.apps.review.phrase_suggestions import PhraseSuggester
from pipeline.apps.review.precision import PrecisionEstimator
from pipeline.apps.review.run_results import RunResults
from pipeline.data.catalog.catalog import Catalog
from pipeline.data.feature_store.annotations import build_logit_expression
from pipeline.data.feature_store.failures import iterate_failures
from pipeline.errors import InputError
from pipeline.models.model import compute_probabilities
from pipeline.models.publication import find_held_back_model
from pipeline.models.thresholds import DEFAULT_THRESHOLD, read_thresholds
from pipeline.names import normalize_name
from pipeline.readers.concepts import Concept, index_concept_names, list_known_names
from pipeline.storage.artifact import read_columns
from pipeline.storage.hashing import hash_to_key

PageData = dict[str, Any]
_CURVE_POINTS_PER_CARD = 6  # so that a report with smaller sections also has coarser curves
_ANNOTATIONS_PER_TURN = 6  # after this many new annotations, the questions move to another concept


def _read_videos(catalog: Catalog) -> pl.DataFrame:
    """Return the active videos with their titles, in order of row id."""
    locations = map(catalog.texts.get_location, sorted(catalog.shards))
    with ThreadPoolExecutor(8) as pool:
        texts = pool.map(lambda location: read_columns(location, ["title", "url"]), locations)
        # A shard of format 1 has no `url`.
        text_rows = pl.concat([pl.DataFrame(schema={"title": pl.String, "url": pl.String}), *texts], how="diagonal")
    rows = catalog.get_all_rows().with_columns(text_rows["title"].str.slice(0, 200), text_rows["url"]).filter("live")
    return rows.select("place", "id", "title", "url", "test", "group", "path", "sound", "present").rechunk()


def describe_definition(concept: Concept) -> PageData:
    """Return `ConceptDefinition` of static/concepts.d.ts."""
    fields = ("name", "synonyms", "exclude", "description", "group", "former_names")
    return {name: value for name in fields if (value := getattr(concept, name))}


class ReviewService:
    """A `concept` is an index among the job's concepts, and a `column` one among the model's.

    Only `write_cache`, `precision.log` and `store.set_verdict` write files.
    """

    def __init__(self, run: RunResults) -> None:
        self.run = run
        self.store = AnnotationStore(run.pair_files)
        cached_candidates = read_cached_candidates(run)
        self._is_cached = cached_candidates is not None
        self.candidates = cached_candidates or compute_candidates(run)
        self.annotations = LiveAnnotations(run, self.candidates.positive_pairs)
        self.stats = concept_stats.compute_concept_stats(
            run, self.candidates, self.annotations.snapshot.positive_counts
        )
        self.precision = PrecisionEstimator(run, self.candidates, CheckLog(run))
        self.precision.set_verdicts(self.annotations.snapshot.annotations.verdicts)
        self.videos = _read_videos(run.catalog)
        self.concept_names = [concept.name for concept in run.pair_files.concepts]
        self.columns: list[int | None] = run.model_columns.to_list()
        self._concept_indices = index_concept_names(run.pair_files.concepts)
        self._current_concepts = run.pair_files.concepts if run.is_current else None
        self._suggester = PhraseSuggester(self.videos["title"], run.pair_files.concepts)
        self._initial_verdicts = self.store.read_verdicts()
        self._curves: tuple[object, ConceptCurves] | None = None  # with the version of `reviewed` that they are of
        self.thresholds = read_thresholds(run.model.directory)

    def replace_concepts(self, concepts: list[Concept]) -> ReviewService:
        """Return the service for the same model and other concepts. It shares everything that depends on the corpus."""
        service = copy.copy(self)
        service._trained_annotations = self._trained_annotations
        service.run = self.run.replace_concepts(concepts, is_current=concepts == self._current_concepts)
        service._suggester = self._suggester.replace_concepts(concepts)
        if list_known_names(concepts) != list_known_names(self.run.pair_files.concepts):
            service.concept_names = [concept.name for concept in concepts]
            service.columns = service.run.model_columns.to_list()
            service._concept_indices = index_concept_names(concepts)
            service.store = AnnotationStore(service.run.pair_files)
            service.annotations = self.annotations.replace_run(service.run)
            service._curves = None
        return service

    def get_model_name(self, name: str) -> str:
        """Return the name under which the model has a concept of the job, or else `name`."""
        index = self._concept_indices.get(normalize_name(name))
        column = None if index is None else self.columns[index]
        return name if column is None else self.run.model_concepts[column]

    def reload_thresholds(self) -> None:
        self.thresholds = read_thresholds(self.run.model.directory)
        self.precision.set_thresholds(self.thresholds)

    def write_cache(self) -> None:
        """Store the candidates, and the statistics that the next model is compared with, if the output is writable."""
        with contextlib.suppress(OSError):
            if not self._is_cached:
                write_cached_candidates(self.run, self.candidates)
            if self.stats.updated_history:
                concept_stats.write_history(self.run.model, self.stats.updated_history)

    def get_videos(self, row_ids: Any) -> pl.DataFrame:
        return self.videos[self.videos["place"].to_numpy().searchsorted(np.asarray(row_ids, np.int64))]

    def get_video(self, video_id: str) -> dict[str, Any]:
        index = self.videos["id"].index_of(video_id)
        if index is None:
            raise InputError(f"The job has no video '{video_id}'.")
        return self.videos.row(index, named=True)

    def get_concept_index(self, name: str) -> int:
        if normalize_name(name) not in self._concept_indices:
            raise InputError(f"The job has no concept '{name}'.")
        return self._concept_indices[normalize_name(name)]

    def refresh_verdicts(self) -> defaultdict[int, Verdicts]:
        """Return the verdicts by concept, and update `annotations` to the same state of the file."""
        self.precision.set_verdicts(self.annotations.refresh_snapshot().annotations.verdicts)
        self.precision.log.refresh_samples()
        return self.store.read_verdicts()

    def rank_examples(self, concept: int, verdicts: Verdicts) -> pl.DataFrame:
        """Return the candidates with `verdict` and `is_unanswered`, reranked by an estimate in `logit`.

        `score_logit` keeps the model's own value, which cards show and explanations divide into terms.
        """
        column = self.columns[concept]
        examples = self.candidates.examples.clear() if column is None else self.candidates.get_examples(column)
        verdict = pl.Series([verdicts.get(row_id, 0) for row_id in examples["place"]], dtype=pl.Int8)
        is_annotated = examples["place"].is_in(self.annotations.get_verdicts(column)["place"].implode())
        examples = examples.with_columns(verdict=verdict, is_unanswered=(verdict == 0) & ~is_annotated)
        return questions.rerank_examples(examples.with_columns(score_logit="logit"))

    def build_cards(self, examples: pl.DataFrame, verdicts: Verdicts) -> list[PageData]:
        """Return an `Example` per row of `examples`, which has place, and optionally score_logit, start, end, why."""
        cards = self.get_videos(examples["place"]).select("id", "title", isTest="test")
        cards = cards.with_columns(examples[name] for name in ("start", "end", "why") if name in examples.columns)
        if "score_logit" in examples.columns:
            scores = pl.Series(compute_probabilities(examples["score_logit"].to_numpy()).round(2))
            cards = cards.with_columns(score=scores.fill_nan(None))
        verdict_names = [VERDICT_NAMES[verdicts.get(row_id, 0)] for row_id in examples["place"]]
        return cards.with_columns(verdict=pl.Series(verdict_names, dtype=pl.String)).to_dicts()

    def select_questions(
        self, concept: int, verdicts: Verdicts, count: int, only_checks: bool = False, skipped: Sequence[int] = ()
    ) -> pl.DataFrame:
        """Return the next `count` questions on a concept of the model.

        A row id in `skipped` can only be a random check, since leaving it out of the draw would bias the precision.
        """
        column = self.columns[concept]
        assert column is not None
        examples = self.rank_examples(concept, verdicts)
        examples = examples.with_columns(pl.col("is_unanswered") & ~pl.col("place").is_in(list(skipped)))
        checks = self.precision.select_checks(column, self.videos)
        answer_count = self.count_new_annotations({concept: verdicts})
        return questions.select_questions(examples, checks, count, answer_count, only_checks)

    def get_curves(self) -> ConceptCurves:
        """Return the concepts' precision-recall curves, for the annotations of the last `refresh_verdicts`."""
        version = self.annotations.snapshot.file_version, self.precision.log.version
        if not self._curves or self._curves[0] != version:
            self._curves = version, build_concept_curves(self.run, self.precision)
        return self._curves[1]

    def summarize_concept(self, concept: int, verdicts: Verdicts) -> PageData:
        name = self.concept_names[concept]
        stats = {}
        if (column := self.columns[concept]) is not None:
            positive_count = self.annotations.snapshot.positive_counts[column]
            stats = self.stats.current[self.run.model_concepts[column]] | {"positiveCount": positive_count}
        previous = None
        if (all_previous := self.stats.previous) is not None:
            names = (name, *self.run.pair_files.concepts[concept].former_names)
            previous = next((all_previous[known] for known in names if known in all_previous), {})
        is_new = not self.run.is_current and self.run.is_untrained[concept]
        summary = {"name": name, "previous": previous, "annotationCount": len(verdicts)} | stats
        summary |= self.precision.summarize_precision(column)
        return summary | {"flag": flags.choose_flag(summary, is_new)}

    def _flatten_verdicts(self, all_verdicts: dict[int, Verdicts]) -> set[tuple[int | None, int, int]]:
        """Return the column, row id and verdict of each annotation."""
        return {(self.columns[concept], *item) for concept in all_verdicts for item in all_verdicts[concept].items()}

    @functools.cached_property
    def _trained_annotations(self) -> set[tuple[int | None, int, int]]:
        if self.run.is_current:
            return self._flatten_verdicts(self._initial_verdicts)
        return set(self.run.selection.filter(pl.col("mark") != 0)["concept", "place", "mark"].rows())

    def count_new_annotations(self, all_verdicts: dict[int, Verdicts]) -> int:
        """Return the number of annotations that the model was not trained on."""
        return len(self._flatten_verdicts(all_verdicts) - self._trained_annotations)

    def prioritize_concepts(self, all_verdicts: defaultdict[int, Verdicts]) -> list[int]:
        """Return the concepts that have a classifier, by ascending turns of new annotations and then by quality."""
        priorities = {}
        for concept, column in enumerate(self.columns):
            if column is not None:
                turn = self.count_new_annotations({concept: all_verdicts[concept]}) // _ANNOTATIONS_PER_TURN
                priorities[concept] = turn, self.stats.current[self.run.model_concepts[column]]["quality"]
        return sorted(priorities, key=priorities.__getitem__)

    @functools.cached_property
    def _run_summary(self) -> PageData:
        run = self.run
        reasons = pl.concat(iterate_failures(run.job, run.scanner.feature_store))["reason"]
        reasons = reasons.str.replace(r"^(truncated|damaged):.*", "$1; the readable part is used")
        timings = run.scanner.timings.by_task
        return {
            "outputKey": hash_to_key(run.job.output),
            "modelKey": run.model.key,
            "previousModelKey": self.stats.previous_model,
            "videoCount": run.catalog.count_videos(),
            "testCount": run.catalog.totals.test_count,
            "hasVideos": run.job.has_videos,
            "heldBack": find_held_back_model(run.model),
            "failures": reasons.str.slice(0, 120).value_counts(sort=True).head(12).rows(),
            "timings": [[task, timing.seconds, timing.count, timing.unit] for task, timing in timings.items()],
            "notes": run.notes,
            "metrics": run.evaluation.get("metrics", {}),
            "baselines": run.evaluation.get("baselines", {}),
            "curve": run.model.artifact.metadata.get("curve", []),
            "selectionCurve": run.evaluation.get("selection_curve", []),
            "charts": charts.build_evaluation_charts(run),
        }

    def build_overview(self) -> PageData:
        all_verdicts = self.refresh_verdicts()
        concepts = [self.summarize_concept(concept, all_verdicts[concept]) for concept in range(len(self.columns))]
        new_count = self.count_new_annotations(all_verdicts)
        is_stale = not self.run.is_current
        return self._run_summary | {"concepts": concepts, "newAnnotationCount": new_count, "isStale": is_stale}

    def build_concept_page(self, concept: int, verdicts: Verdicts, section_size: int) -> PageData:
        """Return a concept's summary, its advice, suggested phrases, and sections of up to `section_size` examples."""
        examples = self.rank_examples(concept, verdicts)
        page = self.summarize_concept(concept, verdicts)
        page["definition"] = describe_definition(self.run.pair_files.concepts[concept])
        page["advice"] = flags.list_advice(page, examples)
        if (column := self.columns[concept]) is not None:
            max_points = _CURVE_POINTS_PER_CARD * section_size
            threshold = self.thresholds.get(self.run.model_concepts[column], DEFAULT_THRESHOLD)
            page["curve"] = charts.describe_concept_curve(self.run, self.get_curves(), column, max_points)
            page["curve"]["threshold"] = threshold
        if self.run.catalog.totals.text_count:
            titled_examples = examples.hstack(self.get_videos(examples["place"]).select("title", "group"))
            page["suggestions"] = self._suggester.suggest_phrases(titled_examples, page.get("positiveCount", 0))

        overrides = self.annotations.get_verdicts(self.columns[concept])
        examples = examples.join(overrides, on="place", how="full", coalesce=True, maintain_order="left_right")
        logits = {name: build_logit_expression(pl.col("is_right"), pl.col(name)) for name in ("logit", "score_logit")}
        examples = examples.with_columns(**logits)
        examples = examples.sort("logit", descending=True, maintain_order=True)
        is_matched = pl.col("matched").fill_null(False)
        is_positive = pl.col("score_logit") >= 0
        kept = examples.filter(is_matched, "kept").sort("weight", descending=True, maintain_order=True)
        sections = {
            "best": examples.filter(pl.col("is_right").fill_null(True)),
            "missed": examples.filter("askable", ~is_matched, pl.col("logit") > -1, pl.col("score_logit") > -1),
            "kept": kept.filter(is_positive),
            "doubtful": kept.filter(~is_positive).sort("score_logit", maintain_order=True),
            "rejected": examples.filter(is_matched, ~pl.col("kept")).sort("weight", maintain_order=True),
        }
        sections = {name: rows.head(section_size) for name, rows in sections.items()}
        sections["skipped"] = examples.clear()
        if column is not None and page["precision"] and page["precision"]["skippedCount"]:
            skipped = self.precision.list_skipped_checks(column, self.videos).rename({"logit": "score_logit"})
            sections["skipped"] = skipped.join(examples.select("place", "start", "end"), on="place", how="left")
        newest_first = pl.Series("place", list(reversed(verdicts)), pl.Int64).head(10 * section_size).to_frame()
        sections["annotated"] = newest_first.join(examples, on="place", how="left", maintain_order="left")
        return page | {"sections": {name: self.build_cards(rows, verdicts) for name, rows in sections.items()}}
