import contextlib
import errno
import itertools
import json
import os
import random
import shutil
import subprocess
import time

import polars as pl
import pytest

import pipeline
from pipeline.storage import files, lease
from tests.support import projects
from tests.support.projects import (
    WEBLY,
    add_video,
    export_table,
    get_computed_counts,
    get_stage_counts,
    pop_encoded_counts,
    run_webly,
    wait_until,
)


def assert_matches_fresh_run(job, *overrides):
    fresh = [*overrides, f"output={job.parent / 'fresh'}"]
    pipeline.run(job, *fresh, until="features")
    for export_kind in ("features", "labels"):
        projects.assert_tables_close(export_table(job, export_kind, *overrides), export_table(job, export_kind, *fresh))


@pytest.mark.parametrize("seed", range(4))
def test_random_edits_and_full_disks_match_a_fresh_run(tmp_path, monkeypatch, seed):
    generator = random.Random(seed)
    table = projects.generate_items(130)
    commit_file = files.commit_file

    def apply_random_edit(table, step):
        is_selected = pl.col("id").is_in(generator.sample(table["id"].to_list(), 10))
        return generator.choice(
            [
                lambda: table.vstack(projects.generate_items(generator.randint(1, 60), step, 1000 * step)),
                lambda: table.filter(~is_selected),
                lambda: table.with_columns(title=pl.when(is_selected).then(pl.lit(f"zebra {step}")).otherwise("title")),
                lambda: table.with_columns(look=pl.when(is_selected).then(pl.col("look").reverse()).otherwise("look")),
                lambda: table.with_columns(split=pl.when(is_selected).then(pl.lit("test")).otherwise("split")),
                lambda: table.sample(fraction=1, shuffle=True, seed=step),
                lambda: projects.generate_items(130),
            ]
        )()

    def create_failing_commit(remaining_writes):
        def commit_or_fail(partial, location):
            if next(remaining_writes) <= 0:
                raise OSError(errno.ENOSPC, "No space left on device")
            commit_file(partial, location)

        return commit_or_fail

    for step in range(1, 12):
        job = projects.create_table_project(tmp_path, table := apply_random_edit(table, step))
        with monkeypatch.context() as patch, contextlib.suppress(OSError):
            patch.setattr(files, "commit_file", create_failing_commit(itertools.count(generator.randint(0, 50), -1)))
            pipeline.run(job, until="features")
            pipeline.clean(job, yes=True)
    pipeline.run(job, until="features")
    assert sorted(export_table(job, "features")["id"]) == sorted(table["id"])
    assert_matches_fresh_run(job)


def test_random_edits_and_kills_match_a_fresh_run(cluster, tmp_path):
    generator = random.Random(0)
    job = projects.create_video_project(tmp_path, 30)
    no_text = "features.text=false"
    (tmp_path / "slow").touch()

    def count_committed_shards():
        manifests = list(tmp_path.glob("out/features/rgb/*/_manifest.json"))
        return len(json.loads(manifests[0].read_text())["entries"]) if manifests else 0

    for killed_process in ("driver", "decoders and encoders"):
        before = count_committed_shards()
        run = subprocess.Popen([*WEBLY, "run", job, no_text, "--until=features"], env=cluster)
        wait_until(lambda before=before: count_committed_shards() > before)
        time.sleep(generator.uniform(0, 0.5))
        if killed_process == "driver":
            run.kill()
        else:
            for worker in wait_until(lambda: projects.find_ray_processes("MapWorker")):
                worker.kill()
        assert run.wait() == (-9 if killed_process == "driver" else 0)
        if killed_process == "driver":
            assert 0 < pipeline.status(job, no_text)["stages"]["features.rgb"]["computed"] <= 24
        add_video(tmp_path, generator.randrange(30), seed=100)
        add_video(tmp_path, generator.randrange(30)).unlink()
        add_video(tmp_path, generator.randrange(30, 60), title="blue")
    (tmp_path / "slow").unlink()
    assert get_computed_counts(pipeline.run(job, no_text, until="features"))["features.rgb"] <= 3
    assert_matches_fresh_run(job, no_text)


