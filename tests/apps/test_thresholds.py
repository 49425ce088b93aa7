"""Exporting and saving thresholds, their use by the other commands, and their refitting for each new model."""

import shutil

import numpy as np
import polars as pl
import pytest

import pipeline
from pipeline.apps.commands.reading import open_run_results
from pipeline.apps.review.curves import build_concept_curves, save_concept_threshold
from pipeline.config.loading import load_job
from pipeline.errors import InputError
from pipeline.models.thresholds import read_threshold_records, read_thresholds
from tests.storage.test_stored_formats import extract_fixture
from tests.support import browsers, projects
from tests.support.projects import ANIMALS, export_table


def generate_noisy_items(count):
    """Return items whose concepts overlap, and whose zebras look like any animal."""
    items = projects.generate_items(count)
    noise = np.random.default_rng(5).standard_normal((count, 24)).astype(np.float32)
    vectors = np.hstack([items["look"].to_numpy(), items["sound"].to_numpy()])
    zebra_rows = np.arange(3, count, 4)
    vectors[zebra_rows] = vectors[zebra_rows - 1 - zebra_rows // 4 % 3]
    vectors += 1.2 * noise
    return items.with_columns(look=vectors[:, :16], sound=vectors[:, 16:])


@pytest.fixture(scope="module")
def finished_directory(tmp_path_factory):
    job = projects.create_table_project(tmp_path_factory.mktemp("thresholds"), generate_noisy_items(1000))
    job.write_text(job.read_text().replace("shard_size: 50", "shard_size: 400"))
    pipeline.run(job)
    return job.parent


@pytest.fixture
def job(finished_directory, tmp_path):
    return shutil.copytree(finished_directory, tmp_path / "copy") / "job.yaml"


def is_true(video_id, concept):
    return ANIMALS[int(video_id[1:]) % 4] == concept


def export_thresholds(job, precision, *overrides, save=False):
    table = export_table(job, "thresholds", *overrides, precision=precision, save=save)
    return {row["concept"]: row for row in table.to_dicts()}


def get_thresholds(rows):
    return {name: row["threshold"] for name, row in rows.items()}


def read_published_thresholds(job):
    return read_thresholds(str(job.parent / "out/model"))


def test_the_table_has_the_precision_and_recall_of_the_exported_scores(job):
    rows = export_thresholds(job, 0.7)
    assert rows["zebra"]["threshold"] is None and rows["zebra"]["max_precision"] < 0.7
    scores = export_table(job, "scores")
    for name in ANIMALS[:3]:
        row = rows[name]
        ids = scores.filter(pl.col("score") >= row["threshold"], concept=name)["id"]
        hit_count = sum(is_true(video_id, name) for video_id in ids)
        assert (row["basis"], row["example_count"], row["positive_count"]) == ("truth", len(ids), 50)
        assert (row["precision"], row["recall"]) == pytest.approx((hit_count / len(ids), hit_count / 50))
        assert row["precision"] >= row["expected_precision"] >= 0.7
    assert read_published_thresholds(job) == {}


def test_missing_statistics_are_computed_by_an_export_and_restored_by_a_run(job):
    expected = export_thresholds(job, 0.7)
    (path,) = job.parent.glob("out/evaluations/*/curves-*.parquet")
    path.unlink()
    assert export_thresholds(job, 0.7) == expected and not path.exists()
    assert projects.get_computed_counts(pipeline.run(job)) == {"evaluate": 1} and path.exists()


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ("thresholds", {}, "needs a target"),
        ("thresholds", {"precision": 90}, "Invalid --precision 90"),
        ("thresholds", {"precision": float("nan")}, "Invalid --precision"),
        ("scores", {"save": True}, "only to `thresholds`"),
    ],
)
def test_invalid_options_are_refused(finished_directory, table, options, message):
    with pytest.raises(InputError, match=message):
        pipeline.export(finished_directory / "job.yaml", table, **options)


def test_saved_thresholds_decide_in_predict_and_the_exports(job):
    model = job.parent / "out/model"
    assert "threshold" not in pipeline.predict(model, job.parent / "items.parquet")[0]["concepts"][0]
    thresholds = get_thresholds(export_thresholds(job, 0.7, save=True))
    assert read_published_thresholds(job) == thresholds
    limit = pl.col("concept").replace_strict(thresholds, return_dtype=pl.Float64)
    expected = set(export_table(job, "scores", all=True).filter(pl.col("score") >= limit)["id", "concept"].rows())
    assert set(export_table(job, "moments", all=True)["id", "concept"].rows()) == expected
    dataset = export_table(job, "dataset")
    assert set(dataset["concept"]) == set(ANIMALS[:3]) and dataset.select(pl.col("score") >= limit).to_series().all()
    assert set(dataset.filter(pl.col("evidence").str.contains("content"))["id", "concept"].rows()) <= expected
    pipeline.bundle(model, job.parent / "bundle")
    results = pipeline.predictor(job.parent / "bundle")([job.parent / "items.parquet"])
    pairs = {(item["video"], row["concept"]) for item in results for row in item["concepts"] if row["is_positive"]}
    assert pairs == expected


def test_an_annotation_is_a_positive_without_a_threshold(job):
    export_thresholds(job, 0.7, save=True)
    (job.parent / "reviewed.csv").write_text("id,concept,verdict\ni3,zebra,right\n")
    job.write_text(job.read_text() + "reviewed: reviewed.csv\n")
    pipeline.run(job)
    for table in ("dataset", "moments"):
        rows = export_table(job, table, all=True).filter(concept="zebra")
        assert rows["id", "score"].rows() == [("i3", 1.0)]


