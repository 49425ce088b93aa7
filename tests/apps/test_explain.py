"""`webly explain`, against the exports and against generated data with a known cause."""

import json
import subprocess
import sys

import numpy as np
import polars as pl
import pytest

import pipeline
from pipeline.apps.explanation import neighbors
from pipeline.apps.explanation.printing import print_explanation
from pipeline.models.model import Model
from tests.storage.test_stored_formats import JOBS, extract_fixture, read_released_scores
from tests.support import projects
from tests.support.projects import export_table

NAMED_ENCODER = """
import dataclasses, runpy, zlib
from pathlib import Path
import torch

def embed_text(text):
    noise = torch.randn(12, generator=torch.Generator().manual_seed(zlib.crc32(text.encode())))
    return 0.1 * noise + torch.tensor([name in text.split() for name in ("red", "green", "blue")]).repeat_interleave(4)

def load(settings):
    encoder = runpy.run_path(str(Path(__file__).with_name("encoders.py")))["load_color_encoder"](settings)
    return dataclasses.replace(encoder, prompts=lambda texts: torch.stack([embed_text(t.strip(".")) for t in texts]))
"""


def assert_explains_score(result, expected_score):
    assert result["score"] == pytest.approx(expected_score, abs=1e-5)
    assert sum(result["contributions"].values()) == pytest.approx(result["score"], abs=1e-12)
    assert 1 / (1 + np.exp(-sum(result["log_odds"].values()))) == pytest.approx(result["model_score"])


def test_the_top_concept_is_explained_with_its_label_and_its_nearest_examples(table):
    scores = export_table(table.job, "scores", all=True)
    features = export_table(table.job, "features")
    selection = export_table(table.job, "selection")
    titles = dict(pl.read_parquet(table.directory / "items.parquet").select("id", "title").rows())
    normalizer = Model.load(str(table.directory / "out/model")).branches[0].normalizer
    x = normalizer({name: features[name].to_numpy() for name in ("look", "sound")})
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    for video_id in ("i0", "i7"):
        result = pipeline.explain(table.job, video_id)
        _, concept, score = scores.filter(id=video_id).sort("score").row(-1)
        assert (result["concept"], result["title"], result["moment"]) == (concept, titles[video_id], None)
        assert_explains_score(result, score)
        expected = features.select("id", similarity=x @ x[features["id"].index_of(video_id)])
        expected = expected.join(selection, on="id", how="semi").filter(pl.col("id") != video_id)
        expected = expected.sort("similarity", descending=True).head(5)
        assert [row["id"] for row in result["neighbors"]] == expected["id"].to_list()
        for row, similarity in zip(result["neighbors"], expected["similarity"], strict=True):
            pairs = selection.filter(id=row["id"])
            assert (row["title"], row["similarity"]) == (titles[row["id"]], pytest.approx(similarity, abs=1e-5))
            assert row["labels"] == pairs["concept"].to_list()
            assert row["rejected"] == pairs.filter(~pl.col("kept"))["concept"].to_list()
    rejected = selection.filter(~pl.col("kept")).row(0, named=True)
    label = pipeline.explain(table.job, rejected["id"], rejected["concept"].upper())["pseudo_label"]
    assert (label["matched"], label["kept"], label["weight"]) == (True, False, rejected["weight"])
    test_labels = [pipeline.explain(table.job, "i0", name)["pseudo_label"] for name in ("cat", "zebra")]
    assert [(label["matched"], label["kept"]) for label in test_labels] == [(True, None), (False, None)]


@pytest.mark.parametrize("settings", ["fusion: bcrf\n", "train: {method: mmco, recipe: paper}\n"])
def test_the_modality_with_the_signal_gets_the_credit(tmp_path, settings):
    items = projects.generate_items(400)
    noise = np.random.default_rng(1).standard_normal((400, 8), np.float32)
    noise[5] = 0
    job = projects.create_table_project(tmp_path, items.drop("sound").with_columns(name=noise), settings)
    pipeline.run(job)
    results = [pipeline.explain(job, f"i{n}", projects.ANIMALS[n % 4], neighbors=0) for n in range(0, 50, 5)]
    terms = pl.DataFrame([result["contributions"] for result in results])
    assert terms["look"].mean() > 0.25 and terms["features.name"].abs().mean() < 0.1 * terms["look"].mean()
    assert not terms.select("name", "title", "annotation").to_numpy().any()
    assert results[1]["missing_modalities"] == ["features.name"] and terms["features.name"][1] == 0


