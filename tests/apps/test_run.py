"""Whole jobs, through the commands."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import polars as pl
import pytest

import pipeline
from tests.support import projects
from tests.support.projects import export_table, get_computed_counts, run_webly


def test_videos_to_classifiers(videos):
    stages = ["catalog", "labels", "features.rgb", "features.audio", "features.text"]
    assert get_computed_counts(videos.result) == dict.fromkeys(stages, 36) | {
        "duplicates": 1,
        "train": 1,
        "evaluate": 1,
    }
    assert videos.encoded == {"rgb": 36, "audio": 33}
    assert videos.result["stages"]["features.rgb"]["precision"] == "float32"
    metrics = videos.result["metrics"]
    assert metrics["map"] == 1 and metrics["selection_precision"] > metrics["label_precision"]
    assert sorted(path.suffix for path in (videos.directory / "out/model").glob("*.*")) == [
        ".json",
        ".json",
        ".safetensors",
    ]
    assert len(pl.read_parquet(videos.directory / "out/features/rgb/*/*.parquet")) == 36
    assert list(videos.directory.glob("out/evaluations/*/events.out.tfevents*"))


def test_exports(videos):
    columns = {
        export_kind: export_table(videos.job, export_kind).columns
        for export_kind in ("labels", "scores", "features", "failures")
    }
    assert columns == {
        "labels": ["id", "concept", "confidence"],
        "scores": ["id", "concept", "score"],
        "features": ["id", "title", "split", "path", "rgb", "audio", "text", "has_rgb", "has_audio", "has_text"],
        "failures": ["id", "stage", "reason"],
    }
    assert (len(export_table(videos.job, "scores")), len(export_table(videos.job, "scores", top=1))) == (27, 9)
    selection = export_table(videos.job, "selection")
    assert {"id", "concept", "weight", "rgb", "audio", "text"} <= set(selection.columns)
    assert selection.filter(id="Clip é9 [v09]")["audio"].to_list() == [None]
    with pytest.raises(pipeline.InputError, match="one of the job's inputs"):
        pipeline.export(videos.job, "labels", videos.directory / "truth.csv")


def test_predict_reproduces_the_scores_from_the_model_alone(videos, video_job, tmp_path):
    name = "Clip é3 [v03]"
    pipeline.run(video_job)
    assert pipeline.predict(video_job.parent / "out/model", videos.directory / f"videos/{name}.mp4")[0]["concepts"]
    model = (video_job.parent / "out/model").rename(tmp_path / "model")
    shutil.rmtree(video_job.parent)
    (tmp_path / "bad.mp4").write_text("<html>")
    arguments = ["predict", model, videos.directory / f"videos/{name}.mp4", tmp_path / "bad.mp4", "--json"]
    refused = run_webly(*arguments)
    assert refused.returncode == 2 and "--trust-code" in refused.stderr
    prediction, failure = json.loads(run_webly(*arguments, "--trust-code").stdout)
    assert list(model.glob("encoders/*/encoder/rgb.log")) and str(tmp_path) not in (model / "model.json").read_text()
    expected = dict(export_table(videos.job, "scores").filter(id=name).select("concept", "score").rows())
    assert {row["concept"]: row["score"] for row in prediction["concepts"]} == pytest.approx(expected, abs=1e-4)
    assert failure["error"] == "a web page, not a video"


@pytest.mark.parametrize("json_prefix", ['"encoder": "./encoders/', '"front_end": "'])
def test_an_untrusted_model_runs_no_code(videos, tmp_path, json_prefix):
    model = shutil.copytree(videos.directory / "out/model", tmp_path / "model")
    without_user_encoder = re.sub(
        r'"encoder": "[^"]*"', '"encoder": "vgg16"', text := (model / "model.json").read_text()
    )
    text = text if "encoder" in json_prefix else without_user_encoder
    (model / "model.json").write_text(
        re.sub(rf'{json_prefix}[^"]*"', f'{json_prefix.partition(":")[0]}: "this:s"', text)
    )
    with pytest.raises(pipeline.InputError, match="would run custom code: 'this:s'"):
        pipeline.predict(model, videos.directory / "videos")
    (tmp_path / "job.yaml").write_text(f"videos: {videos.directory}/videos\nmodel: model\n")
    with pytest.raises(pipeline.InputError, match="trust_code"):
        pipeline.run(tmp_path / "job.yaml")


def test_init_writes_a_job_that_runs(videos, tmp_path):
    arguments = ["init", videos.directory / "videos", "--concepts", videos.directory / "concepts.txt"]
    assert "36 videos and 3 concepts" in run_webly(*arguments, cwd=tmp_path).stdout
    assert (
        get_computed_counts(json.loads(run_webly("run", "job.yaml", "--until=labels", "--json", cwd=tmp_path).stdout))[
            "labels"
        ]
        == 36
    )
    assert run_webly(*arguments, cwd=tmp_path).returncode == 2


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("truth=nowhere.csv", "nowhere.csv"),
        ("--until=trian", "Did you mean 'train'"),
        ("train.voters=[rbg]", "Did you mean 'rgb'"),
        ("features.motion=p3d199", "features.motion.weights"),
    ],
)
def test_an_invalid_argument_prints_one_line_before_any_work(video_job, argument, message):
    process = run_webly("run", video_job, f"output={video_job.parent}/new", argument, "--json")
    assert (process.returncode, process.stdout, process.stderr.count("\n")) == (2, "", 1) and message in process.stderr
    assert not (video_job.parent / "new/features").exists()


def test_ground_truth_and_test_text_do_not_leak_into_the_model(tmp_path):
    table = projects.generate_items(200)
    scores = []
    blanked = table.with_columns(title=pl.when(pl.col("split") == "train").then("title"))
    for name, rows, overrides in (("full", table, []), ("blanked", blanked, ["truth="])):
        job = projects.create_table_project(tmp_path / name, rows)
        pipeline.run(job, "features.text=true", *overrides)
        scores.append(export_table(job, "scores", "features.text=true", *overrides))
    assert scores[0].equals(scores[1])


def test_two_ray_train_workers_match_in_process_training(cluster, table_job):
    """tests/runtime/test_training.py makes the same comparison for `mmco`."""
    scores = []
    for workers in ("null", 2):  # in this process, and on Ray Train
        assert get_computed_counts(pipeline.run(table_job, f"train.workers={workers}", force="train"))["train"]
        scores.append(export_table(table_job, "scores")["score"].to_numpy())
    np.testing.assert_allclose(*scores, atol=0.01)


def test_a_concept_without_a_classifier_counts_as_zero(table, table_job):
    (table_job.parent / "concepts.txt").write_text("\n".join([*projects.ANIMALS, "yak"]))
    with (table_job.parent / "truth.csv").open("a") as ground_truth:
        ground_truth.write("i0,yak\n")
    result = pipeline.run(table_job)
    assert result["metrics"]["map"] == pytest.approx(table.result["metrics"]["map"] * 4 / 5)
    assert any("no classifier: 'yak'" in note for note in result["notes"])


def test_compare_prints_a_table_and_leaves_the_model(table_job):
    before = (table_job.parent / "out/model/model.json").read_text()
    result = pipeline.compare(table_job, "noise=null,0.7")
    clean, noisy = (row["metrics"]["label_precision"] for row in result["rows"])
    assert clean > 0.75 and noisy == pytest.approx(0.3, abs=0.01)
    assert pl.read_csv(result["csv"])["noise"].to_list() == ["null", "0.7"]
    assert (table_job.parent / "out/model/model.json").read_text() == before


def test_a_holdout_keeps_uploaders_together_and_is_stable_as_the_corpus_grows(tmp_path):
    def list_test_indices(count):
        table = projects.generate_items(count).drop("split").with_columns(uploader=pl.int_range(pl.len()) // 4)
        pipeline.run(projects.create_table_project(tmp_path / str(count), table), "holdout=0.25", until="catalog")
        rows = pl.read_parquet(tmp_path / str(count) / "out/catalog/*.parquet")
        return {int(name[1:]) for name in rows.filter("test")["id"]}

    small_test_set = list_test_indices(400)
    large_test_set = list_test_indices(800)
    assert small_test_set == {n for n in large_test_set if n < 400} and 140 < len(large_test_set) < 260
    assert all(n ^ 1 in large_test_set and n ^ 2 in large_test_set for n in large_test_set)


def test_real_youtube_8m_features(shared, tmp_path):
    job = (shared / "data/yt8m/job.yaml", f"output={tmp_path}")
    default_map, ablated_map = (
        pipeline.run(*job, f"train.without={components}")["metrics"]["map"] for components in ("[]", "[selection]")
    )
    assert default_map > 0.75 > ablated_map


def test_an_unchanged_rerun_imports_neither_torch_nor_ray(video_job):
    code = "import sys, pipeline; pipeline.run(sys.argv[1]); print(sorted({'torch', 'ray'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code, video_job], text=True).strip() == "[]"