def test_each_new_or_promoted_model_has_its_own_thresholds(job):
    first_key = pipeline.history(job)[0]["model"]
    first_thresholds = get_thresholds(export_thresholds(job, 0.7, save=True))
    strict_thresholds = get_thresholds(export_thresholds(job, 0.8))
    projects.create_table_project(job.parent, generate_noisy_items(1200))
    job.write_text(job.read_text().replace("shard_size: 50", "shard_size: 400"))

    notes = pipeline.run(job, until="train")["notes"]
    assert read_published_thresholds(job) == dict.fromkeys(ANIMALS, 0.7)
    assert any("no evaluation to fit its thresholds on" in note for note in notes)
    assert "Thresholds: 3 from the truth." in pipeline.run(job)["notes"]
    assert read_published_thresholds(job) == get_thresholds(export_thresholds(job, 0.7)) != first_thresholds

    export_thresholds(job, 0.8, save=True)
    pipeline.promote(job, first_key)
    assert read_published_thresholds(job) == strict_thresholds
    (job.parent / "out/models/precision-targets.json").unlink()
    pipeline.run(job)
    assert read_published_thresholds(job) == {}


def test_the_thresholds_of_other_weights_are_ignored_and_a_damaged_file_is_refused(job, caplog):
    thresholds = get_thresholds(export_thresholds(job, 0.7, save=True))
    path = job.parent / "out/model/thresholds.json"
    path.write_text(path.read_text().replace("weights-", "weights-0"))
    assert read_published_thresholds(job) == {} and "fitted for another model" in caplog.text
    path.write_text("{")
    with pytest.raises(InputError, match="is damaged"):
        pipeline.predictor(path.parent)
    pipeline.run(job)
    assert read_published_thresholds(job) == thresholds


def test_a_job_that_scores_with_a_model_uses_its_thresholds(job):
    thresholds = get_thresholds(export_thresholds(job, 0.7, save=True))
    other_job = job.with_name("other.yaml")
    other_job.write_text("table: items.parquet\nmodel: out/model\noutput: other\n")
    pipeline.run(other_job)
    assert read_thresholds(str(job.parent / "other/model")) == thresholds


def test_without_a_truth_the_basis_is_random_annotations_or_else_the_calibration(job, caplog):
    job.write_text(job.read_text().replace("truth: truth.csv", "reviewed: reviewed.csv"))
    reviewed = job.parent / "reviewed.csv"
    reviewed.write_text("id,concept,verdict\n")
    pipeline.run(job)
    assert {(row["basis"], row["threshold"]) for row in export_thresholds(job, 0.6).values()} == {("calibration", 0.6)}
    assert "promises no precision" in caplog.text

    queue = pl.DataFrame(pipeline.export(job, "queue", top=120))
    is_check = pl.col("why") == "random check"
    answers = pl.concat([queue.filter(is_check, concept="cat"), queue.filter(~is_check, concept="dog").head(8)])
    verdicts = ["right" if is_true(*pair) else "wrong" for pair in answers["id", "concept"].rows()]
    answers = answers.with_columns(verdict=pl.Series(verdicts))
    answers["id", "concept", "verdict"].write_csv(reviewed)
    rows = export_thresholds(job, 0.6)
    assert [rows[name]["basis"] for name in ANIMALS] == ["annotations", *["calibration"] * 3]
    assert rows["cat"]["positive_count"] == len(answers.filter(concept="cat", verdict="right"))
    assert rows["cat"]["precision"] >= 0.6 and 0 < rows["cat"]["recall"] < 1


def test_one_concepts_threshold_is_saved_and_becomes_its_target(job):
    with open_run_results(load_job(job, [])) as run:
        curves = build_concept_curves(run)
        point = curves.get_points(1).row(20, named=True)
        save_concept_threshold(run, curves, "Dog", point["threshold"] + 1e-7)
        with pytest.raises(InputError, match="no concept 'cow'"):
            save_concept_threshold(run, curves, "cow", 0.5)
    pipeline.run(job)
    assert read_published_thresholds(job) == {"dog": point["threshold"]}
    shutil.rmtree(job.parent / "out/model")
    pipeline.run(job, "train.share=0.9")
    (record,) = read_threshold_records(str(job.parent / "out/model")).values()
    assert record["target"] == point["expected_precision"] and record["threshold"] != point["threshold"]


def test_the_report_draws_the_charts(job):
    export_thresholds(job, 0.7, save=True)
    with browsers.launch_browser("chromium") as open_tab:
        page = open_tab(f"file://{pipeline.report(job)}")
        page.wait_for_selector("#evaluation svg")
        names = [chart.get_attribute("aria-label") for chart in page.query_selector_all("#evaluation svg")]
        assert [name.split()[0] for name in names] == ["Mean", "Reliability"]
        assert "zebra taken for" in page.inner_text(".confusions")
        page.goto(f"{page.url}#concept=zebra")
        page.wait_for_selector("text=It has no threshold")
        assert page.get_by_role("img", name="Precision-recall curve").count() == 1


@pytest.mark.parametrize("version", [1, 2])
def test_an_output_of_an_earlier_release_gets_thresholds(version, tmp_path):
    job = extract_fixture(version, "imported", tmp_path)
    thresholds = get_thresholds(export_thresholds(job, 0.8, save=True))
    assert any(thresholds.values()) and read_published_thresholds(job) == thresholds
