"""Extracted features are expensive: they are never recomputed, and never deleted without confirmation."""

import contextlib
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys

import polars as pl
import pyarrow as pa
import pytest

import pipeline
from pipeline.encoders.spec import EncoderSpec
from pipeline.features.extraction.operators import VideoDecoder, VideoRecord
from pipeline.media.sampling import Pictures
from pipeline.storage import files
from tests.support import projects
from tests.support.projects import add_video, export_table, get_computed_counts, pop_encoded_counts, run_webly

NO_TEXT = "features.text=false"
DAMAGE = {
    "deleted": lambda path: path.unlink(),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-40]),
    "emptied": lambda path: path.write_text("{}"),
    "zeroed": lambda path: path.write_bytes(bytes(100)),
    "a digit changed": lambda path: path.write_text(path.read_text().replace(": 0", ": 1", 3)),
}
# Runs `webly ARGUMENTS`, which gets SIGKILL between writing and committing its Nth file, not counting leases.
KILLED_COMMAND = """
import itertools, os, signal, sys
from pipeline import cli
from pipeline.storage import files

fatal_write, write_numbers, commit_file = int(sys.argv.pop(1)), itertools.count(1), files.commit_file

def commit_or_die(partial, location):
    if "/leases/" not in location and next(write_numbers) == fatal_write:
        print("writing", location, file=sys.stderr, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    commit_file(partial, location)

files.commit_file = commit_or_die
cli.main()
"""


class SimulatedKill(BaseException):
    """Simulates SIGKILL: the pipeline does not catch it, and every later write fails."""


def get_computed_features(result):
    return {stage: count for stage, count in get_computed_counts(result).items() if stage.startswith("features")}


@pytest.mark.parametrize("seed", range(6))
def test_no_sequence_of_runs_cleans_damage_and_kills_recomputes_a_feature(tmp_path, monkeypatch, seed):
    generator = random.Random(seed)
    commit_file = files.commit_file
    job = projects.create_table_project(tmp_path, projects.generate_items(130), "keep_missing: true\n")
    projects.generate_items(130).head(40).write_parquet(tmp_path / "fewer.parquet")
    pipeline.run(job, until="features")
    expected = export_table(job, "features")
    projects.generate_items(130).slice(15).write_parquet(tmp_path / "items.parquet")  # removes 15 videos
    overrides = ["limit=30", "keep_missing=false", "features.sound=false", f"table={tmp_path}/fewer.parquet", "seed=1"]

    def create_failing_commit(remaining_writes):
        def commit_or_fail(partial, location):
            if next(remaining_writes) <= 0:
                raise SimulatedKill
            commit_file(partial, location)

        return commit_or_fail

    for _ in range(15):
        for manifest in tmp_path.glob("out/**/_manifest.json"):
            if generator.random() < 0.15:
                generator.choice(list(DAMAGE.values()))(manifest)
        selected_overrides = generator.sample(overrides, generator.randint(0, 2))
        with monkeypatch.context() as patch, contextlib.suppress(SimulatedKill):
            patch.setattr(
                files,
                "commit_file",
                create_failing_commit(itertools.count(generator.choice([generator.randint(1, 25), 999]), -1)),
            )
            assert not get_computed_features(pipeline.run(job, *selected_overrides, until="features"))
            pipeline.clean(job, *selected_overrides, yes=generator.random() < 0.5)
    assert not get_computed_features(pipeline.run(job, until="features"))
    assert export_table(job, "features").equals(expected) and export_table(job, "labels")["id"].n_unique() == 130


def test_sigkill_and_damaged_manifests_recompute_no_video_feature(videos, video_job):
    generator = random.Random(0)
    directory = video_job.parent
    run = ["run", video_job, NO_TEXT, "--until=features"]
    clean = ["clean", video_job, NO_TEXT, "--yes"]
    commands = [
        [*run, "limit=12", "holdout=0.5"],
        [*clean, "shard_size=18"],
        [*run, "limit=18", "holdout=0.5", "features.audio=false"],
        [*clean, "shard_size=36", "features.audio=false"],
        [*run, "limit=24", "features.audio=false"],
    ]
    for command, damage in zip(commands, DAMAGE.values(), strict=True):
        arguments = [str(generator.randint(2, 4)), *command]
        process = subprocess.run([sys.executable, "-c", KILLED_COMMAND, *arguments], capture_output=True, text=True)
        assert process.returncode == -signal.SIGKILL, f"{command} ended before it was writing: {process.stderr}"
        assert f"writing {directory}/out/" in process.stderr
        damage(
            generator.choice(
                sorted(directory.glob("out/catalog/_manifest.json")) + sorted(directory.glob("out/features/rgb/*/_*"))
            )
        )
        assert not get_computed_features(pipeline.run(video_job, NO_TEXT, until="features"))
    assert pop_encoded_counts(directory) == {"rgb": 0, "audio": 0}
    expected = export_table(videos.job, "features").drop("text", "has_text")
    assert export_table(video_job, "features", NO_TEXT).equals(expected)


