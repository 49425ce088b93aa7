import contextlib
import io
import resource
from concurrent.futures import ThreadPoolExecutor

import av
import polars as pl
import pytest

import pipeline
from pipeline.apps.commands.reading import open_run_results
from pipeline.apps.review.service import ReviewService
from pipeline.config.loading import load_job
from pipeline.readers.annotations import annotation_file
from pipeline.storage import updates
from tests.support import projects
from tests.support.projects import ANIMALS, export_table


def test_the_server_rejects_foreign_origins_and_unknown_videos(video_job, start_app):
    app = start_app(video_job)
    assert app.send_request("/", token="other")[0] == app.send_request("/media/clip", token="")[0] == 403
    assert app.send_request("/api/overview", headers={"Host": "example.test"})[0] == 403
    annotation = {"id": "Clip é0 [v00]", "concept": "red", "verdict": "wrong"}
    assert app.send_request("/api/annotations", annotation, {"Origin": "http://localhost:1"})[0] == 403
    assert app.send_request("/api/annotations", annotation | {"id": "x" * 11_000})[0] == 413
    assert app("overview")["newAnnotationCount"] == 0
    tunnel = {"Host": "localhost:9000", "Origin": "http://localhost:9000"}
    assert app.send_request("/api/annotations", annotation, tunnel)[0] == 200
    for name in ("../job.yaml", str(video_job), "Clip é0 [v00].mp4"):
        assert app.send_request("/media/clip", id=name, start=0, end=1)[0] == 400
    status, clip = app.send_request("/media/clip", id="Clip é1 [v01]", start=0, end=1)
    with av.open(io.BytesIO(clip)) as file:
        assert status == 200 and next(file.decode(video=0)).to_ndarray(format="rgb24").mean((0, 1)).argmax() == 1
    assert [card["id"] for card in app("find", text="V07")["examples"]] == ["Clip é7 [v07]"]


def test_two_servers_an_editor_and_a_run_lose_no_annotations(table_job, start_app):
    apps = start_app(table_job), start_app(table_job)
    path = table_job.with_name("reviewed.csv")
    expected_ids = [f"i{n}" for n in range(1, 80) if n % 5]
    with ThreadPoolExecutor(5) as pool:
        running = pool.submit(pipeline.run, table_job, force="train")
        list(pool.map(lambda video: apps[int(video[1:]) % 2].annotate_pair(video, "cat", "wrong"), expected_ids))
        running.result()
    with path.open("a") as file:
        file.write(" i81 ,DOG,Right")
    apps[0].annotate_pair("i82", "horse", "right")
    assert sorted(pl.read_csv(path)["id"].str.strip_chars()) == sorted([*expected_ids, "i81", "i82"])
    assert [card["id"] for card in apps[1]("concept", concept="dog")["sections"]["annotated"]] == ["i81"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "\ufeffMy marks\r\n\r\nNote;Verdict;Concept;ID\r\ncafé;wrong;Cat;i1\r\n".encode()),
        ("a.tsv", "id\tconcept\tverdict\tnote\ni1\tcat\twrong\tcafé".encode()),
        ("a.jsonl", '{"id": "i1", "concept": "cat", "verdict": "wrong", "note": "café"}\n'.encode()),
    ],
)
def test_a_file_of_annotations_keeps_its_format(table_job, start_app, name, content):
    (path := table_job.with_name(name)).write_bytes(content)
    table_job.write_text(f"{table_job.read_text()}reviewed: {name}\n")
    start_app(table_job).annotate_pair("i2", "cat", "right")
    assert path.read_bytes().startswith(content)
    pipeline.run(table_job)
    weights = export_table(table_job, "selection").filter(pl.col("id").is_in(["i1", "i2"]), concept="cat")["weight"]
    assert weights.to_list() == [0, 1]


def test_annotations_rerank_immediately_and_all_wrong_can_be_undone(table_job, start_app):
    app = start_app(table_job)
    before = app("concept", concept="cat")
    matches = export_table(table_job, "selection").filter(concept="cat")["id"]
    scores = dict(export_table(table_job, "scores", all=True).filter(concept="cat")["id", "score"].rows())
    for video in matches:
        app.annotate_pair(video, "cat", "wrong")
    best = app("concept", concept="cat")["sections"]["best"]
    assert not {card["id"] for card in best} & set(matches)
    assert [card["score"] for card in best] == pytest.approx([scores[card["id"]] for card in best], abs=0.006)
    unannotated = [card["id"] for card in before["sections"]["best"] if card["id"] not in matches]
    assert [card["id"] for card in best[: len(unannotated)]] != unannotated  # the rest are reranked
    app("retrain", {})
    projects.wait_until(lambda: not app("status")["isRunning"])
    page = app("concept", concept="cat")
    assert app("status")["error"] is None and len(page["sections"]["annotated"]) == len(matches)
    assert page["previous"]["matchCount"] == before["matchCount"]
    assert app.annotate_pair(matches[0], "cat", None)["concept"]["annotationCount"] == len(matches) - 1


