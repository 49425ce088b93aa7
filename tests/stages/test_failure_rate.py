"""`max_failure_rate` and the exit status."""

import json
import subprocess
import sys

import numpy as np
import polars as pl
import pytest

import pipeline
from pipeline.config.loading import load_job
from pipeline.stages.failure_rate import Attempts
from tests.support import projects


def corrupt_features(items, modality, row_indices):
    divisors = np.ones(len(items), np.float32)
    divisors[list(row_indices)] = 0
    return items.with_columns(pl.col(modality) / pl.Series(divisors))


def append_items(job, items):
    path = job.with_name("items.parquet")
    pl.read_parquet(path).vstack(items).write_parquet(path)


@pytest.mark.parametrize(
    ("tried_count", "failed_count", "limit", "expected"),
    [
        (2, 1, None, False),
        (6, 2, None, True),
        (300, 75, None, False),
        (300, 76, None, True),
        (2, 1, 0.25, True),
        (10, 3, 0.3, False),
        (10_000, 1, 0, True),
        (0, 0, 0, False),
        (5, 5, 1, False),
    ],
)
def test_an_explicit_limit_is_exact_and_the_default_accepts_one_failure(tried_count, failed_count, limit, expected):
    assert Attempts(tried_count, failed_count).exceeds_limit(limit) == expected


def test_a_video_that_is_downloaded_and_decoded_is_tried_once():
    assert Attempts(10, 3).chain_stage(Attempts(7, 1)) == Attempts(10, 4)
    assert Attempts(10, 3).chain_stage(Attempts()) == Attempts(10, 3)
    assert Attempts(10, 3).chain_stage(Attempts(100, 1)) == Attempts(103, 4)


def test_a_night_with_a_third_of_its_videos_broken_exits_1_and_keeps_its_model(table_job):
    items = corrupt_features(projects.generate_items(12, start=400), "look", [0, 1, 2])
    append_items(table_job, corrupt_features(items, "sound", [2, 3]))
    command = [sys.executable, projects.ROOT / "jobs/webly_job.py", "run", table_job, "--json"]
    process = subprocess.run(command, capture_output=True, text=True)
    result = json.loads(process.stdout)
    assert process.returncode == 1 and result["failures"] == {"tried": 12, "failed": 4, "rate": 1 / 3}
    assert "error: 4 of 12 videos failed, such as 'i40" in process.stderr and "max_failure_rate=0.35" in process.stderr
    assert result["stages"]["train"]["computed"] == 1 and result["metrics"]["map"] > 0.9

    rerun = pipeline.run(table_job, "max_failure_rate=0")
    assert not projects.get_computed_counts(rerun) and rerun["failures"]["tried"] == 0
    with pytest.raises(pipeline.FailureRateError) as raised:
        pipeline.run(table_job, retry_failed=True)
    assert raised.value.result["failures"] == {"tried": 4, "failed": 4, "rate": 1}


def test_a_corpus_without_a_usable_video_is_an_error_under_any_limit(tmp_path):
    items = corrupt_features(projects.generate_items(20).drop("sound"), "look", range(20))
    job = projects.create_table_project(tmp_path, items, "max_failure_rate: 1\n")
    for _ in ("first run", "rerun"):
        with pytest.raises(pipeline.FailureRateError, match="20 of 20 videos failed.*NaN") as raised:
            pipeline.run(job)
        assert raised.value.result["model"] is None


def test_the_limit_is_validated_and_not_hashed(table):
    assert load_job(table.job, ["max_failure_rate=0.1"]).compute_signature() == load_job(table.job).compute_signature()
    with pytest.raises(pipeline.InputError, match="max_failure_rate"):
        pipeline.status(table.job, "max_failure_rate=25")
