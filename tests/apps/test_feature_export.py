import numpy as np
import polars as pl

import pipeline
from tests.support import projects
from tests.support.projects import export_table


def test_imported_features_keep_their_metadata_and_missing_modalities_in_a_round_trip(tmp_path):
    items = projects.generate_items(120)
    has_sound = np.random.default_rng(0).random(len(items)) < 0.7
    items = items.with_columns(pl.when(pl.Series(has_sound)).then(pl.col("sound").cast(pl.List(pl.Float32))))
    job = projects.create_table_project(tmp_path / "first", items)
    pipeline.run(job, until="features")
    rows = export_table(job, "features")
    assert rows.columns == ["id", "title", "split", "path", "look", "sound", "has_look", "has_sound"]
    expected = items.select("id", "title", "split", "look", has_sound=has_sound).sort("id")
    assert rows.select(expected.columns).equals(expected) and rows["has_look"].all() and not rows["path"].count()

    second_job = projects.create_table_project(tmp_path / "second", rows)
    pipeline.run(second_job, until="features")
    assert export_table(second_job, "features").equals(rows)


def test_extracted_features_can_be_the_table_of_another_job(videos, tmp_path):
    rows = export_table(videos.job, "features")
    assert rows.filter(id="Clip é3 [v03]")["title", "split", "path"].row(0) == (
        "A red wall",
        "test",
        "Clip é3 [v03].mp4",
    )
    assert sorted(rows.filter(~pl.col("has_audio"))["id"].str.slice(-3, 2)) == ["09", "19", "29"]
    rows.write_parquet(tmp_path / "features.parquet")
    job = tmp_path / "job.yaml"
    job.write_text("table: features.parquet\nconcepts: [red, green, blue]\nfeatures: {text: false}\n")
    pipeline.run(job, until="features")
    imported = export_table(job, "features").drop("path")
    projects.assert_tables_close(imported, rows.select(imported.columns))
    assert set(imported.columns) == set(rows.columns) - {"path", "text", "has_text"}


def test_a_modality_keeps_a_name_that_an_added_column_would_have(tmp_path, caplog):
    items = projects.generate_items(40).rename({"sound": "path"})
    job = projects.create_table_project(tmp_path, items)
    pipeline.run(job, until="features")
    assert export_table(job, "features")["path"].equals(items.sort("id")["path"])
    assert "'path'" in caplog.text
