"""Outputs of released formats, each beside its job and the scores that it exported for its test videos.

Commit 2401998 wrote format 1, and commit f351ddc format 2. `layout.json` pins what today's code writes.
"""

import json
import re
import tarfile
from pathlib import Path

import polars as pl
import pytest
import safetensors.numpy

import pipeline
from tests.support import projects
from tests.support.projects import export_table, get_computed_counts

JOBS = {1: ["videos", "encoder", "imported", "adapted"], 2: ["encoder", "imported", "adapted", "localised"]}


def extract_fixture(version, name, directory):
    with tarfile.open(Path(__file__).with_name(f"format-{version}.tar.xz")) as archive:
        archive.extractall(directory, filter="data")
    description = directory / name / "out/model/model.json"  # Format 1 stores the absolute path of a user's encoder.
    description.write_text(description.read_text().replace("JOB_DIRECTORY", str(directory / name)))
    return directory / name / "job.yaml"


def read_released_scores(job):
    return pl.read_csv(job.parent / "scores.csv").sort("id", "concept")


@pytest.mark.parametrize(("version", "name"), [(version, name) for version, names in JOBS.items() for name in names])
def test_an_output_opens_intact_and_a_run_keeps_its_features_and_its_split(version, name, tmp_path):
    job = extract_fixture(version, name, tmp_path)
    projects.assert_tables_close(export_table(job, "scores"), read_released_scores(job))
    features = export_table(job, "features")
    assert len(export_table(job, "selection")) and len(export_table(job, "labels")) and pipeline.report(job)
    assert not [stage for stage in get_computed_counts(pipeline.run(job)) if stage.startswith("features")]
    assert export_table(job, "features").equals(features) and not get_computed_counts(pipeline.run(job))
    assert export_table(job, "scores")["id"].equals(read_released_scores(job)["id"])
    assert not [item for item in pipeline.clean(job)["items"] if item["path"].startswith("features")]
    assert "pipeline.encoders" not in (job.parent / "out/model/model.json").read_text()


@pytest.mark.parametrize("version", JOBS)
def test_an_index_opens(version, tmp_path):
    job = extract_fixture(version, "imported", tmp_path)
    searcher = pipeline.searcher(job)
    expected = json.loads((job.parent / "hits.json").read_text())
    assert searcher.index and [hit["id"] for hit in searcher.search("dog", 5)] == [hit["id"] for hit in expected]


@pytest.mark.parametrize(
    ("version", "name"),
    [(1, "videos"), (1, "encoder"), (1, "adapted"), (2, "encoder"), (2, "adapted"), (2, "localised")],
)
def test_a_model_gives_the_same_scores(version, name, tmp_path):
    job = extract_fixture(version, name, tmp_path)
    released_scores = read_released_scores(job)
    video_id = released_scores["id"][-1]
    source = job.parent / (f"videos/{video_id}.mp4" if (job.parent / "videos").exists() else "items.parquet")
    predictions = pipeline.predict(job.parent / "out/model", source, trust_code=True)
    [prediction] = [row for row in predictions if Path(row["video"]).stem == video_id]
    expected = dict(released_scores.filter(id=video_id).select("concept", "score").rows())
    assert {row["concept"]: row["score"] for row in prediction["concepts"]} == pytest.approx(expected, abs=0.02)


def describe_layout(output_directory):
    """Return the field, column or tensor names of each file, by its path without its checksum. Paths hold the keys."""
    layout = {}
    for path in sorted(output_directory.rglob("*.*")):
        if path.suffix == ".parquet":
            names = pl.read_parquet_schema(path)
        elif path.suffix == ".safetensors":
            names = safetensors.numpy.load_file(path)
        elif path.name == "_manifest.json":
            manifest = json.loads(path.read_text())
            names = {
                *manifest["facts"],
                *(f"entries.{name}" for entry in manifest["entries"].values() for name in entry),
            }
        elif path.name in ("model.json", "webly.json"):
            names = json.loads(path.read_text())
        elif path.name == "times.json":
            names = {name for timing in json.loads(path.read_text()).values() for name in timing}
        else:
            continue
        layout[re.sub(r"(\d{6})?-[0-9a-f]{16}\.", ".", str(path.relative_to(output_directory)))] = " ".join(
            sorted(names)
        )
    return layout


@pytest.mark.parametrize("name", JOBS[2])
def test_cache_keys_and_stored_names_are_pinned(name, tmp_path, no_retained_models):
    """A difference means that users' results would be computed again, or that their files need a migration."""
    job = extract_fixture(2, name, tmp_path)
    pipeline.run(job)
    pipeline.clean(job)
    expected = json.loads(Path(__file__).with_name("layout.json").read_text())[name]
    assert describe_layout(job.parent / "out") == expected
