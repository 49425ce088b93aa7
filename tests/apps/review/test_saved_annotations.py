"""Merging the files that a report saves. test_report.py checks that the browser writes this format."""

import os
import shutil
import time
from datetime import UTC, datetime

import pytest

import pipeline
from pipeline.config.loading import load_job
from pipeline.config.saved_annotations import get_directory_key
from pipeline.readers.annotations import annotation_file
from pipeline.readers.annotations.annotation_file import AnnotationRow
from pipeline.readers.annotations.verdicts import RELEVANT

HEADER = "id,concept,verdict\n"
NOW = time.time()


@pytest.fixture
def job(tmp_path):
    path = tmp_path / "project" / "job.yaml"
    path.parent.mkdir()
    path.write_text("table: items.parquet\nconcepts: [cat, dog]\n")
    return path


def write_reviewed(job, text, age=0):
    """Write the job's `reviewed` file as of `age` seconds ago."""
    if "reviewed" not in job.read_text():
        job.write_text(f"{job.read_text()}reviewed: reviewed.csv\n")
    path = job.with_name("reviewed.csv")
    path.write_text(text)
    os.utime(path, (NOW - age, NOW - age))
    return path


def save_annotation(job, row, age, base="0:unjudged", name="saved.csv", model_key="0123456789abcdef"):
    """Write a report's file with one annotation made `age` seconds ago. `base` is the row count and verdict it saw."""
    annotated_at = datetime.fromtimestamp(NOW - age, UTC).isoformat()
    job.with_name(name).write_text(
        "\ufeffid,concept,verdict,annotated_at,webly_job,webly_report\n"
        f"{row},{annotated_at},{job.name},{get_directory_key(job)}:{model_key}:{base}\n"
    )
    return job.with_name(name)


def test_a_job_without_reviewed_gets_its_own_file_and_no_other_job_does(job, caplog):
    other_job = shutil.copy(job, job.with_name("other.yaml"))
    save_annotation(job, "i1,cat,wrong", 10)
    assert load_job(other_job).reviewed is None and not caplog.text
    save_annotation(other_job, "i2,dog,right", 10, name="saved (1).csv")
    for path, name, row in ((job, "reviewed.csv", "i1,cat,wrong"), (other_job, "other-reviewed.csv", "i2,dog,right")):
        assert load_job(path).reviewed == str(job.with_name(name))
        assert job.with_name(name).read_text() == f"{HEADER}{row}\n"


def test_a_file_of_another_project_is_named_and_not_used(job, tmp_path, caplog):
    other_job = shutil.copy(job, tmp_path / "job.yaml")
    save_annotation(job, "i1,cat,wrong", 10).rename(tmp_path / "saved.csv")
    assert load_job(other_job).reviewed is None and "saved.csv is not used" in caplog.text


def test_a_project_may_move_with_its_output(job, tmp_path):
    (job.parent / "out/models/0123456789abcdef").mkdir(parents=True)
    save_annotation(job, "i1,cat,wrong", 10)
    assert load_job(job.parent.rename(tmp_path / "moved") / "job.yaml").reviewed


def test_an_overriding_file_is_not_modified(job):
    (path := job.with_name("experiment.csv")).write_text(HEADER)
    save_annotation(job, "i1,cat,wrong", 10)
    load_job(job, [f"reviewed={path}"])
    assert load_job(job, ["reviewed="]).reviewed is None and path.read_text() == HEADER


def test_an_unused_reviewed_file_is_named(job, caplog):
    job.with_name("reviewed.csv").write_text(f"{HEADER}i1,cat,wrong\n")
    assert load_job(job).reviewed is None and "add `reviewed: reviewed.csv` to job.yaml" in caplog.text


@pytest.mark.parametrize(
    ("rows", "file_age", "base", "is_added"),
    [
        ("i1,cat,right\n", 99, "1:right", True),
        ("i1,cat,right\ni2,dog,right\n", 0, "1:right", True),  # another pair was added later
        ("i1,cat,right\n", 20, "0:unjudged", True),  # added after the report was written, before the annotation
        ("i1,cat,right\n", 0, "0:unjudged", False),
        ("clips/i1.mp4,Cat,right\n", 0, "0:unjudged", False),
        ("i1,cat,right\ni1,cat,right\n", 0, "1:right", False),  # confirmed later
        ("i1,cat,wrong\n", 99, "0:unjudged", False),
    ],
)
def test_the_newer_of_an_edit_and_an_annotation_takes_precedence(job, rows, file_age, base, is_added):
    path = write_reviewed(job, HEADER + rows, file_age)
    save_annotation(job, "i1,cat,wrong", 10, base)
    for _ in range(2):
        load_job(job)
        assert path.read_text() == HEADER + (rows.replace("cat,right", "cat,wrong") if is_added else rows)


@pytest.mark.parametrize(("app_age", "is_added"), [(20, True), (5, False)])
def test_annotations_from_the_app_are_ordered_by_their_timestamps(job, app_age, is_added):
    path = write_reviewed(job, f"{HEADER}i1,cat,right\n")
    annotation_file.append_log(str(path), [(AnnotationRow("i1", "cat", RELEVANT), NOW - app_age)], row_count=1)
    save_annotation(job, "i1,cat,wrong", 10)
    load_job(job)
    assert path.read_text().endswith("wrong\n") == is_added


def test_files_merge_by_time_in_any_order_and_only_once(job):
    path = write_reviewed(job, HEADER, 99)
    save_annotation(job, "i1,cat,right", 10, name="a.csv")
    save_annotation(job, "i1,cat,wrong", 20, name="b.csv")
    load_job(job)
    save_annotation(job, "i1,cat,wrong", 15, name="c.csv")
    load_job(job)
    assert path.read_text() == f"{HEADER}i1,cat,right\n"
    path.write_text(HEADER)
    load_job(job)
    assert path.read_text() == HEADER


def test_a_withdrawal_covers_intervals_and_the_file_keeps_its_format(job):
    original = "Note;ID;Concept;Start;End;Verdict\r\nbarks;i1;dog;2.5;9;1\r\n"
    path = write_reviewed(job, original, 99)
    save_annotation(job, "i1,dog,unjudged", 10, "1:right")
    load_job(job)
    assert path.read_bytes().decode() == original.replace(";9;1", ";9;unjudged")


def test_a_file_that_a_spreadsheet_saved_again_is_merged(job):
    path = save_annotation(job, "i1,cat,wrong", 10)
    path.write_text("sep=;\n" + path.read_text("utf-8-sig").replace(",", ";").replace("webly_job", "Webly Job"))
    load_job(job)
    assert job.with_name("reviewed.csv").read_text() == f"{HEADER}i1,cat,wrong\n"


def test_a_damaged_file_is_refused_by_name(job):
    save_annotation(job, "i1,cat,perhaps", 10)
    with pytest.raises(pipeline.InputError, match="saved.csv: row 1"):
        load_job(job)
