"""Annotations override the model in every export, search and review page."""

import json
import re

import numpy as np
import polars as pl
import pytest

import pipeline
from pipeline.apps.commands.reading import open_run_results
from pipeline.apps.review.annotation_requests import AnnotationHandlers, AnnotationRequest
from pipeline.apps.review.session import ReviewSession
from pipeline.apps.review.timelines import TimelineHandlers
from pipeline.apps.review.video_search import SearchHandlers
from pipeline.config.loading import load_job
from tests.support import projects
from tests.support.projects import ANIMALS, export_table

HEADER = "id,concept,verdict,start,end\n"
# Video i<n> shows ANIMALS[n % 4], so each verdict contradicts the content. i10 and i20 are test videos.
VERDICTS = "i1,dog,wrong,,\ni2,cat,right,,\ni20,cat,wrong,,\ni10,dog,right,,\n"
EXPECTED_SCORES = {
    ("i1", "dog"): 0,
    ("i9001", "dog"): 0,
    ("i2", "cat"): 1,
    ("i9002", "cat"): 1,
    ("i20", "cat"): 0,
    ("i10", "dog"): 1,
}


def create_job(directory, settings="", video_count=400):
    """Return a job with VERDICTS, in which i9001 and i9002 are duplicates of i1 and i2."""
    items = projects.generate_items(video_count)
    duplicates = items[[1, 2]].with_columns(id=pl.Series(["i9001", "i9002"]))
    job = projects.create_table_project(
        directory, pl.concat([items, duplicates]), f"reviewed: reviewed.csv\n{settings}"
    )
    (directory / "reviewed.csv").write_text(HEADER + VERDICTS)
    return job


def export_scores(job):
    return {(video, concept): score for video, concept, score in export_table(job, "scores", all=True).iter_rows()}


def search_scores(searcher, query, top):
    return {hit["id"]: hit["score"] for hit in searcher.search(query, top)}


def open_session(job):
    with open_run_results(load_job(job, [])) as run:
        return ReviewSession("test", [], lambda: run, lambda: pipeline.searcher(job))


@pytest.mark.parametrize("kind", ["train", "fusion", "model", "adapt"])
def test_exports_and_search_follow_the_verdicts(kind, table, tmp_path):
    settings = {
        "train": "",
        "fusion": "fusion: bcrf\n",
        "model": f"model: {table.directory / 'out/model'}\n",
        "adapt": f"adapt: {{source: {table.job}}}\n",
    }
    job = create_job(tmp_path, settings[kind])
    pipeline.run(job)
    scores = export_scores(job)
    assert {pair: scores[pair] for pair in EXPECTED_SCORES} == EXPECTED_SCORES
    assert export_table(job, "scores", top=1).filter(id="i20")["concept"].item() != "cat"
    for export_kind in ("timeline", "moments"):
        rows = {
            (row["id"], row["concept"]): row["score"] for row in export_table(job, export_kind, all=True).to_dicts()
        }
        assert {pair: rows.get(pair, 0) for pair in EXPECTED_SCORES} == EXPECTED_SCORES
    dataset = {(video, concept) for video, concept in export_table(job, "dataset")["id", "concept"].iter_rows()}
    assert dataset & EXPECTED_SCORES.keys() == {("i2", "cat"), ("i10", "dog")}
    for row in export_table(job, "selection").to_dicts():
        expected = EXPECTED_SCORES.get((row["id"], row["concept"]))
        assert expected is None or (row["weight"], row["kept"]) == (expected, bool(expected))

    searcher = pipeline.searcher(job)
    cats = search_scores(searcher, "cat", 500)
    assert cats["i2"] == cats["i9002"] == 1 and "i20" not in cats
    assert search_scores(searcher, "not dog", 500)["i9001"] == 1
    assert search_scores(searcher, "cat and horse", 500)["i2"] == pytest.approx(scores["i2", "horse"], abs=1e-5)
    assert search_scores(searcher, "dog or zebra", 500)["i1"] == pytest.approx(scores["i1", "zebra"], abs=1e-5)


def test_the_index_finds_a_right_video_that_it_would_not_propose(tmp_path):
    job = projects.create_table_project(
        tmp_path, projects.generate_items(6000), "index: true\nreviewed: reviewed.csv\n"
    )
    job.write_text(job.read_text().replace("shard_size: 50", "shard_size: 2000"))
    (tmp_path / "reviewed.csv").write_text(HEADER)
    pipeline.run(job)
    worst_id = export_table(job, "scores", all=True).filter(concept="cat").sort("score")["id"][0]
    (tmp_path / "reviewed.csv").write_text(f"{HEADER}{worst_id},cat,right,,\n")
    searcher = pipeline.searcher(job)
    assert searcher.index and search_scores(searcher, "cat", 20)[worst_id] == 1
    assert worst_id in search_scores(searcher, "cat or dog", 20)
    assert worst_id in [hit["id"] for hit in searcher.search("cat", 20, moments=True)]


