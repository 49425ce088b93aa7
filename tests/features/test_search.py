import json
import shutil

import polars as pl
import pytest

import pipeline
from pipeline.features.search.query import parse_query
from tests.support import projects
from tests.support.projects import export_table, get_computed_counts, run_webly


def get_video_indices(hits):
    return [int(hit["id"][1:]) for hit in hits]


def test_queries(table):
    hits = json.loads(run_webly("search", table.job, "Zebra", "--top=30", "--json").stdout)
    assert {n % 4 for n in get_video_indices(hits)} == {3} and "zebra" in hits[0]["title"]
    cat, dog = (
        {hit["id"]: hit["score"] for hit in pipeline.search(table.job, name, top=400)} for name in ("cat", "dog")
    )
    for query, term in (("cat and dog", lambda p: p), ("cat and not dog", lambda p: 1 - p)):
        best = sorted((cat[name] * term(dog[name]) for name in cat), reverse=True)[:5]
        assert [hit["score"] for hit in pipeline.search(table.job, query, top=5)] == pytest.approx(best, rel=1e-4)
    with pytest.raises(pipeline.InputError, match="Did you mean 'horse'"):
        pipeline.search(table.job, "cat and hrose")


def test_like_an_id_or_a_file(table, videos, tmp_path):
    indices = get_video_indices(pipeline.search(table.job, None, like="i2", top=5))
    assert 2 not in indices and {n % 4 for n in indices} == {2}
    projects.write_clip(tmp_path / "new.mp4", 2, 1234)
    assert all(
        hit["title"].startswith("A blue")
        for hit in pipeline.search(videos.job, None, like=str(tmp_path / "new.mp4"), top=5)
    )


def test_like_a_file_respects_the_cpu_limit(videos, tmp_path, monkeypatch):
    thread_counts = []
    monkeypatch.setattr("torch.get_num_threads", lambda: 8)
    monkeypatch.setattr("torch.set_num_threads", thread_counts.append)
    projects.write_clip(tmp_path / "new.mp4", 2, 1234)
    assert pipeline.search(videos.job, None, "resources.cpus=1", like=str(tmp_path / "new.mp4"))
    assert (thread_counts[0], thread_counts[-1]) == (1, 8)


def test_the_index_agrees_with_the_scan_and_grows_with_the_corpus(tmp_path):
    """A query rescores 600 candidates, or some thousands for a conjunction, so the codes have to rule out most."""
    first = projects.generate_items(20_000)
    table_job = projects.create_table_project(tmp_path, first, "index: true\n")
    table_job.write_text(table_job.read_text().replace("shard_size: 50", "truth: null").replace("truth: truth.csv", ""))

    def assert_index_matches_scan():
        indexed = pipeline.searcher(table_job)
        exact = pipeline.searcher(table_job, exact=True)
        assert indexed.index and not exact.index
        for run_query in (
            lambda s: s.search("dog", 20),
            lambda s: s.search("cat and not dog", 20),
            lambda s: s.like("i7", 20),
        ):
            actual, expected = (
                {hit["id"]: hit["score"] for hit in run_query(searcher)} for searcher in (indexed, exact)
            )
            common = actual.keys() & expected.keys()
            assert len(common) >= 17 and all(actual[name] == pytest.approx(expected[name], abs=1e-3) for name in common)

    assert get_computed_counts(pipeline.run(table_job))["index"] == 20_000
    assert_index_matches_scan()
    pl.concat([first, projects.generate_items(30, 1, 20_000)]).write_parquet(tmp_path / "items.parquet")
    assert get_computed_counts(pipeline.run(table_job))["index"] == 30
    assert_index_matches_scan()


