"""Nightly runs: the gate, `history`, `promote`, and what `clean` keeps."""

import json
import shlex
import shutil
from pathlib import Path

import polars as pl
import pytest

import pipeline
from pipeline.apps.commands.reading import open_run_results
from pipeline.config.loading import load_job
from pipeline.data.feature_store import growth
from pipeline.models.model import read_description
from pipeline.models.stored import StoredModel
from pipeline.stages import gate
from pipeline.storage.lease import Lease
from pipeline.storage.output import Output
from tests.storage.test_stored_formats import extract_fixture, read_released_scores
from tests.support import projects
from tests.support.projects import export_table, get_computed_counts

ITEMS = projects.generate_items(700)


def shuffle_titles(table):
    return table.with_columns(pl.col("title").shuffle(0))


def run_night(job, table, *overrides):
    table.write_parquet(job.with_name("items.parquet"))
    return pipeline.run(job, *overrides, quiet=True)


def get_current_key(job, *overrides):
    [key] = [row["model"] for row in pipeline.history(job, *overrides) if row["is_current"]]
    return key


def read_published_files(job):
    directory = job.parent / "out/model"
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_a_week_of_nightly_runs(tmp_path):
    job = projects.create_video_project(tmp_path, videos=48)
    job.write_text(job.read_text().replace("shard_size: 6", "shard_size: 48") + "  text: false\n")
    (tmp_path / "splits.csv").write_text("id,split\n" + "".join(f"v{n:02d},test\n" for n in range(1, 48, 2)))
    probe_paths = sorted((tmp_path / "videos").glob("*.mp4"))[:2]
    nights = {}  # by model key: the scores of every video and the published files

    def record_night():
        nights[get_current_key(job)] = export_table(job, "scores", all=True), read_published_files(job)

    def add_videos(start, count=3):
        return [projects.add_video(tmp_path, number) for number in range(start, start + count)]

    for night in range(3):
        add_videos(48 + 3 * night)
        assert pipeline.run(job)["held_back"] is None
        record_night()

    sidecars = {path: json.loads(path.read_text()) for path in sorted((tmp_path / "videos").glob("*.json"))}
    titles = pl.Series([sidecar["title"] for sidecar in sidecars.values()]).shuffle(0)
    for (path, sidecar), title in zip(sidecars.items(), titles, strict=True):
        path.write_text(json.dumps(sidecar | {"title": title}))
    process = projects.run_webly("run", job, "--json")
    held_back = json.loads(process.stdout)["held_back"]
    assert process.returncode == 0 and held_back["command"] in process.stderr and "truth" in held_back["reason"]
    scores, published_files = nights[held_back["current_model"]]
    assert export_table(job, "scores", all=True).equals(scores) and read_published_files(job) == published_files

    for path, sidecar in sidecars.items():
        path.write_text(json.dumps(sidecar))
    add_videos(57)
    assert pipeline.run(job)["held_back"] is None
    record_night()

    for path in add_videos(60, 9)[:3]:
        path.write_bytes(path.name.encode())
    process = projects.run_webly("run", job)
    assert process.returncode == 1 and "max_failure_rate" in process.stderr
    record_night()

    add_videos(69)
    assert pipeline.run(job)["held_back"] is None
    record_night()

    rows = pipeline.history(job)
    assert [bool(row["held_back"]) for row in rows] == [False, False, False, True, False, False, False]
    assert [row["video_count"] for row in rows] == [51, 54, 57, 57, 60, 69, 72]
    assert [row["model"] for row in rows if not row["held_back"]] == list(nights)
    assert not any(row["changed_settings"] for row in rows) and rows[3]["metrics"]["map"] < rows[2]["metrics"]["map"]
    for key, (scores, published_files) in nights.items():
        pipeline.promote(job, key[:8])
        assert not get_computed_counts(pipeline.run(job)) and get_current_key(job) == key
        assert export_table(job, "scores", all=True).join(scores, on="id", how="semi").equals(scores)
        assert read_published_files(job) == published_files
    assert pipeline.predict(tmp_path / "out/model", *probe_paths)[0]["concepts"][0]["concept"] == "red"


