"""Draws random checks from the training videos that a model accepts, and estimates the precision of those videos."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from pipeline.apps.review.candidates import MAX_LOGIT_THRESHOLD, ReviewCandidates
from pipeline.apps.review.check_log import CheckEntry, CheckEvent, CheckLog, CheckSample, ScoredVideo
from pipeline.apps.review.precision_interval import Observation, PrecisionInterval, compute_precision_interval
from pipeline.apps.review.run_results import RunResults
from pipeline.models.model import compute_probabilities
from pipeline.models.thresholds import Thresholds, compute_threshold_logits, read_thresholds
from pipeline.storage.hashing import combine_hashes, hash_to_key, hash_to_uniform

MAX_RANDOM_CHECKS = 30  # per concept and model
MIN_PRECISION = 0.6  # a concept whose interval is below this has failed its check
_MIN_CONCLUSIVE_ANSWERS = 10  # this many replace an earlier model's result, even if the interval spans MIN_PRECISION
_ROW_ID_BITS = 48

type Precision = dict[str, Any]  # see static/figures.d.ts


@dataclass(frozen=True)
class ConceptEvidence:
    """What is known about one concept's videos under one model."""

    sample: CheckSample
    verdicts: dict[str, bool]  # by video id
    logits: dict[str, float]  # of the annotated training videos, by id

    def list_draws(self, threshold_logit: float) -> dict[str, CheckEntry]:
        """Return the draws that are uniform over the videos that reach `threshold_logit`, in chronological order."""
        return {
            video_id: entry
            for video_id, entry in self.sample.items()
            if entry.draw and entry.draw.threshold_logit <= threshold_logit <= entry.logit
        }

    def list_observations(self, threshold_logit: float) -> dict[str, Observation]:
        """Return by id the videos that reach `threshold_logit`, and are annotated or were skipped as random checks.

        An unanswered draw counts as skipped if a later one was answered or skipped, and is otherwise still pending.
        """
        draws = [*self.list_draws(threshold_logit).items()]
        while draws and draws[-1][0] not in self.verdicts and not draws[-1][1].is_skipped:
            draws.pop()
        drawn_ids = {video_id for video_id, _ in draws}
        logits = {video_id: entry.logit for video_id, entry in self.sample.items()} | self.logits
        return {
            video_id: Observation(video_id in drawn_ids, self.verdicts.get(video_id))
            for video_id, logit in logits.items()
            if video_id in drawn_ids or (logit >= threshold_logit and video_id in self.verdicts)
        }


def _describe_precision(evidence: ConceptEvidence, threshold_logit: float, accepted_count: int) -> Precision | None:
    """Return None if there is no random check, and the other annotations leave the precision mostly open."""
    observations = [*evidence.list_observations(threshold_logit).values()]
    answers = [observation.is_right for observation in observations if observation.is_random]
    if not answers and len(observations) <= (1 - MIN_PRECISION) * accepted_count:
        return None
    interval = compute_precision_interval(accepted_count, observations)
    known = [observation.is_right for observation in observations if not observation.is_random]
    return {
        "low": math.floor(round(100 * interval.low, 6)) / 100,
        "high": math.ceil(round(100 * interval.high, 6)) / 100,
        "hasPassed": interval.low >= MIN_PRECISION,
        "threshold": float(compute_probabilities(np.array(threshold_logit))),
        "acceptedCount": accepted_count,
        "rightCount": answers.count(True),
        "answerCount": len(answers) - answers.count(None),
        "skippedCount": answers.count(None),
        "knownRightCount": known.count(True),
        "knownCount": len(known),
    }


def _is_conclusive(precision: Precision) -> bool:
    is_decided = precision["high"] < MIN_PRECISION or precision["hasPassed"]
    return is_decided or precision["answerCount"] >= _MIN_CONCLUSIVE_ANSWERS