def test_the_exported_queue_matches_the_app_and_correct_annotations_do_not_lower_quality(tmp_path, start_app):
    items = projects.generate_items(600).with_columns(
        pl.when(pl.int_range(600) % 7 == 0).then("title").otherwise(pl.lit("Hi"))
    )
    job = projects.create_table_project(tmp_path, items)
    pipeline.run(job)
    app = start_app(job)
    queue = pl.DataFrame(pipeline.export(job, "queue", top=12))
    expected_ids = pl.DataFrame(pipeline.export(job, "queue", top=4)).filter(concept="dog")["id"].to_list()
    assert [question["id"] for question in app("questions", concept="dog")["questions"]] == expected_ids
    assert queue["why"].eq("random check").sum() == 8 and not queue.join(items.filter(split="test"), on="id").height
    before = app("overview")["concepts"]
    for video, concept in queue["id", "concept"].rows():
        app.annotate_pair(video, concept, "right" if ANIMALS[int(video[1:]) % 4] == concept else "wrong")
    for stats in app("overview")["concepts"]:
        assert stats["precision"]["answerCount"] >= 2 and stats["precision"]["low"] < stats["precision"]["high"]
    app("retrain", {})
    projects.wait_until(lambda: not app("status")["isRunning"])
    for old, new in zip(before, app("overview")["concepts"], strict=True):
        assert new["previous"]["quality"] == old["quality"]
        assert new["quality"] >= old["quality"] - 0.02 and new["ap"] >= old["ap"] - 0.02
        assert new["flag"] in (None, old["flag"])
    assert not pl.DataFrame(pipeline.export(job, "queue")).join(queue, on=["id", "concept"]).height


def test_a_quality_regression_is_reported(table_job):
    def read_concept(*overrides):
        with open_run_results(load_job(table_job, overrides)) as run:
            service = ReviewService(run)
            service.write_cache()
            return service.build_overview()["concepts"][0]

    before = read_concept()
    rows = [f"i{number},cat,wrong" for number in range(0, 360, 4) if number % 5]
    (path := table_job.with_name("mistakes.csv")).write_text("\n".join(["id,concept,verdict", *rows]))
    pipeline.run(table_job, f"reviewed={path}")
    after = read_concept(f"reviewed={path}")
    assert after["previous"]["quality"] == before["quality"]
    assert after["quality"] < before["quality"] - 0.05 and after["flag"] == "weak"


def test_an_annotation_on_a_full_disk_leaves_the_file_and_the_app_usable(table_job, start_app):
    app = start_app(table_job)
    app.annotate_pair("i1", "cat", "wrong")
    path = table_job.with_name("reviewed.csv")
    content = path.read_bytes()
    limits = resource.prlimit(app.process.pid, resource.RLIMIT_FSIZE, (len(content) + 5, resource.RLIM_INFINITY))
    status, reply = app.send_request("/api/annotations", {"id": "i2", "concept": "cat", "verdict": "wrong"})
    assert status == 500 and b"reviewed.csv" in reply and path.read_bytes() == content
    resource.prlimit(app.process.pid, resource.RLIMIT_FSIZE, limits)
    assert app.annotate_pair("i2", "cat", "wrong")["concept"]["annotationCount"] == 2
    assert pl.read_csv(path)["id"].to_list() == ["i1", "i2"]


def test_annotations_from_two_machines_on_s3_are_all_kept(table_job, s3, monkeypatch):
    location = s3.uri("reviewed.csv")
    annotation_file.create_file(location)
    monkeypatch.setattr(updates, "lock_file", lambda location: contextlib.nullcontext())  # machines share no lock
    with open_run_results(load_job(table_job, [f"reviewed={location}"])) as run:
        first = ReviewService(run)
        second = ReviewService(run)
        update = updates.update_file

        def update_after_other_machine(*arguments):
            monkeypatch.setattr(updates, "update_file", update)
            second.store.set_verdict("i2", second.get_video("i2")["place"], 0, -1)
            update(*arguments)

        monkeypatch.setattr(updates, "update_file", update_after_other_machine)
        first.store.set_verdict("i1", first.get_video("i1")["place"], 0, -1)
        assert len(first.store.read_verdicts()[0]) == len(second.store.read_verdicts()[0]) == 2
    assert s3.read("reviewed.csv") == b"id,concept,verdict\ni2,cat,wrong\ni1,cat,wrong\n"


def test_the_timeline_page_matches_search_scores_at_any_row_offset(tmp_path, start_app):
    job = projects.create_table_project(tmp_path, projects.generate_items(2500))
    job.write_text(job.read_text().replace("shard_size: 50", "shard_size: 2500"))
    pipeline.run(job)
    app = start_app(job)
    for hit in pipeline.search(job, "dog", top=600)[::40]:
        assert dict(app("timeline", id=hit["id"], concept="dog")["concepts"])["dog"] == pytest.approx(
            hit["score"], abs=0.01
        )