@pytest.mark.parametrize(
    ("has_truth", "has_split", "evidence"),
    [(True, True, "truth"), (False, True, "earlier_test_labels"), (False, False, "earlier_training_labels")],
)
def test_growth_passes_the_gate_and_shuffled_titles_do_not(tmp_path, monkeypatch, has_truth, has_split, evidence):
    monkeypatch.setattr(gate, "_MAX_VIDEOS", 120)
    monkeypatch.setattr(gate, "_MAX_VIDEOS_PER_SHARD", 30)
    items = ITEMS if has_split else ITEMS.drop("split")
    job = projects.create_table_project(tmp_path, items)
    overrides = ["shard_size=200", *([] if has_truth else ["truth=null"])]
    for video_count in (60, 500):
        assert run_night(job, items.head(video_count), *overrides)["held_back"] is None
    held_back = run_night(job, shuffle_titles(items), *overrides)["held_back"]
    assert held_back["evidence"] == evidence and held_back["video_count"] <= 120
    assert held_back["current_model"] == get_current_key(job) == pipeline.history(job)[1]["model"]
    assert run_night(job, items, *overrides)["held_back"] is None
    assert pipeline.history(job)[-1]["is_current"]


def read_all_results(job, adapted_job):
    results = {what: pipeline.export(job, what).to_pylist() for what in ("scores", "timeline", "moments", "selection")}
    with open_run_results(load_job(job)) as run:  # as the review, the report, `queue` and `dataset` do
        results["review"] = run.model.key, run.evaluation["metrics"]
    searcher = pipeline.searcher(job)
    assert searcher.index
    results["search"] = [(hit["id"], round(hit["score"], 3)) for hit in searcher.search("cat", 5)]
    pipeline.run(adapted_job)
    return results | {"adapted": get_current_key(adapted_job), "files": read_published_files(job)}


def test_every_reader_uses_the_current_model(tmp_path):
    items = ITEMS.head(400)
    job = projects.create_table_project(tmp_path / "source", items, "index: true\n")
    target_items = projects.generate_items(60, seed=1, shift=0.5)
    adapted_job = projects.create_table_project(tmp_path / "target", target_items, f"adapt: {{source: {job}}}\n")
    pipeline.run(job)
    good_key = get_current_key(job)
    expected = read_all_results(job, adapted_job)

    result = run_night(job, shuffle_titles(items))
    held_back = result["held_back"]
    assert result["metrics"]["map"] == pytest.approx(held_back["new_map"])
    assert pipeline.history(job)[0]["metrics"]["map"] == pytest.approx(held_back["current_map"])
    rerun = pipeline.run(job)
    assert rerun["held_back"] == held_back == pipeline.status(job)["held_back"] and not get_computed_counts(rerun)
    pipeline.clean(job)
    assert read_all_results(job, adapted_job) == expected

    assert shlex.split(held_back["command"]) == ["webly", "promote", str(job), held_back["model"]]
    assert pipeline.promote(job, held_back["model"])["previous"] == good_key
    assert pipeline.run(job)["held_back"] is None and get_current_key(job) == held_back["model"]
    assert pipeline.export(job, "scores").to_pylist() != expected["scores"]
    pipeline.promote(job, good_key)
    pipeline.run(job)  # which rebuilds the index if the models normalize differently
    assert read_all_results(job, adapted_job) == expected


def test_adapt_uses_the_base_of_the_current_model_of_a_source_with_fusion(table_job, tmp_path):
    table_job.write_text(table_job.read_text() + "fusion: bcrf\n")
    settings = f"adapt: {{source: {table_job}}}\n"
    adapted_job = projects.create_table_project(tmp_path / "target", projects.generate_items(60, seed=1), settings)
    pipeline.run(table_job)
    pipeline.run(adapted_job)
    assert run_night(table_job, shuffle_titles(ITEMS.head(400)))["held_back"]
    assert not get_computed_counts(pipeline.status(adapted_job))


