import json
import os
import shutil
import subprocess
import sys

import pytest

import pipeline
from pipeline.errors import InputError
from tests.support import projects
from tests.support.projects import export_table, run_webly


def test_paths_uris_bytes_and_files_give_the_same_prediction(videos, s3):
    path = next(videos.directory.glob("videos/*v04*.mp4"))
    predictor = pipeline.predictor(videos.directory / "out")
    s3.upload(path.parent, "clips")
    with path.open("rb") as file:
        *results, failure = predictor(
            [path, s3.uri(f"clips/{path.name}"), path.read_bytes(), file, b"no video"], moments=True
        )
    [expected] = pipeline.predict(videos.directory / "out", path, moments=True)
    for result in [*results, predictor(str(path), moments=True)]:
        assert result["concepts"][0]["concept"] == "green" and result["concepts"][0]["moments"]
        assert result["concepts"][0]["score"] == pytest.approx(expected["concepts"][0]["score"], abs=1e-5)
    assert "cannot be decoded" in failure["error"] and predictor([]) == []


_PREDICT = """
import json, sys, pipeline
result = pipeline.predictor(sys.argv[1])(sys.argv[2])
assert "ray" not in sys.modules
print(json.dumps({row["concept"]: row["score"] for row in result["concepts"]}))
"""


def test_a_bundle_predicts_elsewhere_with_no_cache_and_no_network(tmp_path):
    job = projects.create_video_project(tmp_path / "project", 12)
    settings = "videos: videos\nconcepts: concepts.txt\ntruth: truth.csv\n"
    settings += "train: {without: [zero-shot]}\n"  # embedding the prompts would take most of the time
    job.write_text(settings + "features: {rgb: {frames: 1}, motion: false, audio: false, text: false}\n")
    pipeline.run(job)
    assert pipeline.bundle(job.parent / "out", tmp_path / "made")["encoders"][0].startswith("google/siglip2")
    with pytest.raises(InputError, match="already exists"):
        pipeline.bundle(job.parent / "out", tmp_path / "made")
    bundle = (tmp_path / "made").rename(tmp_path / "moved")
    video = next(job.parent.glob("videos/*v01*.mp4"))
    card = (bundle / "README.md").read_text()
    assert all(text in card for text in ("Apache-2.0", "| green |", "mAP", "**training** videos"))

    offline_environment = {
        "HF_HOME": str(tmp_path / "none"),
        "XDG_CACHE_HOME": str(tmp_path / "none"),
        "HF_HUB_OFFLINE": "1",
    }
    options = {"env": os.environ | offline_environment, "cwd": tmp_path}
    process = subprocess.run([sys.executable, "-c", _PREDICT, bundle, video], stdout=subprocess.PIPE, **options)
    scores = dict(export_table(job, "scores").filter(id=video.stem)["concept", "score"].rows())
    assert json.loads(process.stdout) == pytest.approx(scores, abs=0.01)
    assert "hf download google/siglip2-base" in run_webly("predict", job.parent / "out", video, **options).stderr
    shutil.rmtree(bundle)
