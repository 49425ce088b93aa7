"""What a run and the model card report: baselines, concepts that learned nothing, and which videos count."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import average_precision_score

import pipeline
from pipeline.apps import printing
from pipeline.models.linear import LinearClassifier
from pipeline.models.model import Branch, read_description
from pipeline.models.model_card import render_model_card
from pipeline.models.normalizer import Normalizer
from pipeline.models.publication import Publication
from pipeline.models.stored import StoredModel
from pipeline.storage.output import Output
from tests.support import projects
from tests.support.projects import ANIMALS, export_table, get_computed_counts


def open_stored_model(job):
    output = Output(str(job.parent / "out"))
    return StoredModel(output, Publication(output).read_current()["model"])


def set_concept_stats(job, **per_concept):
    artifact = open_stored_model(job).artifact
    artifact.update_metadata(concepts=artifact.metadata["concepts"] | per_concept)
    artifact.save()


def add_zero_shot_model(job):
    """Store random weights on the modality `look` as the zero-shot classifier, and return their directory."""
    stored = open_stored_model(job)
    model = stored.load()
    normalizer = Normalizer({"look": model.branches[0].normalizer.scalings["look"]})
    classifier = LinearClassifier(
        np.random.default_rng(0).standard_normal((4, 16), np.float32), np.zeros(4, np.float32)
    )
    directory = f"{stored.directory}/zero-shot"
    dataclasses.replace(model, branches=(Branch(normalizer, classifier, np.arange(4)),)).save(directory)
    return directory


def render_card(job):
    directory = job.parent / "out/model"
    return render_model_card(read_description(str(directory)), json.loads((directory / "about.json").read_text()), {})


def compute_map(scores):
    """Return the mAP of exported scores against the ground truth of `projects.generate_items`."""
    scores = scores.with_columns(truth=pl.Series([ANIMALS[int(video[1:]) % 4] for video in scores["id"]]))
    parts = scores.partition_by("concept")
    return np.mean([average_precision_score(part["truth"] == part["concept"], part["score"]) for part in parts])


def test_metrics_are_shown_beside_chance_and_zero_shot(table_job, tmp_path, capsys):
    assert open_stored_model(table_job).zero_shot_directory is None
    assert pipeline.run(table_job)["baselines"]["zero_shot"] == {}
    directory = add_zero_shot_model(table_job)
    set_concept_stats(table_job, agreement=[0.9, 0.7, None, 0.8], agreement_chance=[0.1, 0.2, 0.9, 0.3])
    result = pipeline.run(table_job, force="evaluate")
    metrics, chance_levels, zero_shot = result["metrics"], *result["baselines"].values()

    zero_shot_job = projects.create_table_project(
        tmp_path / "zero", projects.generate_items(400), f"model: {directory}\n"
    )
    pipeline.run(zero_shot_job)
    assert zero_shot["map"] == pytest.approx(compute_map(export_table(zero_shot_job, "scores")))
    assert chance_levels["map"] == pytest.approx(0.2877, abs=1e-4) and chance_levels["precision_at_10"] == 0.25
    assert chance_levels["label_precision"] == pytest.approx(0.25)
    assert chance_levels["selection_precision"] == pytest.approx(metrics["label_precision"])
    assert (metrics["held_out_agreement"], chance_levels["held_out_agreement"]) == pytest.approx((0.8, 0.2))
    assert pipeline.run(table_job)["baselines"] == result["baselines"]

    expected_row = ["mAP", *(f"{values['map']:.3f}" for values in (metrics, chance_levels, zero_shot))]
    printing.print_run_summary(result)
    assert expected_row in [line.split() for line in capsys.readouterr().out.splitlines()]
    assert f"| {' | '.join(expected_row)} |" in render_card(table_job)


def test_concepts_that_learned_nothing_are_named(table_job):
    set_concept_stats(table_job, learned=[1.0, 0.0, 1.0, 0.0])
    for consequence in ("no better than chance", "zero-shot classifier"):
        result = pipeline.run(table_job, force="evaluate")
        assert result["concepts_not_learned"] == ["dog", "zebra"]
        [note] = [note for note in result["notes"] if note.startswith("Nothing was learned for 2 concepts")]
        assert consequence in note and "'dog', 'zebra'" in note
        lines = render_card(table_job).splitlines()
        assert [line.split()[1] for line in lines if f"**nothing**: {consequence}" in line] == ["dog", "zebra"]
        add_zero_shot_model(table_job)
    fused = pipeline.run(table_job, "fusion=bcrf")
    assert fused["concepts_not_learned"] == ["dog", "zebra"] and "map" in fused["baselines"]["zero_shot"]


def test_clean_keeps_the_zero_shot_model_until_its_model_is_unused(table_job, no_retained_models):
    directory = Path(add_zero_shot_model(table_job))
    pipeline.clean(table_job)
    assert open_stored_model(table_job).zero_shot_directory == str(directory)
    (directory.parent / "_manifest.json").unlink()
    assert open_stored_model(table_job).artifact.entries == {} and len(list(directory.iterdir())) == 2
    pipeline.run(table_job)
    next(Path(add_zero_shot_model(table_job)).glob("weights-*")).write_bytes(b"damaged")
    assert open_stored_model(table_job).zero_shot_directory is None
    pipeline.run(table_job, "seed=5")
    pipeline.clean(table_job, "seed=5")
    assert not directory.parent.exists()


def test_no_metric_is_computed_from_one_or_two_true_pairs(table_job):
    ground_truth = table_job.with_name("truth.csv")
    ground_truth.write_text("id,concept\ni0,cat\ni20,cat\ni1,dog\n")
    result = pipeline.run(table_job)
    assert set(result["metrics"]) == {"held_out_agreement"}
    assert any("only 2 true pairs" in note for note in result["notes"])

    ground_truth.write_text("id,concept\ni0,cat\ni20,cat\ni40,cat\ni5,dog\n")
    result = pipeline.run(table_job)
    scores = export_table(table_job, "scores")
    ap = {
        name: average_precision_score(part["id"].is_in(true_ids), part["score"])
        for name, true_ids in (("cat", ["i0", "i20", "i40"]), ("dog", ["i5"]))
        for part in [scores.filter(concept=name)]
    }
    assert result["metrics"]["map"] == pytest.approx((ap["cat"] + ap["dog"]) / 2)
    assert any("too few for a per-concept AP: 'dog'" in note for note in result["notes"])
    concepts = json.loads((table_job.parent / "out/model/about.json").read_text())["concepts"]
    assert concepts["cat"]["ap"] == pytest.approx(ap["cat"]) and concepts["dog"]["ap"] is None


def test_annotated_videos_and_their_duplicates_are_not_evaluated(table, tmp_path):
    noise = 3 * np.random.default_rng(1).standard_normal((400, 16), np.float32)  # so that every video affects mAP
    items = projects.generate_items(400)
    items = items.with_columns(look=items["look"].to_numpy() + noise)
    duplicate = items[[1]].with_columns(id=pl.lit("i9001"), split=pl.lit("test"))
    shutil.copytree(table.directory / "out/model", tmp_path / "model")
    job = projects.create_table_project(
        tmp_path, pl.concat([items, duplicate]), "model: model\nreviewed: reviewed.csv\n"
    )
    reviewed = tmp_path / "reviewed.csv"
    reviewed.write_text("id,concept,verdict,start,end\n")
    unannotated_map = pipeline.run(job)["metrics"]["map"]
    reviewed.write_text(reviewed.read_text() + "i2,cat,wrong,,\n")
    assert not get_computed_counts(pipeline.run(job))

    reviewed.write_text(reviewed.read_text() + "i1,dog,right,,\ni5,cat,wrong,0,1\ni10,cat,right,,\n")
    assert get_computed_counts(pipeline.status(job)) == {"evaluate": 1}
    result = pipeline.run(job)
    scores = export_table(job, "scores").filter(~pl.col("id").is_in(["i9001", "i5", "i10"]))
    assert result["metrics"]["map"] == pytest.approx(compute_map(scores), abs=1e-9)
    assert result["metrics"]["map"] != unannotated_map
    assert any(note.startswith("3 videos are annotated") and "other 78" in note for note in result["notes"])
    assert "on 78 test videos" in render_card(job)


def test_the_card_counts_right_and_wrong_annotations_when_whole_shards_are_annotated(table_job):
    reviewed = table_job.with_name("reviewed.csv")
    rows = [f"i{number},{ANIMALS[number % 4]},right,," for number in range(0, 385, 5)]
    reviewed.write_text("\n".join(["id,concept,verdict,start,end", *rows, "i1,cat,wrong,,", "i2,cat,wrong,0,1"]))
    assert pipeline.run(table_job, f"reviewed={reviewed}")["metrics"]["precision_at_10"] == pytest.approx(1 / 3)
    assert "Annotations: 77 right and 2 wrong, of which 1 " in render_card(table_job)


def test_unjudged_videos_are_not_counted_as_negatives(table_job):
    scores = export_table(table_job, "scores")
    judged_ids = scores["id"].unique(maintain_order=True)[::2]
    expected = pytest.approx(compute_map(scores.filter(pl.col("id").is_in(judged_ids.implode()))))
    truth_path = table_job.parent / "truth.csv"
    ground_truth = pl.read_csv(truth_path).filter(pl.col("id").is_in(judged_ids.implode()))
    ground_truth.write_csv(truth_path)
    metrics = pipeline.run(table_job)["metrics"]
    assert metrics["map_judged"] == expected and metrics["map"] < 0.8

    negative = pl.DataFrame({"id": "i1", "concept": "cat", "verdict": "wrong"})
    pl.concat([ground_truth.with_columns(verdict=pl.lit("right")), negative]).write_csv(truth_path)
    metrics = pipeline.run(table_job)["metrics"]
    assert metrics["map"] == expected and "map_judged" not in metrics


def test_a_test_duplicate_of_a_training_video_is_not_evaluated(tmp_path):
    table = projects.generate_items(400)
    duplicates = table.filter(split="train")[:40].with_columns(
        id="i1" + pl.col("id").str.slice(1).str.zfill(4), split=pl.lit("test")
    )
    job = projects.create_table_project(tmp_path, pl.concat([table, duplicates]))
    metrics = pipeline.run(job)["metrics"]
    scores = export_table(job, "scores")
    assert scores["id"].n_unique() == 120
    assert metrics["map"] == pytest.approx(compute_map(scores.join(duplicates, on="id", how="anti")))
    assert json.loads((tmp_path / "out/model/about.json").read_text())["tests"] == 80
