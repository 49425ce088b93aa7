"""What each change recomputes, according to the run, to `status` and to the encoders' logs."""

import json
import shutil
import subprocess
import sys

import polars as pl
import pytest

import pipeline
from tests.support import projects
from tests.support.projects import add_video, export_table, get_computed_counts, pop_encoded_counts

NOTHING_ENCODED = {"rgb": 0, "audio": 0}
RETRAINED = {"train": 1, "evaluate": 1}


def run_and_check_status(job, *overrides, **options):
    planned = get_computed_counts(pipeline.status(job, *overrides, **options))
    computed = get_computed_counts(pipeline.run(job, *overrides, **options))
    assert planned == computed
    return computed


def test_no_change_other_worker_counts_or_a_copied_directory_start_no_ray(videos, tmp_path):
    job = shutil.copytree(videos.directory, tmp_path / "elsewhere", copy_function=shutil.copyfile) / "job.yaml"
    code = "import sys, json, pipeline; print(json.dumps(pipeline.run(*sys.argv[1:]))); assert 'ray' not in sys.modules"
    for overrides in ([], ["train.workers=2", "resources.cpus=1"]):
        result = json.loads(subprocess.check_output([sys.executable, "-c", code, job, *overrides]))
        assert not get_computed_counts(result) and result["metrics"] == videos.result["metrics"]


def test_videos_added_replaced_and_removed(video_job):
    directory = video_job.parent
    add_video(directory, 40)
    add_video(directory, 1, seed=77)
    add_video(directory, 2).unlink()
    stages = ["catalog", "labels", "features.rgb", "features.audio", "features.text"]
    assert run_and_check_status(video_job) == dict.fromkeys(stages, 2) | {"duplicates": 1} | RETRAINED
    assert pop_encoded_counts(directory) == {"rgb": 2, "audio": 2}
    names = export_table(video_job, "features")["id"]
    assert len(names) == 36 and "Clip é2 [v02]" not in names and "Clip é40 [v40]" in names


@pytest.mark.parametrize(("encoder", "last_count"), [("textcnn", 100), ("sentence", 30)])
def test_only_a_fitted_text_encoder_runs_again_once_the_corpus_has_doubled(tmp_path, encoder, last_count):
    for count, texts in ((50, 50), (70, 20), (100, last_count)):
        job = projects.create_table_project(
            tmp_path, pl.concat(projects.generate_items(10, n, n) for n in range(0, count, 10))
        )
        assert run_and_check_status(job, f"features.text={encoder}", until="features")["features.text"] == texts


def test_one_title_edited(video_job):
    (video_job.parent / "videos/Clip é1 [v01].info.json").write_text('{"title": "Green, so green", "uploader": "u1"}')
    assert run_and_check_status(video_job) == {"catalog": 1, "labels": 1, "features.text": 1} | RETRAINED
    assert pop_encoded_counts(video_job.parent) == NOTHING_ENCODED


def test_concepts_changed(video_job):
    (video_job.parent / "concepts.txt").write_text("red\ngreen\n")
    assert run_and_check_status(video_job) == {"labels": 36} | RETRAINED
    assert pop_encoded_counts(video_job.parent) == NOTHING_ENCODED


def test_encoder_settings_changed_and_back(video_job):
    assert run_and_check_status(video_job, "features.rgb.frames=2") == {"features.rgb": 36, "duplicates": 1} | RETRAINED
    assert pop_encoded_counts(video_job.parent) == {"rgb": 72, "audio": 0}
    assert run_and_check_status(video_job) == {}
    with (video_job.parent / "encoders.py").open("a") as weights:
        weights.write("# changed\n")
    assert get_computed_counts(pipeline.status(video_job))["features.rgb"] == 36


def test_training_settings_changed_and_then_cleaned(video_job, no_retained_models):
    out = video_job.parent / "out"
    assert pipeline.clean(video_job, "train.method=batch")["removed"] == 0
    assert run_and_check_status(video_job, "train.method=batch") == RETRAINED
    assert pop_encoded_counts(video_job.parent) == NOTHING_ENCODED
    user_paths = [out / "notes.txt", *(directory / "mine.parquet" for directory in out.glob("models/*/"))]
    for path in user_paths:
        path.write_text("not webly's")
    assert pipeline.clean(video_job, "train.method=batch")["removed"] == 2
    assert len(user_paths) == 3 and all(path.exists() for path in user_paths)
    assert run_and_check_status(video_job, "train.method=batch") == {}
    assert get_computed_counts(pipeline.status(video_job)) == RETRAINED


def test_ground_truth_changed(video_job):
    ground_truth = video_job.parent / "truth.csv"
    ground_truth.write_text(ground_truth.read_text().replace("v03,red", "v03,blue"))
    assert run_and_check_status(video_job) == {"evaluate": 1}
    assert pipeline.run(video_job)["metrics"]["map"] < 1


def test_archived_videos_keep_their_features_if_asked(videos, video_job):
    for path in (video_job.parent / "videos").glob("Clip é1*"):
        path.unlink()
    assert run_and_check_status(video_job, "keep_missing=true") == {}
    assert export_table(video_job, "features", "keep_missing=true").equals(export_table(videos.job, "features"))


def test_a_trial_run_is_reused_and_gives_a_time_estimate(tmp_path):
    job = projects.create_table_project(tmp_path, projects.generate_items(300))
    assert run_and_check_status(job, "limit=100", until="features")["features.look"] == 100
    assert pipeline.status(job, until="features")["seconds"] is not None
    assert run_and_check_status(job, until="features")["features.look"] == 200


def test_compaction_keeps_every_result(table_job):
    table = pl.read_parquet(table_job.parent / "items.parquet")
    table.filter(pl.int_range(pl.len()) % 5 != 0).vstack(table[:1]).write_parquet(table_job.parent / "items.parquet")
    assert run_and_check_status(table_job) == {"duplicates": 1, "evaluate": 1}
    before = export_table(table_job, "features")
    cleaned = pipeline.clean(table_job, yes=True)
    assert (cleaned["shards_before"], cleaned["shards"]) == (8, 7)
    assert run_and_check_status(table_job) == {} and export_table(table_job, "features").equals(before)


def test_on_s3_an_unchanged_rerun_reads_no_video_and_no_sidecar(videos, video_job, s3, caplog):
    s3.upload(video_job.parent / "videos", "videos")
    overrides = [f"videos={s3.uri('videos')}", f"output={s3.uri('out')}", "features.text=false"]
    assert pipeline.run(video_job, *overrides)["metrics"]["map"] == 1
    assert ".mp4" in caplog.text and ".info.json" in caplog.text
    caplog.clear()
    assert run_and_check_status(video_job, *overrides) == {}
    assert "list-type" in caplog.text and ".mp4" not in caplog.text and ".info.json" not in caplog.text
    projects.assert_tables_close(
        export_table(video_job, "features", *overrides), export_table(videos.job, "features").drop("text", "has_text")
    )
    assert pipeline.search(video_job, "red", *overrides, top=1)[0]["title"].startswith("A red")
    pipeline.report(video_job, *overrides)
    pipeline.clean(video_job, *overrides)
    assert not [key for key in s3.keys("out") if b"testing-" in s3.read(key)]


def test_an_output_of_a_newer_format_is_refused(table_job):
    (table_job.parent / "out/webly.json").write_text('{"format": 99}')
    with pytest.raises(pipeline.InputError, match="newer webly"):
        pipeline.run(table_job)