def test_a_lost_catalog_is_rebuilt_around_the_features(video_job):
    shutil.rmtree(video_job.parent / "out/catalog")
    assert not get_computed_features(pipeline.run(video_job, NO_TEXT, until="features"))


def test_a_manifest_that_cannot_be_read_is_an_error_and_not_an_empty_one(table_job, monkeypatch):
    open_file = files.open_file
    before = set(table_job.parent.glob("out/features/**/*"))

    def open_or_fail(location):
        if "features" in location:
            raise pa.ArrowInvalid("google::cloud::Status(UNAVAILABLE)")
        return open_file(location)

    monkeypatch.setattr(files, "open_file", open_or_fail)
    with pytest.raises(OSError, match="could not be read"):
        pipeline.run(table_job)
    assert set(table_job.parent.glob("out/features/**/*")) == before


def test_a_file_is_synced_before_it_is_renamed(tmp_path, monkeypatch):
    events = []
    replace = os.replace
    monkeypatch.setattr(os, "fsync", lambda descriptor: events.append("sync"))
    monkeypatch.setattr(os, "replace", lambda *names: events.append("rename") or replace(*names))
    files.write(str(tmp_path / "a"), b"x")
    assert events == ["sync", "rename", "sync"]


def test_commands_use_the_job_that_they_are_given(table, table_job):
    pipeline.run(table_job, "limit=40")
    assert export_table(table_job, "scores").equals(export_table(table.job, "scores"))
    assert pipeline.search(table_job, "cat", top=400) == pipeline.search(table.job, "cat", top=400)
    assert len(pipeline.search(table_job, "cat", "limit=40", top=400)) == 40
    pipeline.clean(table_job)
    assert not get_computed_counts(pipeline.run(table_job))
    with pytest.raises(pipeline.InputError, match="not up to date"):
        export_table(table_job, "scores", "limit=50")


def test_clean_lists_content_features_and_removes_them_only_after_confirmation(table_job):
    smaller = table_job.with_name("smaller.yaml")
    projects.generate_items(400).head(100).write_parquet(table_job.with_name("smaller.parquet"))
    smaller.write_text(
        table_job.read_text().replace("items", "smaller").replace("text: false", "text: false, sound: false")
    )
    pipeline.run(smaller)
    stdout = run_webly("clean", smaller, stdin=subprocess.DEVNULL).stdout
    assert "features of 300 videos that are gone" in stdout and " kB " in stdout and "features/sound/" in stdout
    assert not get_computed_features(pipeline.status(table_job))
    listed_items = []
    pipeline.clean(smaller, yes=lambda items: listed_items.extend(items))
    assert sorted(item["path"].split("/")[0] for item in listed_items) == [
        "evaluations",
        "features",
        "features",
        "models",
    ]
    assert not get_computed_features(pipeline.status(table_job))
    assert all(item["removed"] for item in json.loads(run_webly("clean", smaller, "--yes", "--json").stdout)["items"])
    assert get_computed_features(pipeline.status(table_job)) == {"features.look": 300, "features.sound": 400}
    assert not get_computed_counts(pipeline.run(smaller))


def test_one_run_without_keep_missing_deletes_nothing(videos, video_job):
    for path in (video_job.parent / "videos").glob("Clip é1*"):
        path.unlink()
    pipeline.run(video_job, until="labels")
    assert not get_computed_features(pipeline.run(video_job, "keep_missing=true"))
    assert export_table(video_job, "labels", "keep_missing=true").equals(export_table(videos.job, "labels"))


def test_on_gcs_cleaning_leaves_the_active_results(table_job, gcs):
    pipeline.run(table_job, f"output={gcs}", "noise=0.5", until="features")
    pipeline.run(table_job, f"output={gcs}", until="features")
    assert pipeline.clean(table_job, f"output={gcs}")["removed"] == 1
    assert not get_computed_counts(pipeline.run(table_job, f"output={gcs}", until="features"))


