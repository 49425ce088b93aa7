"""The precision interval, the record of random checks, and their simulation through the app's handlers."""

import contextlib
import shutil

import numpy as np
import polars as pl
import pytest

import pipeline
from benchmarks.precision import SimulatedReviewer, simulate_review, summarize_intervals
from pipeline.apps.commands.reading import open_run_results
from pipeline.apps.review import curves, flags
from pipeline.apps.review.precision_interval import Observation, compute_precision_interval
from pipeline.apps.review.session import ReviewSession
from pipeline.config.loading import load_job
from pipeline.errors import InputError
from tests.apps.test_thresholds import export_thresholds, generate_noisy_items
from tests.support import projects
from tests.support.projects import ANIMALS

ITEMS = generate_noisy_items(600)
TRUE_PAIRS = {(video_id, ANIMALS[int(video_id[1:]) % 4]) for video_id in ITEMS["id"]}


def simulate_observations(generator, labels, draw_count, skip_probability):
    """Draw at random and skip only wrong videos. Halfway, annotate most of the other wrong ones."""
    unknown = generator.permutation(labels).tolist()
    observations = []
    for index in range(draw_count):
        if index == draw_count // 2:
            is_annotated = ~np.array(unknown, bool) & (generator.random(len(unknown)) < 0.7)
            observations += [Observation(False, False)] * is_annotated.sum()
            unknown = generator.permutation(np.array(unknown, bool)[~is_annotated]).tolist()
        if unknown:
            is_right = unknown.pop()
            is_skipped = not is_right and generator.random() < skip_probability
            observations.append(Observation(True, None if is_skipped else is_right))
    return observations


@pytest.mark.parametrize("skip_probability", [0, 0.5])
@pytest.mark.parametrize(("video_count", "draw_count"), [(12, 6), (50, 30), (2000, 6), (2000, 30)])
def test_the_interval_covers_the_precision_despite_selective_annotations(video_count, draw_count, skip_probability):
    generator = np.random.default_rng(0)
    is_covered = []
    for _ in range(300):
        labels = generator.random(video_count) < generator.random()
        observations = simulate_observations(generator, labels, draw_count, skip_probability)
        interval = compute_precision_interval(video_count, observations)
        assert 0 <= interval.low <= interval.estimate <= interval.high <= 1
        is_covered.append(interval.low <= labels.mean() <= interval.high)
    assert np.mean(is_covered) >= 0.93


def test_known_answers_bound_the_interval():
    known = [Observation(False, True)] * 11 + [Observation(False, False)] * 9
    assert compute_precision_interval(20, known).low == compute_precision_interval(20, known).high == 0.55
    interval = compute_precision_interval(25, [*known, *[Observation(True, False)] * 4])
    assert (interval.low, interval.high) == (0.44, 0.48)


@pytest.fixture(scope="module")
def finished_directory(tmp_path_factory):
    job = projects.create_table_project(tmp_path_factory.mktemp("precision"), ITEMS, "reviewed: reviewed.csv\n")
    job.write_text(job.read_text().replace("shard_size: 50", "shard_size: 600").replace("truth: truth.csv\n", ""))
    job.with_name("reviewed.csv").write_text("id,concept,verdict\n")
    pipeline.run(job)
    return job.parent


@pytest.fixture
def job(finished_directory, tmp_path):
    return shutil.copytree(finished_directory, tmp_path / "copy") / "job.yaml"


@contextlib.contextmanager
def open_reviewer(job):
    with open_run_results(load_job(job, [])) as run:
        yield SimulatedReviewer(ReviewSession("test", [], lambda: run, lambda: None), TRUE_PAIRS, seed=0)


def get_summary(reviewer, concept="cat"):
    return reviewer.questions.get_questions(concept, only_checks=True)["concept"]


def test_the_interval_covers_the_precision_over_three_rounds_of_retraining(job):
    intervals, concepts = simulate_review(job, [], seed_count=1, concept_count=4, max_check_count=8)
    result = summarize_intervals(intervals)
    assert len({summary["model"] for summary in concepts}) == 4 and intervals["skippedCount"].sum() > 0
    assert result["intervals"] >= 20 and result["coverage"] >= 0.9 and result["mean width"] < 0.7