def test_a_second_run_is_refused_until_the_lease_expires(table_job):
    out = table_job.parent / "out"
    with lease.Lease(str(out)).hold_lease():
        refused = run_webly("run", table_job)
    assert refused.returncode == 1 and "Another run is using" in refused.stderr
    (lease_path := out / "leases/other.json").write_text('{"machine": "elsewhere", "pid": 1, "started": 0}')
    with pytest.raises(pipeline.WeblyError, match="on elsewhere"):
        pipeline.run(table_job)
    os.utime(lease_path, (0, time.time() - lease.TTL_SECONDS - 1))
    assert not get_computed_counts(pipeline.run(table_job))


@pytest.mark.parametrize("damage", ["deleted", "cut", "flipped"])
@pytest.mark.parametrize("pattern", ["features/look/*", "labels/*", "catalog", "texts"])
def test_a_damaged_shard_is_rebuilt(table, table_job, pattern, damage):
    path = sorted(table_job.parent.glob(f"out/{pattern}/*.parquet"))[1]
    content = path.read_bytes()
    path.unlink() if damage == "deleted" else path.write_bytes(content[:-9] + bytes(9 * (damage == "flipped")))
    result = pipeline.run(table_job)
    assert "train" not in get_computed_counts(result)
    assert all(count == 50 for count in get_computed_counts(result).values())
    for export_kind in ("features", "labels", "scores"):
        assert export_table(table_job, export_kind).equals(export_table(table.job, export_kind))


def test_only_a_run_deletes_a_shard_whose_corruption_kept_its_size_and_mtime(table, table_job):
    pipeline.run(table_job)  # records the mtimes of the copied output
    path = sorted(table_job.parent.glob("out/features/look/*/*.parquet"))[1]
    stat = path.stat()
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    with pytest.raises(pipeline.WeblyError, match="is corrupt. Delete it"):
        export_table(table_job, "features")
    assert path.read_bytes() == content
    pipeline.run(table_job, force="train")
    assert export_table(table_job, "features").equals(export_table(table.job, "features"))


def test_an_empty_or_missing_source_deletes_nothing(video_job):
    directory = video_job.parent / "videos"
    moved = directory.rename(directory.with_name("away"))
    for _ in ("missing", "empty"):
        with pytest.raises(pipeline.InputError, match="Nothing was changed"):
            pipeline.run(video_job)
        directory.mkdir(exist_ok=True)
    shutil.copytree(moved, directory, dirs_exist_ok=True)
    assert not get_computed_counts(pipeline.run(video_job))


def test_an_invalid_video_fails_alone_and_is_not_retried_on_every_run(video_job):
    directory = video_job.parent
    options = {"until": "features.rgb"}
    (directory / "videos/empty.mp4").touch()
    (directory / "videos/page.mp4").write_text("<!DOCTYPE html><title>Sign in</title>")
    add_video(directory, 50)
    result = pipeline.run(video_job, "features.audio=false", "max_failure_rate=1", **options)
    assert get_stage_counts(result, "features.rgb") == (1, 36, 2) and pop_encoded_counts(directory)["rgb"] == 1
    reasons = export_table(video_job, "failures", "features.audio=false").select("id", "reason").rows()
    assert reasons == [("empty", "the file is empty"), ("page", "a web page, not a video")]
    modification_time = (directory / "out/times.json").stat().st_mtime_ns
    assert get_stage_counts(pipeline.run(video_job, **options), "features.rgb") == (0, 37, 2)
    assert (directory / "out/times.json").stat().st_mtime_ns == modification_time
    pipeline.run(video_job, "max_failure_rate=1", retry_failed=True, **options)
    assert (directory / "out/times.json").stat().st_mtime_ns > modification_time
    assert pop_encoded_counts(directory)["rgb"] == 0


def test_duplicate_ids_and_metadata_without_a_video_are_named(tmp_path):
    table = projects.generate_items(20)
    metadata = tmp_path / "metadata.csv"
    with pytest.raises(pipeline.InputError, match="Duplicate ids.*'i3'"):
        pipeline.run(projects.create_table_project(tmp_path, table.vstack(table[3])))
    job = projects.create_table_project(tmp_path, table, "metadata: metadata.csv")
    metadata.write_text("id,title\ni1,cat\ni1,dog\n")
    with pytest.raises(pipeline.InputError, match="Duplicate ids.*'i1'"):
        pipeline.run(job)
    metadata.write_text("id,title\ni1,cat\nstranger,dog\n")
    assert any("matched no video: 'stranger'" in note for note in pipeline.run(job, until="catalog")["notes"])