def test_compare_and_export_replace_no_input(table_job):
    (table_job.parent / "link.csv").symlink_to("truth.csv")
    before = (table_job.parent / "truth.csv").read_text()
    for arguments in (
        ["compare", table_job, "seed=0", "--csv", "truth.csv"],
        ["export", table_job, "labels", "link.csv", "truth="],
    ):
        assert "one of the job's inputs" in run_webly(*arguments, cwd=table_job.parent).stderr
    assert (table_job.parent / "truth.csv").read_text() == before


def test_a_file_that_is_rewritten_under_the_same_fingerprint_is_read_again(video_job):
    path = add_video(video_job.parent, 50)
    options = {"until": "features.rgb"}
    padded = path.read_bytes() + (1_000_000).to_bytes(4) + b"free" + bytes(999_992)
    for new_content, expected in ((padded, 1), (padded, 0), (padded[:200_000] + b"x" + padded[200_001:], 1)):
        path.write_bytes(new_content)
        assert pipeline.run(video_job, **options)["stages"]["features.rgb"]["computed"] == expected


def test_a_file_that_changes_while_it_is_read_is_retried(video_job):
    path = str(add_video(video_job.parent, 50))
    stat = files.stat(path)
    with contextlib.closing(
        VideoDecoder({"rgb": EncoderSpec(None, Pictures(1, 8, 8, 8), 1, None)}, "pyav", 30)
    ) as decode:
        assert next(decode.decode_parts(VideoRecord(path, ["rgb"], stat=stat))).failure is None
        os.utime(path, (1, 1))
        assert next(decode.decode_parts(VideoRecord(path, ["rgb"], stat=stat))).failure == "retry"


def test_an_object_that_the_store_refuses_fails_only_its_video(video_job, s3):
    directory = video_job.parent / "few"
    directory.mkdir()
    for path in sorted((video_job.parent / "videos").iterdir())[:8]:
        shutil.copy(path, directory)
    s3.upload(directory, "videos")
    s3.freeze("videos/frozen.mp4")
    s3.freeze("videos/frozen.info.json")
    result = pipeline.run(
        video_job, f"videos={s3.uri('videos')}", "splits=", f"output={directory}/out", until="features.rgb"
    )
    assert (result["stages"]["features.rgb"]["computed"], result["stages"]["features.rgb"]["failed"]) == (4, 1)


def test_a_run_in_which_most_videos_fail_stops_early(cluster, video_job):
    for number in range(900):
        (video_job.parent / f"videos/page{number}.mp4").write_text("<html>")
    with pytest.raises(pipeline.WeblyError, match="videos failed.*a web page"):
        pipeline.run(video_job, until="features.rgb")
    assert pipeline.status(video_job, until="features.rgb")["stages"]["features.rgb"]["computed"] > 600
    assert len(export_table(video_job, "failures")) > 20


def test_read_only_commands_warn_when_the_source_has_changed(table_job):
    assert "note:" not in run_webly("search", table_job, "cat").stderr
    projects.generate_items(410).write_parquet(table_job.parent / "items.parquet")
    for arguments in (["search", table_job, "cat"], ["export", table_job, "scores", "s.csv"], ["report", table_job]):
        process = run_webly(*arguments, cwd=table_job.parent)
        assert process.returncode == 0 and "has changed since the last run" in process.stderr


def test_annotations_count_in_search_and_can_seed_a_concept(table_job):
    best = pipeline.search(table_job, "cat", top=1)[0]["id"]
    (table_job.parent / "concepts.txt").write_text("\n".join([*projects.ANIMALS, "yak"]))
    (table_job.parent / "marks.csv").write_text(f"id,concept,verdict\n{best},Cat,wrong\ni1,yak,right\ni2,yak,right\n")
    reviewed_override = f"reviewed={table_job.parent}/marks.csv"
    assert not [note for note in pipeline.run(table_job, reviewed_override)["notes"] if "no classifier" in note]
    hit_ids = [hit["id"] for hit in pipeline.search(table_job, "cat", reviewed_override, top=399)]
    assert len(hit_ids) == 399 and best not in hit_ids


def test_features_need_no_titles_and_an_empty_modality_is_named(tmp_path):
    table = projects.generate_items(20).drop("title").with_columns(pl.col("sound") * 0)
    result = pipeline.run(projects.create_table_project(tmp_path, table), until="features")
    assert get_computed_counts(result)["features.look"] == 20
    assert "No video has the modality sound" in " ".join(result["notes"])


def test_ground_truth_that_covers_few_videos_is_named(table_job):
    ground_truth = table_job.parent / "truth.csv"
    ground_truth.write_text("".join(ground_truth.read_text().splitlines(keepends=True)[:101]))
    assert any("names 20 of the 80" in note for note in pipeline.run(table_job)["notes"])