def test_a_corpus_too_large_to_scan_is_partitioned_and_read_partially(tmp_path, monkeypatch):
    job = projects.create_table_project(tmp_path, projects.generate_items(6000), "index: true\n")
    job.write_text(job.read_text().replace("shard_size: 50", "shard_size: 1000"))
    pipeline.run(job)
    monkeypatch.setattr("pipeline.stages.index._MAX_SCANNED_VALUES", 1)
    monkeypatch.setattr("pipeline.stages.index._PART_BYTES", 1)
    assert get_computed_counts(pipeline.run(job)) == {"index": 6000}
    indexed = pipeline.searcher(job)
    exact = pipeline.searcher(job, exact=True)
    for query in ("dog", "cat and not dog", "horse or zebra"):
        actual, expected = ({hit["id"] for hit in searcher.search(query, 20)} for searcher in (indexed, exact))
        assert len(actual & expected) >= 17, query
    hit_ids = [hit["id"] for hit in indexed.search("dog", 6000)]
    assert 300 < len(hit_ids) == len(set(hit_ids)) < 2000


def test_a_model_scores_another_corpus_without_training(table, tmp_path):
    job = projects.create_table_project(tmp_path, projects.generate_items(100, seed=5).drop("title", "split"))
    job.write_text(f"table: items.parquet\ntruth: truth.csv\nmodel: {table.directory / 'out/model'}\n")
    result = pipeline.run(job)
    assert "train" not in result["stages"]
    assert get_computed_counts(result)["scores"] == 100
    assert result["metrics"]["map"] > 0.95
    assert not get_computed_counts(pipeline.run(job)) and len(export_table(job, "scores")) == 400
    assert get_video_indices(pipeline.search(job, "dog", top=1))[0] % 4 == 1 and pipeline.report(job)
    projects.generate_items(10).with_columns(look="sound").write_parquet(tmp_path / "items.parquet")
    with pytest.raises(pipeline.InputError, match="look features do not match"):
        pipeline.run(job, f"output={tmp_path / 'other'}")


@pytest.mark.parametrize(
    ("text", "terms", "signs", "clauses"),
    [
        ("Salt and Pepper or not cat", [1, 0], [1, -1], [0, 1]),
        ("a man and a dog", ["a man and a dog"], [1], [0]),
        ("cat and on a sofa and not at night", [0, "on a sofa", "at night"], [1, 1, -1], [0, 0, 0]),
        ("a bow or a gun and cat", ["a bow", "a gun", 0], [1, 1, 1], [0, 1, 1]),
    ],
)
def test_names_and_free_text_in_a_query(text, terms, signs, clauses):
    query = parse_query(text, ["cat", "salt and pepper"])
    assert (query.terms, query.signs.tolist(), query.clauses.tolist()) == (terms, signs, clauses)


def test_real_clips_with_no_text_get_classifiers_and_answer_any_text(shared, tmp_path):
    ground_truth = pl.read_csv(shared / "data/ucf/truth.csv").group_by("concept", maintain_order=True).head(2)
    (tmp_path / "videos").mkdir()
    for number, name in enumerate(ground_truth["id"]):
        shutil.copy(next((shared / "data/ucf/videos").rglob(f"{name}.[am]*")), tmp_path / f"videos/{number}.mp4")
    ground_truth = ground_truth.with_columns(id=pl.int_range(pl.len()).cast(pl.String))
    ground_truth.write_csv(tmp_path / "truth.csv")
    job = tmp_path / "job.yaml"
    settings = "truth: truth.csv\nindex: true\nfeatures: {rgb: {frames: 2}, motion: false, audio: false}"
    job.write_text(f"videos: videos\nconcepts: {shared}/data/ucf/concepts.txt\n{settings}")
    assert pipeline.run(job)["metrics"]["map"] > 0.9
    searcher = pipeline.searcher(job)
    concept = dict(ground_truth.select("id", "concept").iter_rows())
    for text in ("an infant on the floor", "ein Säugling auf dem Boden", "a small child and not bowling"):
        [hit] = searcher.search(text, top=1)
        assert searcher.index and concept[hit["id"]] == "baby crawling" and hit["path"].endswith(f"/{hit['id']}.mp4")
    assert searcher.search("a bowling alley", top=1, moments=True)[0]["end"] > 0