def test_only_recorded_draws_are_random_checks_and_the_export_shares_their_precision(job):
    with open_reviewer(job) as reviewer:
        first = reviewer.questions.get_questions("cat", only_checks=True)["questions"][0]
        reviewer.questions.record_check(first["id"], "cat", "the key of another model")
        reviewer.save_answers([(first["id"], "cat", "right")])
        assert get_summary(reviewer)["precision"] is None
        with pytest.raises(InputError, match="does not accept it"):
            reviewer.questions.record_check("i0", "cat", first["drawKey"])  # a test video
        [(_, precision)] = reviewer.answer_questions({"cat": 12}, only_checks=True)
        assert precision["answerCount"] + precision["skippedCount"] == 12 and precision["knownCount"] == 1
    row = export_thresholds(job, 0.3, save=True)["cat"]
    with open_reviewer(job) as reviewer:
        saved = get_summary(reviewer)["precision"]
        assert row["basis"] == "annotations" and saved["threshold"] == pytest.approx(row["threshold"])
        assert (saved["low"], saved["high"]) == pytest.approx((row["precision_low"], row["precision_high"]), abs=0.01)
        service = reviewer.session.service
        # Draws above a threshold say nothing about the videos below it.
        curves.write_threshold_state(service.run, "cat", curves.ThresholdState({"threshold": 0.2}, 0.2))
        service.reload_thresholds()
        assert get_summary(reviewer)["precision"] is None
        [(_, lowered)] = reviewer.answer_questions({"cat": 2}, only_checks=True)
        assert lowered["acceptedCount"] > precision["acceptedCount"]
        assert lowered["knownCount"] >= precision["answerCount"]


def test_checks_are_recorded_beside_the_annotations_if_the_output_is_not_writable(job):
    job.with_name("out").joinpath("checks").mkdir()
    job.with_name("out").joinpath("checks/model.jsonl").touch(0o444)
    with open_reviewer(job) as reviewer:
        [(_, precision)] = reviewer.answer_questions({"cat": 3}, only_checks=True)
    with job.with_name(".reviewed.csv.checks").open("a") as file:
        file.write('["a truncated line\n')
    with open_reviewer(job) as reviewer:
        assert get_summary(reviewer)["precision"] == precision


def test_the_previous_model_is_the_one_that_a_promotion_replaced(job):
    def read_overview():
        with open_reviewer(job) as reviewer:
            return reviewer.session.get_overview()

    first = read_overview()
    rows = pl.DataFrame({"id": [f"i{n}" for n in range(4, 200, 20)], "concept": "cat", "verdict": "wrong"})
    rows.write_csv(job.with_name("reviewed.csv"))
    pipeline.run(job)
    second = read_overview()
    pipeline.promote(job, first["modelKey"])
    third = read_overview()
    assert [overview["previousModelKey"] for overview in (first, second, third)] == [
        None,
        first["modelKey"],
        second["modelKey"],
    ]
    assert third["concepts"][0]["previous"]["quality"] == second["concepts"][0]["quality"]


def test_a_measurement_decides_the_flag_and_misleading_titles_are_named():
    summary = {"quality": 0.99, "isLowQuality": False, "ap": 0.4, "precision": None, "earlierPrecision": None}
    assert flags.choose_flag(summary, is_new=False) == "weak"
    assert flags.choose_flag(summary | {"ap": 0.9, "isLowQuality": True}, is_new=False) is None
    assert flags.choose_flag(summary | {"ap": None, "isLowQuality": True}, is_new=False) == "weak"
    summary |= {"flag": None, "matchCount": 19, "acceptedMatchCount": 19}
    examples = pl.DataFrame({"matched": [True] * 6, "verdict": [-1] * 6})
    assert not flags.list_advice(summary, examples.head(4))
    assert "of 6 annotated videos" in flags.list_advice(summary, examples)[0]
    assert "of 19 videos" in flags.list_advice(summary | {"acceptedMatchCount": 0}, examples.head(4))[0]
