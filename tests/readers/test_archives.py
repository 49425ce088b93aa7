"""Tar shards, several source locations, and cataloging on object stores."""

import json
import shutil
import subprocess
import tarfile

import polars as pl
import pytest

import pipeline
from pipeline.readers.videos import fingerprints, video_source
from pipeline.storage import files, journal
from pipeline.storage.checksums import compute_etags
from tests.support import projects
from tests.support.projects import COLORS, export_table, get_computed_counts, get_stage_counts

OVERRIDES = ("features.text=false", "truth=", "splits=")


def write_clips(directory):
    """Write clips as video2dataset does: only a video's first clip has metadata, and audio is a separate file."""
    directory.mkdir()
    for video in range(9):
        for number in range(2):
            stem = directory / f"{video:07d}_{number:05d}"
            projects.write_clip(directory / "whole.mp4", video % 3, 2 * video + number)
            split = ["-an", "-c", "copy", f"{stem}.mp4", "-vn", "-c", "copy", f"{stem}.m4a"]
            subprocess.run(["ffmpeg", "-v", "error", "-i", directory / "whole.mp4", *split], check=True)
            youtube = {} if number else {"info": {"title": f"A {COLORS[video % 3]} wall"}}
            sidecar = {"url": f"u{video}", "key": stem.name, "clips": [[number, number + 1]], "yt_meta_dict": youtube}
            stem.with_suffix(".json").write_text(json.dumps(sidecar))
    (directory / "whole.mp4").unlink()


def pack_shards(clips, shards):
    shards.mkdir(exist_ok=True)
    paths = sorted(clips.iterdir())
    for number, members in enumerate((paths[:30], paths[30:][::-1])):
        with tarfile.open(shards / f"{number:05d}.tar", "w") as archive:
            for path in members:
                archive.add(path, path.name)


@pytest.fixture
def job(tmp_path):
    job = projects.create_video_project(tmp_path, 0)
    write_clips(tmp_path / "clips")
    pack_shards(tmp_path / "clips", tmp_path / "shards")
    return job


def test_a_tar_matches_its_extracted_files_and_reruns_per_clip(job, s3):
    directory = job.parent
    s3.upload(directory / "shards", "shards")
    locations = {"files": directory / "clips", "tars": directory / "shards/*.tar", "s3": s3.uri("shards/*.tar")}
    overrides = {
        name: [*OVERRIDES, f"videos={location}", f"output={directory / name}", "holdout=0.4"]
        for name, location in locations.items()
    }
    for settings in overrides.values():
        assert get_stage_counts(pipeline.run(job, *settings), "features.audio") == (18, 0, 0)
        for export_kind in ("features", "labels"):
            tables = (export_table(job, export_kind, *options) for options in (settings, overrides["files"]))
            projects.assert_tables_close(*(table.drop("path", strict=False) for table in tables))
    assert len(export_table(job, "labels", *overrides["tars"])) == 18
    assert export_table(job, "features", *overrides["tars"])["audio"].to_numpy().any(axis=1).all()
    test_ids = export_table(job, "scores", *overrides["tars"])["id"].unique()
    assert 0 < len(test_ids) == 2 * test_ids.str.head(7).n_unique() < 18
    assert pipeline.search(job, "red", *overrides["tars"])[0]["path"].endswith(".mp4")

    projects.write_clip(directory / "clips/0000001_00001.mp4", 1, 99, sound=False)
    pack_shards(directory / "clips", directory / "shards")
    rerun = pipeline.run(job, *overrides["tars"], until="features")
    assert get_stage_counts(rerun, "features.rgb") == (1, 17, 0)
    assert not get_computed_counts(pipeline.status(job, *overrides["tars"], until="features"))
    assert len(pipeline.predict(directory / "tars/model", directory / "shards/00000.tar")) == 10


