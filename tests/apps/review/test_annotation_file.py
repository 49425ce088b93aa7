"""The rows that annotating leaves in the `reviewed` file, and the server's errors."""

import dataclasses
import json
import os
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest

from pipeline.apps.commands.reading import open_run_results
from pipeline.apps.review.annotation_store import AnnotationStore
from pipeline.apps.review.error_responses import describe_failure
from pipeline.config.loading import load_job
from pipeline.readers.annotations import annotation_file
from pipeline.readers.annotations.pairs import read_judgments
from tests.support.projects import ANIMALS, wait_until

# Permission bits apply to root only without its capabilities.
UNPRIVILEGED_LAUNCHER = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []


@pytest.fixture
def open_store(table, tmp_path):
    """Yield a function that returns a function that annotates the shared job in a file with the given content."""
    with open_run_results(load_job(table.directory / "job.yaml")) as run:

        def open_store(name, content):
            (path := tmp_path / name).write_bytes(content.encode())
            annotation_file.create_file(str(path))
            job = run.job.model_copy(update={"reviewed": str(path)})
            store = AnnotationStore(dataclasses.replace(run.pair_files, job=job))

            def set_verdict(video, concept, *arguments):
                row_id = run.catalog.resolve_ids(pl.Series([video]))["place"].item()
                return store.set_verdict(video, row_id, ANIMALS.index(concept), *arguments)

            return path, set_verdict

        yield open_store


def test_a_withdrawal_changes_only_its_own_rows(open_store):
    header = "id,concept,verdict\n"
    european = '\ufeffMine\r\n\r\nNote;Verdict;Concept;ID\r\n;wrong;Cat;i1\r\n\r\n"a;b";yes;dog;"i1"\r\n'
    other_record = '{"id": "i2", "concept": "cat", "verdict": "right", "note": "café"}\n'
    cases = [
        ("a.csv", european, european.replace(";wrong;Cat;i1\r\n", "")),
        ("a.csv", "id,concept,verdict,note\ni1,cat,wrong,a toy\n", "id,concept,verdict,note\ni1,cat,unjudged,a toy\n"),
        ("a.csv", f"{header}i1,cat,right\n,,\ni2,cat,no\n i1.mp4 ,CAT,wrong\n", f"{header},,\ni2,cat,no\n"),
        ("a.csv", f"{header}i1,dog;cat;horse,right\n", f"{header}i1,dog;horse,right\n"),
        ("a.csv", f"{header}i2,cat,wrong\ni2,cat,unjudged\n", f"{header}i2,cat,wrong\ni2,cat,unjudged\n"),
        ("a.csv", f"{header}gone,cat,right\ni1,cat,right\n", f"{header}gone,cat,right\ni1,cat,unjudged\n"),
        ("a.csv", "id,concept,keep\ni1,cat,0\ni2,cat,1\ni3,cat,-1\n", "id,concept,keep\ni2,cat,1\ni3,cat,unjudged\n"),
        ("a.jsonl", '{"id": "i1", "concept": "cat", "verdict": "wrong"}\n' + other_record, other_record),
    ]
    for name, content, expected in cases:
        path, set_verdict = open_store(name, content)
        set_verdict("i1", "cat", 0)
        assert path.read_bytes().decode() == expected
        for entry in annotation_file.read_log(str(path)).values() if content != expected else ():
            assert entry.row_count == annotation_file.count_rows(str(path))


@pytest.mark.parametrize(("seed", "name"), [(0, "a.csv"), (1, "a.jsonl"), (2, "a.parquet")])
def test_the_rows_are_exactly_the_annotations_in_effect_and_each_change_can_be_undone(open_store, seed, name):
    generator = random.Random(seed)
    path, set_verdict = open_store(name, "")

    def read_annotations():
        rows = pl.concat(read_judgments(str(path), required=True)).select("id", "start", "end", "value").rows()
        annotations = {row[:3]: 2 * row[3] - 1 for row in rows}
        assert len(annotations) == len(rows) and set(annotations.values()) <= {1, -1}
        return annotations

    for _ in range(20):
        before = read_annotations()
        video = generator.choice(["i1", "i2"])
        interval = generator.choice([None, None, (0.5, 2.0), (1.0, 4.25)])
        verdict = generator.choice([1, -1, 0])
        replaced = set_verdict(video, "cat", verdict, interval)
        after = read_annotations()
        if after != before:
            assert annotation_file.read_log(str(path))[video, "cat"].row_count == len(after)
        has_right_row = any(key[0] == video and value == 1 for key, value in after.items())
        if interval or verdict != 1:
            assert after.get((video, *(interval or (None, None))), 0) == verdict
        if not interval:
            assert has_right_row == (verdict == 1)
        assert not (has_right_row and after.get((video, None, None)) == -1)
        assert all(after.get(key) == value for key, value in before.items() if key[0] != video)
        if generator.random() < 0.4:
            originals = {old_interval: old_verdict for old_verdict, old_interval in replaced}
            for old_interval, old_verdict in ({interval: 0} | originals).items():
                set_verdict(video, "cat", old_verdict, old_interval)
            assert read_annotations() == before