def test_an_annotation_overrides_the_score_and_a_given_model_has_no_examples(table, table_job, capsys):
    (table_job.parent / "reviewed.csv").write_text("id,concept,verdict\ni0,cat,wrong\ni0,zebra,right\n")
    override = f"reviewed={table_job.parent}/reviewed.csv"
    model_score = pipeline.explain(table_job, "i0", "cat")["score"]
    wrong = pipeline.explain(table_job, "i0", "cat", override)
    assert_explains_score(wrong, 0)
    assert (wrong["annotation"], wrong["contributions"]["annotation"]) == ("wrong", -model_score)
    right = pipeline.explain(table_job, "i0", override)
    assert_explains_score(right, 1)
    assert (right["concept"], right["annotation"]) == ("zebra", "right")
    print_explanation(wrong)
    assert f"annotated as wrong. The model alone scores it {model_score:.3f}" in capsys.readouterr().out
    pipeline.run(table_job, *(overrides := [f"model={table.directory}/out/model", f"output={table_job.parent}/given"]))
    given = pipeline.explain(table_job, "i0", "cat", *overrides)
    assert_explains_score(given, model_score)
    assert not given["neighbors"] and not given["pseudo_label"]["source"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["j123"], "no video 'j123'. Did you mean 'i123'"),
        ([""], "no video ''"),
        (["i1", "hors"], "no concept 'hors'. Did you mean 'horse'"),
        (["i1", "cat", "dog"], "KEY=VALUE"),
    ],
)
def test_an_unknown_name_gets_a_suggestion(table, arguments, message, monkeypatch):
    monkeypatch.setattr("pipeline.data.catalog.lookup._MAX_SUGGESTION_CANDIDATES", 100)
    with pytest.raises(pipeline.InputError, match=message):
        pipeline.explain(table.job, *arguments)


def test_the_promoted_model_is_explained(table_job):
    expected = pipeline.explain(table_job, "i3")
    pipeline.run(table_job, override := "train.without=[selection]", until="train")
    assert pipeline.explain(table_job, "i3", override)["score"] != expected["score"]
    pipeline.promote(table_job, expected["model"])
    assert pipeline.explain(table_job, "i3", override) == expected


def test_the_index_finds_the_neighbors_of_a_scan(tmp_path, monkeypatch):
    job = projects.create_table_project(tmp_path, projects.generate_items(1500))
    pipeline.run(job, "shard_size=500")
    video_ids = ["i0", "i1", "i702"]
    expected = [pipeline.explain(job, video_id, "shard_size=500", neighbors=30) for video_id in video_ids]
    monkeypatch.setattr(neighbors, "MIN_SEGMENT_COUNT", 500)
    monkeypatch.setattr(neighbors, "_SAMPLE_SEGMENT_COUNT", 500)
    assert "no search index" in pipeline.explain(job, "i0", "shard_size=500")["notes"][0]
    pipeline.run(job, "shard_size=500", "index=true")
    for video_id, scanned in zip(video_ids, expected, strict=True):
        for count in (3, 30):  # a scan of the codes, and a read of all examples
            result = pipeline.explain(job, video_id, "shard_size=500", neighbors=count)
            assert not result["notes"]
            assert [row["id"] for row in result["neighbors"]] == [row["id"] for row in scanned["neighbors"][:count]]


def test_a_video_file_has_a_name_term_and_a_moment(tmp_path):
    job = projects.create_video_project(tmp_path, videos=12)
    (tmp_path / "named.py").write_text(NAMED_ENCODER)
    job.write_text(job.read_text().replace("encoders.py:load_color_encoder", "named.py:load") + "  text: false\n")
    (tmp_path / "videos/Clip é99 [v99].mp4").write_bytes(b"not a video")
    pipeline.run(job)
    path = tmp_path / "videos/Clip é9 [v09].mp4"
    results = [pipeline.explain(job, video, "red") for video in (path.stem, path.name, path, "v09")]
    result = results[0]
    assert results == [result] * 4 and result["path"] == str(path)
    assert_explains_score(result, export_table(job, "scores", all=True).filter(id=path.stem, concept="red")["score"][0])
    assert result["contributions"]["name"] > 0.1 and result["missing_modalities"] == ["audio"] and not result["notes"]
    moments = export_table(job, "moments", all=True).filter(id=path.stem, concept="red")
    assert result["moment"] == pytest.approx(moments.select("start", "end", "score").row(0, named=True), abs=1e-5)
    with pytest.raises(pipeline.InputError, match="no features"):
        pipeline.explain(job, "v99")


@pytest.mark.parametrize(("version", "name"), [(version, name) for version, names in JOBS.items() for name in names])
def test_an_output_of_an_earlier_format_is_explained(version, name, tmp_path):
    job = extract_fixture(version, name, tmp_path)
    video_id, concept, score = read_released_scores(job).select("id", "concept", "score").row(-1)
    result = pipeline.explain(job, video_id, concept)
    assert_explains_score(result, score)
    assert result["neighbors"]
    print_explanation(result)


def test_the_command_prints_the_same_result_without_large_imports(table):
    command = [sys.executable, "-X", "importtime", "-m", "pipeline", "explain", table.job, "i3", "seed=0", "--json"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(process.stdout) == pipeline.explain(table.job, "i3")
    modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "polars" in modules and not modules & {"torch", "ray", "transformers", "sklearn"}
