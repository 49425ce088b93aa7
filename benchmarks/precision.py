"""The coverage of the review's precision interval, and the accuracy of its flags, over three rounds of retraining.

A simulated reviewer answers from the ground truth through the app's handlers. For each concept it answers a few
ordinary questions, then random checks, and in between annotates only the wrong videos on the concept's page. It skips
wrong videos more often than right ones. Each model is reviewed with several random orders, of which the last is kept.

Reading `reviewed` again is the main cost, so all concepts advance in step. One answer per step is sent to the
annotation handler, and the others are appended to the file, as by a second tool.
"""

import contextlib
import csv
from pathlib import Path

import numpy as np
import polars as pl

import pipeline
from benchmarks.real import DATA
from benchmarks.timing import SMOKE_SIZE
from pipeline.apps.commands.reading import open_run_results
from pipeline.apps.review import flags
from pipeline.apps.review.annotation_requests import AnnotationHandlers, AnnotationRequest
from pipeline.apps.review.question_handlers import QuestionHandlers
from pipeline.apps.review.session import ReviewSession
from pipeline.config.loading import load_job
from pipeline.data.feature_store.candidates import find_pairs_above
from pipeline.models.thresholds import compute_threshold_logits

_MAX_CHECK_COUNTS = {"jhmdb": 10, "msrvtt": 10, "esc50": 10, "yt8m": 16}  # per concept and model, by data set
_SKIP_PROBABILITIES = {True: 0.05, False: 0.25}  # by whether the video is right
_RETRAINING_COUNT = 3