def read_error(app, path, body=None, **query):
    status, content = app.send_request(path, body, **query)
    return status, json.loads(content)["error"]


def test_two_servers_edit_one_file_and_describe_errors_in_words(table_job, start_app):
    apps = start_app(table_job), start_app(table_job)
    path = table_job.with_name("reviewed.csv")
    videos = [f"i{number}" for number in range(1, 15) if number % 5]

    def annotate_twice(index):
        apps[index % 2].annotate_pair(videos[index], "cat", "wrong")
        apps[1 - index % 2].annotate_pair(videos[index], "cat", "right" if index % 3 else None)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(annotate_twice, range(len(videos))))
    expected_rows = {(video, "cat", "right") for index, video in enumerate(videos) if index % 3}
    assert sorted(pl.read_csv(path).rows()) == sorted(expected_rows)
    for app in apps:
        cards = app("concept", concept="cat")["sections"]["annotated"]
        assert {(card["id"], "cat", card["verdict"]) for card in cards} == expected_rows

    content = path.read_bytes()
    pair = {"id": "i2", "concept": "cat"}
    for body, expected_status, expected_text in (
        (pair, 400, "The request's field 'verdict' is missing."),
        (pair | {"verdict": None, "expected": "wrong"}, 409, "now annotated as right for cat"),
        (pair | {"verdict": "maybe"}, 400, "it should be 'right', 'wrong' or 'skip'."),
        (pair | {"verdict": "wrong", "start": 2}, 400, "both a start and a later end"),
        (pair | {"verdict": "wrong", "begin": 2}, 400, "'begin' is unknown"),
        ([], 400, "must be a JSON object"),
    ):
        status, message = read_error(app, "/api/annotations", body)
        assert status == expected_status and expected_text in message
    assert path.read_bytes() == content
    assert "2,001 characters. Shorten it" in read_error(app, "/api/find", text="x" * 2001)[1]
    assert "does not serve GET /api/retrain" in read_error(app, "/api/retrain")[1]
    status, page = app.send_request("/<b>", headers={"Accept": "text/html"})
    assert status == 404 and page.startswith(b"<!doctype html>") and b"GET /&lt;b&gt;" in page

    response = app("annotations", pair | {"verdict": "wrong"})
    assert response["replaced"] == [{"verdict": "right", "interval": None}]
    assert app("annotations", pair | {"verdict": "right", "start": 1, "end": 2.5})["verdict"] == "right"
    assert pl.read_csv(path).filter(id="i2").rows() == [("i2", "cat", "right", 1, 2.5)]
    path.write_text("id,concept,verdict\ni1,cat,perhaps\n")
    status, message = read_error(app, "/api/annotations", pair | {"verdict": "wrong"})
    assert status == 500 and "not 'perhaps'" in message  # the page keeps the annotation, and sends it again
    path.unlink()
    message = read_error(app, "/api/overview")[1]
    assert "reviewed.csv" in message and "Errno" not in message


def test_an_unexpected_error_is_logged_and_summarized(caplog):
    assert describe_failure(KeyError("place")).startswith("The app failed unexpectedly (KeyError).")
    assert "KeyError: 'place'" in caplog.text


def test_a_read_only_job_directory(table_job, start_app):
    directory = table_job.parent
    job_text = table_job.read_text()
    table_job.chmod(0o444)
    directory.chmod(0o555)
    assert subprocess.run([*UNPRIVILEGED_LAUNCHER, "touch", directory / "probe"], capture_output=True).returncode
    app = start_app(table_job, launcher=UNPRIVILEGED_LAUNCHER)
    path = directory / "out" / "reviewed.csv"
    for video, verdict in (("i1", "wrong"), ("i2", "wrong"), ("i1", None)):
        app.annotate_pair(video, "cat", verdict)
    assert path.read_text() == "id,concept,verdict\ni2,cat,wrong\n" and table_job.read_text() == job_text
    assert load_job(table_job).reviewed == str(path)

    path.parent.chmod(0o555)  # the file can then be appended to, but not replaced
    assert app.annotate_pair("i2", "cat", None)["concept"]["annotationCount"] == 0
    assert path.read_text().endswith("i2,cat,wrong\ni2,cat,unjudged\n")
    annotation = {"id": "i3", "concept": "cat", "verdict": "right"}
    path.chmod(0o444)
    assert read_error(app, "/api/annotations", annotation) == (500, f"{path} is read-only. Make it writable.")
    path.chmod(0o200)
    assert read_error(app, "/api/annotations", annotation)[1].startswith(f"Permission to access {path} is denied.")
    path.chmod(0o644)
    path.parent.chmod(0o755)
    assert app("annotations", annotation)["concept"]["annotationCount"] == 1

    (directory / "concepts.txt").chmod(0o000)
    app("retrain", {})
    wait_until(lambda: not app("status")["isRunning"])
    assert "Permission to access" in app("status")["error"] and "concepts.txt" in app("status")["error"]
    directory.chmod(0o755)