def test_review_and_report_follow_each_annotation_without_retraining(table, tmp_path):
    job = create_job(tmp_path, f"model: {table.directory / 'out/model'}\n")
    pipeline.run(job)
    session = open_session(job)

    def check_counts():
        scores = export_scores(job)
        expected = {name: sum(scores[pair] >= 0.5 for pair in scores if pair[1] == name) for name in ANIMALS}
        assert {concept["name"]: concept["positiveCount"] for concept in session.get_overview()["concepts"]} == expected
        return expected

    cat_count = check_counts()["cat"]
    sections = session.get_concept_page("cat")["sections"]
    assert {card["id"]: card["score"] for card in sections["annotated"]} == {"i2": 1, "i20": 0}
    assert {card["id"] for card in sections["best"][:2]} == {"i2", "i9002"}
    assert TimelineHandlers(session).get_timeline("i9002", "cat")["concepts"][0] == ("cat", 1)
    best_id = next(card["id"] for card in sections["best"][2:] if not card["isTest"])
    search = SearchHandlers(session)
    assert best_id in [card["id"] for card in search.search_by_content("cat", "cat")["examples"]]

    def annotate_best(verdict):
        request = AnnotationRequest(id=best_id, concept="cat", verdict=verdict)
        return AnnotationHandlers(session).annotate_video(request)["concept"]["positiveCount"]

    assert annotate_best("wrong") == cat_count - 1 == check_counts()["cat"]
    assert best_id not in [card["id"] for card in search.search_by_content("cat", "cat")["examples"]]
    with open(pipeline.report(job)) as file:
        assert re.search(rf'"id": ?{json.dumps(best_id)}[^}}]*"score": ?0\.0,', file.read())
    assert annotate_best(None) == cat_count
    session.close()


@pytest.fixture
def timed_job(tmp_path):
    """Return a trained job of 12-second videos, in which video i<n> shows ANIMALS[n % 4] from second 4 to 8."""
    generator = np.random.default_rng(0)
    prototypes = generator.standard_normal((4, 24))
    features = 0.5 * generator.standard_normal((80, 12, 24))
    features[:, 4:8] += 2 * prototypes[np.arange(80) % 4, None]
    numbers = np.repeat(np.arange(80), 12)
    seconds = np.tile(np.arange(12), 80)
    columns = {"id": [f"i{number}" for number in numbers], "title": [ANIMALS[number % 4] for number in numbers]}
    rows = pl.DataFrame(columns | {"start": seconds, "end": seconds + 1, "look": features.reshape(-1, 24).astype("f4")})
    pipeline.run(projects.create_table_project(tmp_path / "source", rows))
    settings = f"model: {tmp_path / 'source/out/model'}\nreviewed: reviewed.csv\nindex: true\n"
    job = projects.create_table_project(tmp_path / "scored", rows, settings)
    job.with_name("reviewed.csv").write_text(HEADER)
    pipeline.run(job)
    return job


def test_intervals_override_the_segments_that_they_cover(timed_job):
    def get_segment_scores(timeline, video):
        return timeline.filter(id=video, concept="cat").sort("start")["score"].to_numpy()

    before = export_table(timed_job, "timeline")
    scores_before = export_scores(timed_job)
    rows = ["i0,cat,wrong,0,6", "i1,cat,right,9,11", "i2,cat,right,,", "i3,cat,right,1.1,1.3", "i4,cat,wrong,,"]
    rows += ["i8,cat,wrong,0,7", "i8,cat,wrong,7,12"]
    timed_job.with_name("reviewed.csv").write_text(HEADER + "\n".join(rows) + "\n")

    after = export_table(timed_job, "timeline")
    for video, seconds, score in (("i0", slice(0, 6), 0), ("i1", slice(9, 11), 1), ("i3", 1, 1), ("i4", slice(12), 0)):
        expected = get_segment_scores(before, video).copy()
        expected[seconds] = score
        np.testing.assert_array_equal(get_segment_scores(after, video), expected)
    assert get_segment_scores(after, "i2")[get_segment_scores(before, "i2").argmax()] == 1
    assert after.filter(concept="dog").equals(before.filter(concept="dog"))

    scores = export_scores(timed_job)
    assert [scores[video, "cat"] for video in ("i1", "i2", "i3", "i4", "i8")] == [1, 1, 1, 0, 0]
    assert scores["i0", "cat"] == scores_before["i0", "cat"]
    moments = export_table(timed_job, "moments").filter(concept="cat")
    assert moments.filter(id="i1")["start", "end", "score"].rows() == [(9, 11, 1)]
    assert moments.filter(id="i0")["start"].to_list() == [6] and not {"i4", "i8"} & set(moments["id"])
    dataset = export_table(timed_job, "dataset").filter(concept="cat")
    assert dataset.filter(id="i1")["start", "end", "score"].rows() == [(9, 11, 1)]
    assert dataset.filter(id="i0")["start"].to_list() == [6] and not {"i4", "i8"} & set(dataset["id"])

    for exact in (False, True):
        hits = pl.DataFrame(pipeline.search(timed_job, "cat", top=100, moments=True, exact=exact))
        assert hits.filter(id="i1")["start", "end"].rows() == [(9, 11)] and hits.filter(id="i0")["start"].item() == 6
        assert hits.filter(pl.col("id").is_in(["i4", "i8"]), pl.col("score") > 1e-9).is_empty()
    session = open_session(timed_job)
    assert session.get_concept_page("cat")["positiveCount"] == sum(
        scores[pair] >= 0.5 for pair in scores if pair[1] == "cat"
    )
    segments = TimelineHandlers(session).get_timeline("i1", "cat")["segments"]
    assert [score for _, _, score in segments[9:11]] == [1, 1]
    session.close()