class SimulatedReviewer:
    def __init__(self, session, true_pairs, seed):
        self.session = session
        self.true_pairs = true_pairs
        self.generator = np.random.default_rng(seed)
        self.questions = QuestionHandlers(session)
        self.annotations = AnnotationHandlers(session)

    def save_answers(self, answers):
        """Store the (id, concept, verdict) triples."""
        skips = [answer for answer in answers if answer[2] == "skip"]
        verdicts = [answer for answer in answers if answer[2] != "skip"]
        with open(self.session.service.run.job.reviewed, "a", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(verdicts[:-1])
        for video_id, concept, verdict in verdicts[-1:] + skips:
            self.annotations.annotate_video(AnnotationRequest(id=video_id, concept=concept, verdict=verdict))

    def answer_questions(self, counts, only_checks):
        """Answer up to `counts[concept]` questions on each concept as the page does, and return the `precision`s."""
        remaining = dict(counts)
        precisions = {}
        while remaining:
            answers = []
            for concept in list(remaining):
                response = self.questions.get_questions(concept, only_checks)
                batch = response["questions"][: remaining[concept]]
                remaining[concept] -= len(batch)
                if not batch:
                    precisions[concept] = response["concept"]["precision"]
                    del remaining[concept]
                answers += [self.judge_question(question, concept) for question in batch]
            self.save_answers(answers)
        return [(concept, precision) for concept, precision in precisions.items() if precision]

    def judge_question(self, question, concept):
        is_right = (question["id"], concept) in self.true_pairs
        is_skipped = bool(self.generator.random() < _SKIP_PROBABILITIES[is_right])
        if question["drawKey"]:
            self.questions.record_check(question["id"], concept, question["drawKey"], is_skipped)
        return question["id"], concept, "skip" if is_skipped else "right" if is_right else "wrong"

    def annotate_wrong_cards(self, concepts):
        answers = []
        for concept in concepts:
            cards = self.session.get_concept_page(concept)["sections"]["best"]
            wrong = [card for card in cards if (card["id"], concept) not in self.true_pairs and not card["isTest"]]
            answers += [(card["id"], concept, "wrong") for card in wrong[:2]]
        self.save_answers(answers)

    def review_concepts(self, concepts, max_check_count):
        """Return each concept with its `precision` after a first series of checks, and again after a second one."""
        counts = {concept: int(self.generator.integers(2, max_check_count // 2 + 1)) for concept in concepts}
        self.answer_questions(dict.fromkeys(concepts, 2), only_checks=False)
        precisions = self.answer_questions(counts, only_checks=True)
        self.annotate_wrong_cards(concepts)
        return precisions + self.answer_questions(counts, only_checks=True)


def compute_true_precisions(service, true_pairs):
    """Return by concept the true precision of the training videos that the model accepts, from a pass of its own."""
    run = service.run
    pairs = find_pairs_above(run.scanner, compute_threshold_logits(service.thresholds, run.model_concepts))
    pairs = pairs.join(run.model_features.list_usable_videos("train"), on="place", how="semi")
    return {
        run.model_concepts[column]: np.mean(
            [(video_id, run.model_concepts[column]) in true_pairs for video_id in service.get_videos(row_ids)["id"]]
        )
        for column, row_ids in pairs.group_by("concept").agg("place").rows()
    }


@contextlib.contextmanager
def _restore_files(paths):
    contents = {path: path.read_bytes() if path.exists() else b"" for path in paths}
    yield
    for path, content in contents.items():
        if path.exists():
            path.write_bytes(content)


def _review_model(session, true_pairs, round_index, seed_count, concept_count, max_check_count):
    """Return a row per interval that the app showed for the current model."""
    service = session.service
    true_precisions = compute_true_precisions(service, true_pairs)
    sample_key = service.precision.sample_key
    paths = [Path(service.run.job.reviewed), Path(service.precision.log.locations[0])]
    rows = []
    for seed in range(seed_count):
        reviewer = SimulatedReviewer(session, true_pairs, [round_index, seed])
        service.precision.sample_key = f"{sample_key} {seed}"  # an independent random order
        session.skipped.clear()
        with _restore_files(paths if seed < seed_count - 1 else []):
            concepts = reviewer.generator.permutation(sorted(true_precisions))[:concept_count].tolist()
            for concept, precision in reviewer.review_concepts(concepts, max_check_count):
                rows.append(precision | {"round": round_index, "truth": true_precisions[concept]})
    return rows


def simulate_review(job, overrides, seed_count, concept_count, max_check_count):
    """Return a frame of the intervals that were shown, and a list of each model's concepts before its review."""
    true_pairs = set(pl.read_csv(job.with_name("truth.csv"), infer_schema=False)["id", "concept"].rows())
    intervals = []
    concepts = []
    for round_index in range(_RETRAINING_COUNT + 1):
        pipeline.run(job, *overrides, quiet=True)
        with open_run_results(load_job(job, overrides), check_source=False) as run:
            session = ReviewSession("simulation", [], lambda run=run: run, lambda: None)
            with contextlib.closing(session):
                concepts += [
                    summary | {"round": round_index, "model": run.model.key}
                    for summary in session.get_overview()["concepts"]
                ]
                intervals += _review_model(session, true_pairs, round_index, seed_count, concept_count, max_check_count)
    is_covered = pl.col("truth").is_between(pl.col("low") - 1e-9, pl.col("high") + 1e-9)
    return pl.DataFrame(intervals).with_columns(is_covered=is_covered), concepts


def summarize_intervals(intervals):
    """Return the coverage and the width, without the intervals that are exact because every video is annotated."""
    sampled = intervals.filter(pl.col("answerCount") + pl.col("knownCount") < pl.col("acceptedCount"))
    return {
        "intervals": len(sampled),
        "coverage": sampled["is_covered"].mean(),
        "coverage after retraining": sampled.filter(pl.col("round") > 0)["is_covered"].mean(),
        "mean width": (sampled["high"] - sampled["low"]).mean(),
        "mean random checks": sampled["answerCount"].mean(),
        "mean skips": sampled["skippedCount"].mean(),
    }


def summarize_flags(concepts):
    """Compare the flag that the quality alone gives, as in a job without a ground truth, with the true AP."""
    frame = pl.DataFrame([{key: summary.get(key) for key in ("ap", "isLowQuality")} for summary in concepts])
    frame = frame.drop_nulls().with_columns(is_weak=pl.col("ap") < flags.MIN_AP)
    return {
        "concepts of 4 models": len(frame),
        "true AP under 0.5": frame["is_weak"].sum(),
        "flagged": frame["isLowQuality"].sum(),
        "both": len(frame.filter("is_weak", "isLowQuality")),
        "mean true AP, flagged": frame.filter("isLowQuality")["ap"].mean(),
        "mean true AP, others": frame.filter(~pl.col("isLowQuality"))["ap"].mean(),
    }


def run_benchmark(directory, size):
    """`ratio` is the lowest coverage of a data set, divided by the nominal 95%."""
    coverage = {}
    flag_accuracy = {}
    for name in _MAX_CHECK_COUNTS if size > SMOKE_SIZE else ["yt8m"]:
        reviewed = directory / f"{name}.csv"
        reviewed.write_text("id,concept,verdict\n")
        overrides = [f"output={directory / name}", f"reviewed={reviewed}"]
        limits = (max(round(3 * size), 1), 12, _MAX_CHECK_COUNTS[name]) if size > SMOKE_SIZE else (1, 1, 4)
        intervals, concepts = simulate_review(DATA / name / "job.yaml", overrides, *limits)
        coverage[name] = summarize_intervals(intervals)
        flag_accuracy[name] = summarize_flags(concepts)
    ratio = min(result["coverage"] for result in coverage.values()) / 0.95
    return {"ratio": ratio, "Precision intervals": coverage, "Flags from the quality alone": flag_accuracy}
