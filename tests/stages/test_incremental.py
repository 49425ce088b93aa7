"""Added videos update the last model. Any other change refits it, and gives exactly the model of a first run."""

import shutil

import numpy as np
import polars as pl
import pytest

import pipeline
from pipeline.data.feature_store import growth
from pipeline.data.feature_store.store import FeatureShard
from pipeline.models.model import Model
from pipeline.stages.evaluate import ranking
from tests.support import projects

VIDEO_COUNT = 1000
EARLIER = projects.generate_items(VIDEO_COUNT)
ADDED = projects.generate_items(40, seed=1, start=VIDEO_COUNT)


@pytest.fixture(scope="module", autouse=True)
def keep_state_of_small_corpora():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(growth, "MIN_VIDEO_COUNT", VIDEO_COUNT // 2)
        yield


def run_table(directory, table, *overrides, **options):
    return pipeline.run(projects.create_table_project(directory, table), "shard_size=400", *overrides, **options)


@pytest.fixture(scope="module")
def first_run(tmp_path_factory, keep_state_of_small_corpora):
    directory = tmp_path_factory.mktemp("first")
    run_table(directory, EARLIER)
    return directory


@pytest.fixture
def directory(first_run, tmp_path):
    return shutil.copytree(first_run, tmp_path / "job")


def load_weights(result):
    return Model.load(result["model"]).linear_classifier.weight


def has_note(result, text):
    return any(text in note for note in result["notes"])


def test_added_videos_update_the_model_without_reading_the_others(first_run, directory, monkeypatch):
    read_shards = set()
    read_features = FeatureShard.read_features
    monkeypatch.setattr(
        FeatureShard, "read_features", lambda shard: read_shards.add(shard.name) or read_features(shard)
    )
    table = pl.concat([EARLIER, ADDED])
    updated = run_table(directory, table, "index=false")
    assert has_note(updated, "updated with 32 new training videos") and len(read_shards) == 1
    updated_weights = load_weights(updated)
    selection = projects.export_table(directory / "job.yaml", "selection")

    refitted = run_table(directory, table, force="train")
    fresh = run_table(directory.parent / "fresh", table)
    np.testing.assert_allclose(load_weights(refitted), load_weights(fresh), atol=1e-3)
    assert updated["metrics"]["map"] == pytest.approx(fresh["metrics"]["map"], abs=0.002)
    fresh_selection = projects.export_table(directory / "job.yaml", "selection")
    assert selection["id", "concept"].equals(fresh_selection["id", "concept"])
    is_added = selection["id"].is_in(ADDED["id"].implode())
    assert (selection["kept"] == fresh_selection["kept"]).filter(is_added).mean() > 0.9

    def compute_distance(weights):
        directions = [rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in (weights, load_weights(fresh))]
        return np.linalg.norm(directions[0] - directions[1])

    assert compute_distance(updated_weights) < compute_distance(
        Model.load(str(first_run / "out/model")).linear_classifier.weight
    )


def test_updates_survive_clean_and_end_once_the_corpus_has_grown(directory):
    tables = [projects.generate_items(40, seed=night, start=VIDEO_COUNT + 40 * night) for night in (1, 2, 3)]
    assert has_note(run_table(directory, pl.concat([EARLIER, *tables[:1]])), "updated")
    pipeline.clean(directory / "job.yaml", "shard_size=400")
    assert has_note(run_table(directory, pl.concat([EARLIER, *tables[:2]])), "updated")
    assert has_note(run_table(directory, pl.concat([EARLIER, *tables])), "grown by more than 10%")


def test_a_new_duplicate_adds_its_labels_and_no_video(directory):
    duplicate = EARLIER.filter(id="i2").with_columns(id=pl.lit("i10002"), title=pl.lit("A cat"))
    assert has_note(run_table(directory, pl.concat([EARLIER, duplicate])), "updated with 0 new training videos")
    selection = projects.export_table(directory / "job.yaml", "selection").filter(id="i10002")
    assert {"cat", "horse"} <= set(selection["concept"]) and not selection["weight"].has_nulls()


def test_kept_scores_give_the_metrics_of_a_second_pass(directory, monkeypatch):
    one_pass = run_table(directory, EARLIER)["metrics"]
    monkeypatch.setattr(ranking, "_MAX_KEPT_SCORES", 0)
    assert run_table(directory, EARLIER, force="evaluate")["metrics"] == pytest.approx(one_pass)


def replace_value(column, value):
    return EARLIER.with_columns(pl.when(id="i1").then(value).otherwise(column).alias(column))


@pytest.mark.parametrize(
    ("earlier", "annotation"),
    [
        pytest.param(EARLIER.remove(id="i1"), "", id="removed"),
        pytest.param(replace_value("look", pl.col("look").reverse()), "", id="features"),
        pytest.param(replace_value("title", pl.lit("A zebra")), "", id="labels"),
        pytest.param(replace_value("split", pl.lit("test")), "", id="moved to the test set"),
        pytest.param(EARLIER, "i1,dog,wrong", id="annotated"),
    ],
)
def test_a_change_to_an_earlier_video_refits_the_model(directory, earlier, annotation):
    annotations = directory / "reviewed.csv"
    annotations.write_text(f"id,concept,verdict\n{annotation}\n")
    arguments = (pl.concat([earlier, ADDED]), f"reviewed={annotations}")
    result = run_table(directory, *arguments)
    assert has_note(result, "refitted on all training videos")
    fresh = run_table(directory.parent / "fresh", *arguments)
    np.testing.assert_allclose(load_weights(result), load_weights(fresh), atol=1e-3)