def _describe_earlier_precision(samples: list[CheckSample], verdicts: dict[str, bool]) -> Precision | None:
    """Return the result of the last conclusive one of `samples`, or else of the last one that has a result."""
    results = []
    for sample in reversed(samples):
        draw = next(entry.draw for entry in reversed(sample.values()) if entry.draw)
        evidence = ConceptEvidence(sample, verdicts, {})
        if result := _describe_precision(evidence, draw.threshold_logit, draw.accepted_count):
            if _is_conclusive(result):
                return result
            results.append(result)
    return results[0] if results else None


def _attach_ids(rows: pl.DataFrame, videos: pl.DataFrame) -> pl.DataFrame:
    return rows.with_columns(videos["id"].gather(videos["place"].search_sorted(rows["place"])))


def compute_sample_key(run: RunResults) -> str:
    """Return the key of the run's random checks. Other weights or other videos need new ones."""
    return hash_to_key(run.model.description["weights"], run.catalog.totals.state_digest)


class PrecisionEstimator:
    """A `column` is a concept's index in the model. The results are as of the last `set_verdicts` and log refresh."""

    def __init__(self, run: RunResults, candidates: ReviewCandidates, log: CheckLog) -> None:
        self.log = log
        self.sample_key = compute_sample_key(run)
        self._names = run.model_concepts
        self._scores = candidates.training_scores
        self._offsets = self._scores["concept"].to_numpy().searchsorted(np.arange(len(self._names) + 1)).tolist()
        self._pair_keys = self._encode_pairs(self._scores["concept"], self._scores["place"])
        self._verdict_frame: pl.DataFrame | None = None
        self._annotations: dict[int, tuple[dict[str, bool], dict[str, float]]] = {}  # verdicts and logits by column
        self._summaries: dict[int, tuple[object, dict[str, Precision | None]]] = {}  # with their inputs, by column
        self.curve_cache: dict[int, tuple[ConceptEvidence, pl.DataFrame]] = {}  # by column; see check_curves.py
        self.set_thresholds(read_thresholds(run.model.directory))

    @staticmethod
    def _encode_pairs(columns: pl.Series, row_ids: pl.Series) -> np.ndarray:
        return columns.to_numpy().astype(np.uint64) << np.uint64(_ROW_ID_BITS) | row_ids.to_numpy().astype(np.uint64)

    def set_thresholds(self, thresholds: Thresholds) -> None:
        self.threshold_logits: list[float] = compute_threshold_logits(thresholds, self._names).tolist()

    def set_verdicts(self, verdicts: pl.DataFrame) -> None:
        """Use `verdicts`, which has the columns id, place, column and is_right."""
        if verdicts is self._verdict_frame:
            return
        keys = self._encode_pairs(verdicts["column"], verdicts["place"])
        indices = self._pair_keys.searchsorted(keys)
        is_scored = self._pair_keys.searchsorted(keys, "right") > indices
        logits = np.full(len(keys), -np.inf)
        logits[is_scored] = self._scores["logit"].gather(indices[is_scored]).to_numpy()
        annotations: dict[int, tuple[dict[str, bool], dict[str, float]]] = defaultdict(lambda: ({}, {}))
        for (video_id, column, is_right), logit in zip(
            verdicts["id", "column", "is_right"].rows(), logits.tolist(), strict=True
        ):
            annotations[column][0][video_id] = is_right
            annotations[column][1][video_id] = logit
        self._annotations, self._verdict_frame = dict(annotations), verdicts

    def get_evidence(self, column: int) -> ConceptEvidence:
        sample = self.log.get_samples(self._names[column]).get(self.sample_key, {})
        return ConceptEvidence(sample, *self._annotations.get(column, ({}, {})))

    def list_accepted_videos(self, column: int, threshold_logit: float) -> pl.DataFrame:
        """Return place and logit of the training videos that reach `threshold_logit`.

        There are none for a threshold below the scores that `ReviewCandidates` holds, since some would be missing.
        """
        scores = self._scores[self._offsets[column] : self._offsets[column + 1]].select("place", "logit")
        logits = scores["logit"].to_numpy().astype(np.float64)
        is_complete = threshold_logit >= logits.min(initial=MAX_LOGIT_THRESHOLD)
        return scores.filter((logits >= threshold_logit) & is_complete)

    def count_accepted_videos(self, column: int, threshold_logit: float) -> int:
        return len(self.list_accepted_videos(column, threshold_logit))

    def compute_interval(self, column: int, evidence: ConceptEvidence, threshold_logit: float) -> PrecisionInterval:
        observations = [*evidence.list_observations(threshold_logit).values()]
        return compute_precision_interval(self.count_accepted_videos(column, threshold_logit), observations)

    def summarize_precision(self, column: int | None) -> dict[str, Precision | None]:
        """Return `precision` and, until that is conclusive, the `earlierPrecision` of another model or corpus."""
        samples = {} if column is None else self.log.get_samples(self._names[column])
        if column is None or not (samples or column in self._annotations):
            return {"precision": None, "earlierPrecision": None}
        evidence = self.get_evidence(column)
        threshold_logit = self.threshold_logits[column]
        inputs = (samples, evidence, threshold_logit)
        if column not in self._summaries or self._summaries[column][0] != inputs:
            accepted_count = self.count_accepted_videos(column, threshold_logit)
            precision = _describe_precision(evidence, threshold_logit, accepted_count) if accepted_count else None
            earlier = None
            if not (precision and _is_conclusive(precision)):
                other_samples = [sample for key, sample in samples.items() if key != self.sample_key]
                earlier = _describe_earlier_precision(other_samples, evidence.verdicts)
            self._summaries[column] = inputs, {"precision": precision, "earlierPrecision": earlier}
        return self._summaries[column][1]

    def get_draw_key(self, column: int) -> str:
        """Return the salt of the concept's random order. Another model, corpus or threshold has an independent one."""
        return hash_to_key(self.sample_key, self._names[column], self.threshold_logits[column])

    def select_checks(self, column: int, videos: pl.DataFrame) -> pl.DataFrame:
        """Return place and logit of the remaining random checks: the pending draws, and then new ones.

        `videos` has place and id, sorted by place.
        """
        threshold_logit = self.threshold_logits[column]
        evidence = self.get_evidence(column)
        draws = evidence.list_draws(threshold_logit)
        accepted = self.list_accepted_videos(column, threshold_logit)
        order = np.argsort(hash_to_uniform(combine_hashes(accepted["place"].to_numpy()), self.get_draw_key(column)))
        accepted = _attach_ids(accepted[order], videos)
        pending_ids = [
            video_id for video_id, entry in draws.items() if video_id not in evidence.verdicts and not entry.is_skipped
        ]
        pending = pl.DataFrame({"id": pending_ids}, {"id": pl.String}).join(accepted, on="id", maintain_order="left")
        new = accepted.filter(~pl.col("id").is_in([*draws, *evidence.verdicts]))
        new = new.head(max(MAX_RANDOM_CHECKS - len(draws), 0))
        return pl.concat([pending.select("place", "logit"), new.select("place", "logit")])

    def list_skipped_checks(self, column: int, videos: pl.DataFrame) -> pl.DataFrame:
        """Return place and logit of the random checks that widen the interval. `videos` is as in `select_checks`."""
        threshold_logit = self.threshold_logits[column]
        observations = self.get_evidence(column).list_observations(threshold_logit)
        skipped_ids = [video_id for video_id, observation in observations.items() if observation.is_right is None]
        accepted = self.list_accepted_videos(column, threshold_logit)
        return _attach_ids(accepted, videos).filter(pl.col("id").is_in(skipped_ids)).drop("id")

    def create_event(self, column: int, drawn: list[ScoredVideo], is_skipped: bool = False) -> CheckEvent:
        """Return the event that records `drawn`, which are results of `select_checks`."""
        threshold_logit = self.threshold_logits[column]
        evidence = self.get_evidence(column)
        known = [item for item in evidence.logits.items() if item[0] not in evidence.sample and item[1] > -math.inf]
        accepted_count = self.count_accepted_videos(column, threshold_logit)
        name = self._names[column]
        return CheckEvent(self.sample_key, name, threshold_logit, accepted_count, known, drawn, is_skipped)