def test_settings_concepts_and_annotations_take_effect_even_if_the_model_is_worse(table_job):
    table_job.with_name("reviewed.csv").write_text(
        "id,concept,verdict\n"
        + "".join(f"i{n},cat,{'right' if n % 4 == 1 else 'wrong'}\n" for n in range(400) if n % 5)
    )
    result = pipeline.run(table_job, f"reviewed={table_job.with_name('reviewed.csv')}")
    assert result["held_back"] is None and result["metrics"]["map"] < 0.9
    pipeline.run(table_job)
    assert run_night(table_job, shuffle_titles(ITEMS.head(400)), "seed=1")["held_back"] is None
    table_job.with_name("concepts.txt").write_text("cat\ndog\n")
    pipeline.run(table_job, "seed=1")
    *_, reseeded, last = pipeline.history(table_job)
    assert reseeded["changed_settings"]["seed"] == {"from": 0, "to": 1} and reseeded["metrics"]["map"] < 0.7
    assert list(last["changed_settings"]) == ["concepts"] and last["is_current"]

    assert "other settings" in pipeline.promote(table_job, pipeline.history(table_job)[0]["model"])["notes"][0]
    pipeline.run(table_job, "seed=1")
    assert set(export_table(table_job, "scores", "seed=1")["concept"]) == set(projects.ANIMALS)


def test_annotations_do_not_exempt_new_data_and_a_corrected_truth_ends_a_hold(table_job):
    annotations = table_job.with_name("reviewed.csv")
    annotations.write_text("id,concept,verdict\ni4,cat,right\n")
    rotated_titles = [f"My {projects.ANIMALS[(n + 1) % 4]}" for n in range(400)]
    rotated = ITEMS.head(400).with_columns(title=pl.Series(rotated_titles))
    assert run_night(table_job, rotated, f"reviewed={annotations}")["held_back"]
    rows = "".join(f"i{n},{title.removeprefix('My ')}\n" for n, title in enumerate(rotated_titles))
    table_job.with_name("truth.csv").write_text(f"id,concept\n{rows}")
    assert pipeline.run(table_job, f"reviewed={annotations}")["held_back"] is None
    last = pipeline.history(table_job)[-1]
    assert last["is_current"] and last["held_back"] is None


def test_annotations_of_test_videos_take_precedence_over_labels(tmp_path):
    items = ITEMS.head(400)
    job = projects.create_table_project(tmp_path, items, "reviewed: reviewed.csv\n")
    rows = "".join(f"i{n},cat,{'wrong' if n % 4 else 'right'}\n" for n in range(0, 400, 5))
    job.with_name("reviewed.csv").write_text(f"id,concept,verdict\n{rows}")
    swapped = items.with_columns(pl.col("title").str.replace_many(["cat", "dog"], ["dog", "cat"]))
    run_night(job, swapped, "truth=null")
    assert run_night(job, items, "truth=null")["held_back"] is None
    assert run_night(job, swapped, "truth=null")["held_back"]["evidence"] == "annotations"


def test_labels_that_became_noise_hold_back_a_model_that_is_as_good(table_job, monkeypatch):
    """The new model scores like the current one, as when both rely on the concepts' names."""
    current = StoredModel(Output(str(table_job.parent / "out")), get_current_key(table_job))
    score_videos = gate._score_videos
    monkeypatch.setattr(gate, "_score_videos", lambda context, _, *indices: score_videos(context, current, *indices))
    assert run_night(table_job, shuffle_titles(ITEMS.head(400)))["held_back"]["evidence"] == "replaced_labels"
    partly_shuffled = pl.concat([shuffle_titles(ITEMS.head(100)), ITEMS[100:400]])
    assert run_night(table_job, partly_shuffled)["held_back"] is None


def test_an_update_does_not_build_on_a_model_that_was_held_back(table_job, monkeypatch):
    monkeypatch.setattr(growth, "MIN_VIDEO_COUNT", 100)
    shuffled = shuffle_titles(ITEMS.head(400))
    assert run_night(table_job, shuffled)["held_back"]
    result = run_night(table_job, pl.concat([shuffled, ITEMS[400:410]]))
    assert result["held_back"] and any("because the last model was held back" in note for note in result["notes"])


def test_clean_keeps_the_current_model_the_three_before_it_and_a_held_back_one(tmp_path):
    job = projects.create_table_project(tmp_path, ITEMS, "index: true\n")
    for night in range(5):
        run_night(job, ITEMS.head(200 + 10 * night), "shard_size=500")
    run_night(job, shuffle_titles(ITEMS.head(250)), "shard_size=500")
    before = pipeline.history(job)
    for row in before[3:5]:
        assert not pipeline.promote(job, row["model"])["notes"] and pipeline.searcher(job, "shard_size=500").index
    pipeline.clean(job, "shard_size=500")
    assert pipeline.history(job) == [before[0] | {"can_promote": False}, *before[1:]]
    assert not (tmp_path / "out/models" / before[0]["model"]).exists()
    with pytest.raises(pipeline.InputError, match="were removed"):
        pipeline.promote(job, before[0]["model"])
    pipeline.promote(job, before[1]["model"])
    pipeline.clean(job, "shard_size=500")
    assert [row["can_promote"] for row in pipeline.history(job)] == [False] + [True] * 5
    assert get_current_key(job) == before[1]["model"]


