"""Duplicates in training, evaluation, search and exports."""

import shutil

import polars as pl
import pytest

import pipeline
from pipeline.errors import InputError
from tests.support import projects
from tests.support.projects import export_table, get_computed_counts


def add_duplicates(table, indices, **columns):
    """Return `table` with duplicates of the rows `indices`. That of i7 is i9007, which has the same ground truth."""
    duplicates = table[indices].with_columns(id=pl.Series([f"i9{number:03d}" for number in indices]))
    return pl.concat([table, duplicates.with_columns(**{name: pl.lit(value) for name, value in columns.items()})])


def run_and_check_status(job):
    planned = get_computed_counts(pipeline.status(job))
    result = pipeline.run(job)
    assert get_computed_counts(result) == planned
    return result


def test_duplicates_change_no_score_and_are_still_exported(table, tmp_path):
    job = projects.create_table_project(tmp_path, add_duplicates(projects.generate_items(400), [1, 2, 3, 11]))
    assert any("4 training videos are duplicates" in note for note in run_and_check_status(job)["notes"])
    projects.assert_tables_close(export_table(job, "scores"), export_table(table.job, "scores"))
    groups = export_table(job, "duplicates")
    assert len(groups) == 8 and groups.filter(group="i11")["id"].to_list() == ["i11", "i9011"]
    selection = export_table(job, "selection")
    assert selection.filter(id="i9011").drop("id").equals(selection.filter(id="i11").drop("id"))
    assert len(export_table(job, "features")) == 404
    pipeline.clean(job, "shard_size=200")
    assert not get_computed_counts(pipeline.run(job)) and export_table(job, "duplicates").equals(groups)


def test_a_group_shares_its_labels_and_annotations(tmp_path):
    table = add_duplicates(projects.generate_items(400), [1, 2], title="A zebra")
    job = projects.create_table_project(tmp_path, table, "reviewed: marks.csv\n")
    (tmp_path / "marks.csv").write_text("id,concept,verdict\ni9001,dog,wrong\n")
    pipeline.run(job)
    selection = export_table(job, "selection")
    assert {"horse", "zebra"} <= set(selection.filter(id="i2")["concept"])
    assert selection.filter(id="i1", concept="dog")["kept"].to_list() == [False]
    hit_ids = {hit["id"] for hit in pipeline.search(job, "dog", top=500)}
    assert not hit_ids & {"i1", "i9001"} and {"i2", "i9002"} <= hit_ids


def test_a_given_split_stays_and_a_test_duplicate_does_not_retrain(tmp_path):
    table = add_duplicates(projects.generate_items(400), [1])
    job = projects.create_table_project(tmp_path, table, "holdout: 0.3\n")
    pipeline.run(job)
    add_duplicates(table, [2], split="test").write_parquet(tmp_path / "items.parquet")
    result = run_and_check_status(job)
    assert "train" not in get_computed_counts(result) and any("crosses the split" in note for note in result["notes"])
    assert "i9002" in export_table(job, "scores")["id"] and "i2" in export_table(job, "selection")["id"]


def test_under_holdout_a_group_is_on_one_side(tmp_path):
    table = add_duplicates(projects.generate_items(400), list(range(100))).drop("split")
    job = projects.create_table_project(tmp_path, table, "holdout: 0.3\n")
    assert any("held-out videos repeat" in note for note in run_and_check_status(job)["notes"])
    is_test = pl.col("id").is_in(export_table(job, "scores")["id"].implode())
    sides = export_table(job, "duplicates").group_by("group").agg(tested=is_test.sum())
    assert len(sides) == 100 and set(sides["tested"]) == {0, 2}
    assert not get_computed_counts(pipeline.run(job))


def test_an_output_that_was_never_searched_is_read_as_having_no_duplicates(table_job):
    assert export_table(table_job, "duplicates").is_empty()
    shutil.rmtree(table_job.parent / "out/duplicates")
    assert len(export_table(table_job, "scores"))
    with pytest.raises(InputError, match="Run it first"):
        export_table(table_job, "duplicates")
    assert get_computed_counts(pipeline.run(table_job)) == {"duplicates": 1}


def test_a_copied_file_is_a_duplicate_and_clips_of_one_color_are_not(video_job):
    videos = video_job.parent / "videos"
    shutil.copy(videos / "Clip é1 [v01].mp4", videos / "Again [v99].mp4")
    pipeline.run(video_job, until="duplicates")
    groups = export_table(video_job, "duplicates")
    assert len(groups) == 2 and groups["group"].n_unique() == 1
