"""The log and the summary of each run, and the estimates of `status`."""

import json
import logging
import os
import subprocess

import pytest

import pipeline
from pipeline.apps import run_log
from pipeline.stages import runner
from pipeline.stages.stage import Stage, StagePlan
from pipeline.storage import lease, timings
from tests.support import projects


def read_last_run(job):
    path = max(job.parent.glob("out/runs/*.json"))
    return json.loads(path.read_text()), path.with_suffix(".log").read_text()


def add_stage(monkeypatch, execute):
    class ExtraStage:
        def plan_stage(self, context):
            return StagePlan(None, [])

        def execute_stage(self, context, plan, writer):
            execute()
            return plan

    monkeypatch.setattr(runner, "STAGES", [*runner.STAGES, Stage("extra", ExtraStage(), ())])


def test_a_rerun_writes_only_its_log_and_its_summary_and_old_runs_are_deleted(table, table_job, monkeypatch):
    summary, log = read_last_run(table_job)
    assert summary.items() >= (table.result | {"status": "succeeded", "exit_status": 0}).items()
    assert "INFO features: 400 videos in " in log

    pipeline.run(table_job)  # records the mtimes of the copied output
    directory = table_job.parent / "out/runs"
    (directory / "notes.json").touch()
    monkeypatch.setattr(run_log, "MAX_RUNS", 1)
    before = {path: path.stat().st_mtime_ns for path in table_job.parent.rglob("*.*")}
    log_path = directory / pipeline.run(table_job)["log"]
    changed = {path for path in table_job.parent.rglob("*.*") if before.get(path) != path.stat().st_mtime_ns}
    assert changed == {log_path, log_path.with_suffix(".json")} == set(directory.iterdir()) - {directory / "notes.json"}


@pytest.mark.parametrize(
    ("error_type", "status", "exit_status"),
    [(RuntimeError, "failed", 1), (pipeline.InputError, "failed", 2), (KeyboardInterrupt, "interrupted", 130)],
)
def test_an_unfinished_run_is_logged_without_credentials(table_job, monkeypatch, error_type, status, exit_status):
    message = f"https://user:hunter2@host/a?token=hunter3 with {os.environ['AWS_SECRET_ACCESS_KEY']} \udcff"

    def raise_error():
        logging.getLogger("pipeline.extra").warning("reading %s", message.removesuffix("\udcff"))
        raise error_type(message)

    add_stage(monkeypatch, raise_error)
    with pytest.raises(error_type):
        pipeline.run(table_job)
    summary, log = read_last_run(table_job)
    assert (summary["status"], summary["exit_status"]) == (status, exit_status)
    assert "WARNING reading https://host/a with ***" in log and ("Traceback" in log) == (error_type is RuntimeError)
    assert not [secret for secret in ("hunter", "testing-secret") if secret in log + json.dumps(summary)]


def test_a_refused_run_is_logged_and_the_callers_logging_is_unchanged(table_job, monkeypatch, caplog):
    with lease.Lease(str(table_job.parent / "out")).hold_lease(), pytest.raises(pipeline.WeblyError):
        pipeline.run(table_job)
    assert "Another run is using" in read_last_run(table_job)[0]["error"]
    add_stage(monkeypatch, lambda: logging.getLogger("pipeline.extra").warning("a warning"))
    pipeline.run(table_job)
    assert caplog.messages == ["a warning"] and not logging.getLogger("pipeline").isEnabledFor(logging.INFO)


def test_the_log_is_kept_on_s3(table_job, s3):
    pipeline.run(table_job, f"output={s3.uri('out')}", until="catalog")
    summary_key, log_key = s3.keys("out/runs/2")
    assert json.loads(s3.read(summary_key))["stages"]["catalog"]["computed"] == 400
    assert b"Ended with status succeeded" in s3.read(log_key)


def test_an_interrupted_task_keeps_its_rate_its_startup_and_its_mean_core_count(tmp_path, monkeypatch):
    clock = {"seconds": 0.0}
    monkeypatch.setattr(timings.time, "monotonic", lambda: clock["seconds"])

    def interrupt_task(result_count):
        start_seconds = clock["seconds"]
        tracker = timings.Timings(str(tmp_path), True, lambda: 4 if clock["seconds"] - start_seconds <= 32 else 8)
        tracker.save(video_count=5000)
        with pytest.raises(KeyboardInterrupt), tracker.enable_checkpoints(), tracker.track_task("a", 1000) as advance:
            clock["seconds"] += 30
            for _ in range(result_count):
                clock["seconds"] += 2
                advance(1)
            clock["seconds"] += 500
            raise KeyboardInterrupt
        return timings.Timings(str(tmp_path), True).by_task["a"]

    expected = timings.Timing(64, 30, 17, "videos", video_count=85, core_count=pytest.approx(6, abs=0.3))
    assert interrupt_task(17) == expected
    assert interrupt_task(2) == expected  # a larger sample is not replaced by one of a few seconds


def test_a_killed_first_run_leaves_its_log_and_an_estimate(videos, tmp_path):
    for name in ("videos", "concepts.txt", "truth.csv", "splits.csv"):
        (tmp_path / name).symlink_to(videos.directory / name)
    for name in ("job.yaml", "encoders.py"):
        (videos.directory / name).copy_into(tmp_path)
    job = tmp_path / "job.yaml"
    settings = ["features.text=false", "features.audio=false", "resources.cpus=1"]
    assert [pipeline.status(job, *settings)[name] for name in ("seconds", "core_hours", "bytes")] == [None] * 3

    (tmp_path / "blocked").touch()
    with subprocess.Popen([*projects.WEBLY, "run", job, *settings]) as process:
        try:
            projects.wait_until(lambda: (tmp_path / "rgb.log").exists() and (tmp_path / "rgb.log").stat().st_size > 20)
            projects.wait_until(lambda: "features: {" in read_last_run(job)[1])
        finally:
            process.kill()
    assert read_last_run(job)[0]["status"] == "running"
    status = pipeline.status(job, *settings)
    assert status["seconds"] is not None and status["unmeasured_stages"] == ["duplicates", "train"]
    assert status["core_hours"] * 3600 == pytest.approx(status["seconds"], abs=0.06)


def test_status_predicts_the_bytes_that_a_run_writes(tmp_path):
    job = projects.create_table_project(tmp_path, projects.generate_items(300))
    pipeline.run(job, until="features")
    projects.create_table_project(tmp_path, projects.generate_items(900))

    def measure_bytes(*directories):
        return sum(path.stat().st_size for name in directories for path in tmp_path.glob(f"out/{name}/**/*.parquet"))

    status = pipeline.status(job, until="features")
    before_bytes = measure_bytes("features", "labels")
    pipeline.run(job, until="features")
    assert status["bytes"] == pytest.approx(measure_bytes("features", "labels") - before_bytes, rel=0.05)
    status = pipeline.status(job, until="features")
    assert (status["seconds"], status["core_hours"], status["bytes"]) == (0, 0, 0)
    assert status["stored_bytes"] == measure_bytes("features", "labels", "catalog", "texts")