def test_a_promoted_model_has_its_own_encoders_and_thresholds(video_job):
    key = get_current_key(video_job)
    weights = read_description(str(video_job.parent / "out/model"))["weights"]
    thresholds = video_job.parent / "out/models" / key / "thresholds.json"
    record = {"threshold": 0.7, "precision": 1.0, "recall": 1.0, "basis": "truth", "target": None}
    thresholds.write_text(json.dumps({"weights": weights, "concepts": {"red": record}}))
    pipeline.run(video_job)
    expected = read_published_files(video_job)
    with video_job.with_name("encoders.py").open("a") as script:
        script.write("# changed\n")
    pipeline.run(video_job)
    assert "thresholds.json" in expected.keys() - read_published_files(video_job).keys()
    assert "features.rgb.key" in pipeline.history(video_job)[-1]["changed_settings"]
    pipeline.clean(video_job)
    pipeline.promote(video_job, key)
    pipeline.run(video_job)
    assert read_published_files(video_job) == expected
    with pytest.raises(pipeline.InputError, match="trained on other features"):
        export_table(video_job, "scores")


def test_promote_rejects_bad_input_and_needs_the_lease(table_job, tmp_path):
    key = get_current_key(table_job)
    for prefix in ("", "xyz", f"../{key}"):
        with pytest.raises(pipeline.InputError, match="No model of this job"):
            pipeline.promote(table_job, prefix)
    models = table_job.parent / "out/models"
    shutil.copytree(models / key, models / (key[:8] + "0" * 8))
    with pytest.raises(pipeline.InputError, match="several model keys"):
        pipeline.promote(table_job, key[:8])
    with Lease(str(table_job.parent / "out")).hold_lease(), pytest.raises(pipeline.WeblyError, match="Another run"):
        pipeline.promote(table_job, key)
    with pytest.raises(pipeline.InputError, match="Run it first"):
        pipeline.promote(table_job, key, f"output={tmp_path / 'new'}")
    assert not (tmp_path / "new").exists()


def test_a_variant_of_compare_can_be_promoted(table_job):
    key = get_current_key(table_job)
    pipeline.compare(table_job, "train.method=batch", quiet=True)
    variant = pipeline.history(table_job)[-1]
    assert variant["changed_settings"] == {"train.method": {"from": "auto", "to": "batch"}}
    expected = export_table(table_job, "scores", "train.method=batch")
    assert pipeline.promote(table_job, variant["model"])["previous"] == key
    assert export_table(table_job, "scores").equals(expected)


@pytest.mark.parametrize("version", [1, 2])
def test_the_model_of_an_earlier_release_is_listed_and_can_be_restored(version, tmp_path):
    job = extract_fixture(version, "encoder", tmp_path)
    [released] = pipeline.history(job)
    assert released["is_current"] and released["can_promote"] and released["metrics"]["map"] and released["video_count"]
    pipeline.run(job)
    pipeline.clean(job)
    assert pipeline.history(job)[0] == released | {"is_current": False}
    result = pipeline.promote(job, released["model"])
    projects.assert_tables_close(export_table(job, "scores"), read_released_scores(job))
    assert list(Path(result["directory"]).glob("encoders/*/encoder/encoders.py"))


def test_hold_and_promote_on_s3(table_job, s3):
    overrides = [f"output={s3.uri('out')}", "shard_size=500"]
    pipeline.run(table_job, *overrides)
    held_back = run_night(table_job, shuffle_titles(ITEMS.head(400)), *overrides)["held_back"]
    assert [row["is_current"] for row in pipeline.history(table_job, *overrides)] == [True, False]
    pipeline.promote(*shlex.split(held_back["command"])[2:])
    assert json.loads(s3.read("out/model/about.json"))["metrics"]["map"] == pytest.approx(held_back["new_map"])
