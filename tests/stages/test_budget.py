import numpy as np
import polars as pl
import pytest

import pipeline
from pipeline.data.catalog.budget import select_within_budget
from tests.support import projects
from tests.support.projects import export_table, get_computed_counts


@pytest.mark.parametrize("seed", range(3))
def test_concepts_and_uploaders_are_sampled_round_robin_and_a_larger_budget_keeps_the_smaller(seed):
    ids = [f"{seed}-{n}" for n in range(2000)]
    videos = pl.DataFrame({"id": ids, "group": np.maximum(np.arange(2000), 400), "test": np.arange(2000) >= 1800})
    pairs = pl.DataFrame({"id": ids[:430], "concept": [0] * 420 + [1] * 10})
    small, large = (set(select_within_budget(videos, pairs, budget)[0]) for budget in (60, 300))
    assert (len(small), len(large)) == (60, 300) and small < large and small >= set(ids[401:430])


def test_a_budget_extracts_the_matches_stays_calibrated_and_is_reused(tmp_path):
    """A tenth of the videos show a concept, and their titles say so."""
    table = projects.generate_items(4000)
    has_concept = pl.Series(np.arange(4000) // 20 % 10 == 0)
    others = 1.4 * np.random.default_rng(1).standard_normal((4000, 16)).astype("f4")
    look = np.where(has_concept.to_numpy()[:, None], table["look"].to_numpy(), others)
    table = table.with_columns(look=look, title=pl.when(has_concept).then("title").otherwise(pl.lit("Sunday"))).drop(
        "sound"
    )
    job = projects.create_table_project(tmp_path, table)
    job.write_text(job.read_text().replace("shard_size: 50", "shard_size: 500"))
    assert get_computed_counts(pipeline.run(job, "budget=600"))["features.look"] == 600
    assert export_table(job, "labels", "budget=600")["id"].n_unique() >= 320
    assert not get_computed_counts(pipeline.run(job, "budget=600")) and pipeline.search(job, "cat", "budget=600")
    predicted = pipeline.predict(tmp_path / "out/model", tmp_path / "items.parquet", top=4)
    assert 250 < sum(row["score"] for video in predicted for row in video["concepts"]) < 650
    assert get_computed_counts(pipeline.run(job))["features.look"] == 3400


def test_a_budget_reads_labels_in_every_allowed_spelling_of_an_id(tmp_path):
    job = projects.create_table_project(tmp_path, projects.generate_items(400), "labels: labels.csv\nbudget: 60\n")
    rows = "".join(f"clips/i{index}.mp4,{projects.ANIMALS[index % 4]}\n" for index in range(1, 25) if index % 5)
    (tmp_path / "labels.csv").write_text("id,concept\n" + rows)
    pipeline.run(job, until="labels")
    assert len(export_table(job, "labels")) == 20