def test_a_truncated_archive_is_read_partially_and_invalid_ones_are_refused(job):
    shard = job.parent / "shards/00000.tar"
    settings = [*OVERRIDES, f"videos={shard}"]
    shard.write_bytes(shard.read_bytes()[: shard.stat().st_size // 2])
    result = pipeline.run(job, *settings, until="labels")
    assert 3 < result["stages"]["catalog"]["computed"] < 7 and "Truncated archives" in result["notes"][0]
    shard.write_text("<html>" * 200)
    with pytest.raises(pipeline.InputError, match="not an uncompressed tar"):
        pipeline.run(job, *settings)
    with pytest.raises(pipeline.InputError, match="compressed archive"):
        pipeline.run(job, f"videos={shard.rename(shard.with_suffix('.tar.gz'))}")


def test_a_real_shard_of_video2dataset(shared, video_job):
    settings = [*OVERRIDES, f"videos={shared}/data/formats/video2dataset.tar", f"output={video_job.parent}/new"]
    (video_job.parent / "concepts.txt").write_text("Banksy\nwelcome home")
    result = pipeline.run(video_job, *settings, "max_failure_rate=0.5", until="features")
    assert get_stage_counts(result, "features.rgb") == (3, 0, 3)
    assert set(export_table(video_job, "failures", *settings)["reason"]) == {
        "a picture, not a video"
    }  # JPEGs named .mp4
    assert export_table(video_job, "labels", *settings)["id"].to_list() == ["000000014", "0000008_00001"]


def test_a_second_location_adds_only_its_videos_and_two_videos_of_one_id_are_refused(video_job, s3):
    directory = video_job.parent
    (directory / "more/videos").mkdir(parents=True)
    projects.add_video(directory / "more", 40)
    s3.upload(directory / "more/videos", "more")
    video_job.write_text(video_job.read_text().replace("videos: videos", f"videos: [videos, '{s3.uri('more')}']"))
    result = pipeline.run(video_job, until="features")
    assert get_stage_counts(result, "features.rgb") == (1, 36, 0) and get_stage_counts(result, "labels") == (1, 36, 0)
    assert "Clip é40 [v40]" in export_table(video_job, "labels")["id"]
    projects.add_video(directory / "more", 1, seed=77)
    with pytest.raises(pipeline.InputError, match="Two videos have the id"):
        pipeline.run(video_job, f"videos=[{directory}/videos, {directory}/more/videos]")


def test_s3_is_cataloged_from_its_listing_and_videos_keep_their_features_when_they_move(video_job, s3, caplog):
    directory = video_job.parent
    s3.upload(directory / "videos", "videos")
    remote = f"videos={s3.uri('videos')}"
    fresh = f"output={directory}/fresh"
    caplog.clear()
    pipeline.run(video_job, remote, fresh, until="catalog")
    assert "list-type" in caplog.text and ".mp4" not in caplog.text
    assert get_stage_counts(pipeline.run(video_job, remote, until="features"), "features.rgb") == (0, 36, 0)
    pipeline.run(video_job, remote, fresh, "features.text=false", until="features")
    assert get_stage_counts(
        pipeline.run(video_job, fresh, "features.text=false", until="features"), "features.rgb"
    ) == (0, 36, 0)
    shutil.rmtree(directory / "out/catalog")
    assert get_stage_counts(pipeline.run(video_job, remote, until="features"), "features.rgb") == (0, 36, 0)


def test_a_gcs_listing_matches_pyarrow_and_has_checksums(gcs):
    files.write(files.join(gcs, "a/é b.mp4"), b"content")
    listing = files.scan_location(gcs, recursive=True)
    assert listing.files == files.list_files(gcs)
    assert listing.checksums["a/é b.mp4"] == compute_etags(files.join(gcs, "a/é b.mp4"))[0]


@pytest.mark.parametrize("use_ray", [False, True])
def test_cataloging_resumes_after_a_kill_and_may_be_spread_over_ray(job, s3, cluster, monkeypatch, caplog, use_ray):
    s3.upload(job.parent / "clips", "clips")  # a video with a separate audio file is opened for its fingerprint
    settings = [*OVERRIDES, f"videos={s3.uri('clips')}"]
    monkeypatch.setattr(journal, "_FLUSH_INTERVAL_SECONDS", -1)
    monkeypatch.setattr(video_source, "_FILE_BATCH_SIZE", 6)
    monkeypatch.setattr(video_source, "_MAX_IN_PROCESS_REMOTE_FILES", 0 if use_ray else 100)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("pipeline.data.catalog.builder.write_update", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        if use_ray:
            patch.setattr(fingerprints, "identify_video", None)  # patches only the driver
        pipeline.run(job, *settings, until="catalog")
    assert len(pl.read_parquet(job.parent / "out/journal/files-*")) == 18
    caplog.clear()
    assert pipeline.run(job, *settings, until="labels")["stages"]["labels"]["computed"] == 18
    assert ".mp4" not in caplog.text and ".json" not in caplog.text and not (job.parent / "out/journal").exists()
