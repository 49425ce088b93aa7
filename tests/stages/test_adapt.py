import itertools
import typing

import numpy as np
import polars as pl
import pytest

import pipeline
from pipeline.training.adaptation.settings import Method
from tests.support import projects
from tests.support.projects import ANIMALS, export_table, get_computed_counts


@pytest.fixture
def target(table, tmp_path):
    """Return a job of shifted videos. Nine are labeled, and none of those is a zebra."""
    labeled_indices = [n for n in range(12) if n % 4 != 3]
    split = pl.when(pl.int_range(pl.len()).is_in(labeled_indices)).then(pl.lit("train")).otherwise(pl.lit("test"))
    rows = projects.generate_items(200, seed=3, shift=1.5).drop("title").with_columns(split=split)
    (tmp_path / "labels.csv").write_text("id,concept\n" + "".join(f"i{n},{ANIMALS[n % 4]}\n" for n in labeled_indices))
    return projects.create_table_project(tmp_path, rows, f"labels: labels.csv\nadapt: {{source: {table.job}}}\n")


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_every_method_gives_an_ordinary_model(target, kernel):
    methods = typing.get_args(Method)
    rows = pipeline.compare(target, f"adapt.method={','.join(methods)}", f"adapt.kernel={kernel}")["rows"]
    maps = {row["variant"]["adapt.method"]: row["metrics"]["map"] for row in rows}
    assert min(maps.values()) > 0.85 and maps["auto"] > max(maps["source"], maps["target"]) - 0.01


def test_an_adapted_model_works_everywhere_and_reruns_are_incremental(table, target):
    assert get_computed_counts(pipeline.run(target))["adapt"] == 1 and not get_computed_counts(pipeline.run(target))
    scores = export_table(target, "scores")
    first = next(
        row
        for row in pipeline.predict(target.parent / "out/model", target.parent / "items.parquet")
        if row["video"] == "i20"
    )
    assert [row["score"] for row in first["concepts"]] == pytest.approx(
        scores.filter(id="i20")["score"].sort(descending=True), abs=1e-4
    )
    source_scores = pipeline.predict(table.directory / "out/model", target.parent / "items.parquet")[20]["concepts"]
    zebra = next(row["score"] for row in source_scores if row["concept"] == "zebra")
    assert scores.filter(id="i20", concept="zebra")["score"].item() == pytest.approx(zebra, rel=1e-3)
    assert int(pipeline.search(target, "horse", top=1)[0]["id"][1:]) % 4 == 2 and pipeline.report(target)
    with (target.parent / "labels.csv").open("a") as labels:
        labels.write("i0,dog\n")
    assert get_computed_counts(pipeline.run(target)) == {"labels": 1, "adapt": 1, "evaluate": 1}


def test_features_that_do_not_match_are_an_error(target):
    with pytest.raises(pipeline.InputError, match="source job uses the modality sound"):
        pipeline.run(target, "features.sound=false")


def test_fusion_improves_a_concept_that_co_occurs_with_either_of_two_others(tmp_path):
    """A linear classifier cannot express "cat or dog" for opposite prototypes, but fusion can."""
    generator = np.random.default_rng(0)
    kind = generator.choice(6, 3000, p=[0.2, 0.1, 0.175, 0.175, 0.175, 0.175])
    prototypes = 4 * np.vstack([np.eye(8)[0], -np.eye(8)[0], np.eye(8)[1:3], -np.eye(8)[1:3]])
    table = projects.generate_items(3000).with_columns(
        look=pl.Series((prototypes[kind] + generator.standard_normal((3000, 8))).astype("f4")),
        title=pl.Series(np.array(["cat zebra", "dog zebra", "horse", "x", "x", "x"])[kind]),
    )
    job = projects.create_table_project(tmp_path, table.drop("sound"))
    ground_truth = table.select("id", concept=pl.col("title").str.split(" ")).explode("concept")
    ground_truth.filter(pl.col("concept") != "x").write_csv(tmp_path / "truth.csv")
    settings = ["shard_size=null", "train.without=[selection]"]
    plain = pipeline.run(job, *settings)
    fused = pipeline.run(job, *settings, "fusion=bcrf")
    assert get_computed_counts(fused) == {"fusion": 1, "evaluate": 1}
    assert fused["metrics"]["map"] > plain["metrics"]["map"] + 0.02


def test_real_domains(shared, tmp_path):
    office = shared / "data/office"
    maps = []
    for source, target in itertools.islice(itertools.permutations(["amazon", "caltech10", "webcam"], 2), 2):
        paths = [f"adapt.source={office / source}/source.yaml", f"adapt.source_output={tmp_path / source}"]
        rows = pipeline.compare(
            office / target / "target.yaml", *paths, f"output={tmp_path / target}", "adapt.method=auto,source,target"
        )
        maps.append([row["metrics"]["map"] for row in rows["rows"]])
    assert all(auto > max(others) - 0.01 for auto, *others in maps)
