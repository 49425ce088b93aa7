"""Long videos whose titles describe only a few seconds, as feature tables and as files."""

import json
import shutil
import subprocess
import tracemalloc
import types

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import average_precision_score

import pipeline
from pipeline.media.decode import decode_video
from pipeline.media.sampling import Pictures
from tests.support import projects
from tests.support.projects import ANIMALS, export_table, get_computed_counts, run_webly

SECONDS = 60
EVENT_SECONDS = 6


def create_long_video_project(directory, video_count=240, extra_settings="", logo=False):
    """Write a shuffled table with one row per second. Each video shows its animal once, among 10-second scenes."""
    generator = np.random.default_rng(0)
    prototypes = generator.standard_normal((4, 24))
    indices = np.arange(video_count)
    starts = generator.integers(0, SECONDS - EVENT_SECONDS, video_count)
    x = np.repeat(generator.standard_normal((video_count, SECONDS // 10, 24)), 10, axis=1)
    for video, start in enumerate(starts):
        if logo:  # a channel logo, which titles cannot distinguish from the animal
            x[video, (start + 25 + np.arange(8)) % SECONDS] = 2 * prototypes[video % 4][::-1]
        x[video, start : start + EVENT_SECONDS] = 1.2 * prototypes[video % 4] + 0.5 * generator.standard_normal(24)
    x += 0.4 * generator.standard_normal(x.shape)
    names = pl.DataFrame({"id": [f"i{n}" for n in indices], "concept": [ANIMALS[n % 4] for n in indices]})
    rows = names.select("id", title="My " + pl.col("concept"), split=np.where(indices % 5 == 0, "test", "train"))
    second = np.tile(np.arange(SECONDS), video_count)
    rows = rows[np.repeat(indices, SECONDS)].with_columns(
        start=second, end=second + 1, look=x.reshape(-1, 24).astype("f4")
    )
    job = projects.create_table_project(directory, rows.sample(fraction=1, shuffle=True, seed=0), extra_settings)
    ground_truth = names.with_columns(start=starts, end=starts + EVENT_SECONDS)
    ground_truth.write_csv(directory / "truth.csv")
    return job, ground_truth


@pytest.fixture(scope="module")
def long_videos(tmp_path_factory):
    job, ground_truth = create_long_video_project(tmp_path_factory.mktemp("long"), extra_settings="index: true\n")
    return types.SimpleNamespace(job=job, ground_truth=ground_truth, metrics=pipeline.run(job)["metrics"])


def compute_overlap_mask(moments, ground_truth):
    joined = pl.DataFrame(moments).join(ground_truth, on="id")
    return (
        joined.select(pl.min_horizontal("end", "end_right") - pl.max_horizontal("start", "start_right")) >= 3
    ).to_series()


def test_titles_alone_find_the_seconds(long_videos, tmp_path):
    assert long_videos.metrics["map"] > 0.9
    assert long_videos.metrics["map_seconds"] > 0.8
    assert long_videos.metrics["temporal_map"] > 0.7
    on_means = pipeline.run(long_videos.job, f"output={tmp_path}", "train.without=[moments]")["metrics"]
    assert on_means["map"] < long_videos.metrics["map"] - 0.2


def test_the_index_finds_enough_distinct_videos_if_few_hold_its_best_segments(long_videos):
    searcher = pipeline.searcher(long_videos.job)
    for top in (200, 300):
        hits = searcher.search_distinct_videos("dog", top, True, searcher.annotations)
        assert searcher.index and len({hit["id"] for hit in hits}) == len(hits) == min(top, 240)


def test_the_timeline_tiles_and_gives_the_reported_map(long_videos):
    timeline = export_table(long_videos.job, "timeline").join(
        long_videos.ground_truth, on=["id", "concept"], how="left"
    )
    assert len(timeline) == 48 * SECONDS * 4
    assert len(export_table(long_videos.job, "timeline", all=True)) == 5 * len(timeline)
    true = pl.col("start").is_between("start_right", "end_right", closed="left").fill_null(False)
    parts = timeline.with_columns(true=true).partition_by("concept")
    expected = np.mean([average_precision_score(part["true"], part["score"]) for part in parts])
    assert long_videos.metrics["map_seconds"] == pytest.approx(expected, abs=0.005)


def test_moments_by_export_search_and_predict(long_videos):
    moments = export_table(long_videos.job, "moments", all=True)
    assert moments.columns == ["id", "start", "end", "concept", "score"] and len(moments) > 120
    assert compute_overlap_mask(moments, long_videos.ground_truth).mean() > 0.8
    hits = json.loads(run_webly("search", long_videos.job, "cat or dog", "--moments", "--json").stdout)
    assert len(hits) == 20
    assert compute_overlap_mask(hits, long_videos.ground_truth).all()
    assert {int(hit["id"][1:]) % 4 for hit in hits} <= {0, 1}
    predicted = pipeline.predict(
        long_videos.job.parent / "out/model", long_videos.job.parent / "items.parquet", top=1, moments=True
    )
    best = [{"id": video["video"]} | video["concepts"][0]["moments"][0] for video in predicted]
    assert compute_overlap_mask(best, long_videos.ground_truth).mean() > 0.85


@pytest.mark.parametrize("moments", [False, True])
def test_the_index_of_segments_agrees_with_the_scan(long_videos, moments):
    indexed = pipeline.searcher(long_videos.job)
    exact = pipeline.searcher(long_videos.job, exact=True)
    actual, expected = (pl.DataFrame(searcher.search("horse", 10, moments)) for searcher in (indexed, exact))
    assert indexed.index and actual["id"].to_list() == expected["id"].to_list()
    np.testing.assert_allclose(actual["score"], expected["score"], atol=1e-3)


def test_saved_thresholds_bound_the_moments_of_export_search_and_predict(long_videos, tmp_path):
    job = shutil.copytree(long_videos.job.parent, tmp_path / "copy") / "job.yaml"
    default_moments = export_table(job, "moments", all=True).filter(concept="cat")
    threshold = export_table(job, "thresholds", precision=0.97, save=True).filter(concept="cat")["threshold"].item()
    moments = export_table(job, "moments", all=True).filter(concept="cat")
    columns = ["id", "start", "end"]
    expected = set(moments[columns].rows())
    assert expected != set(default_moments[columns].rows())
    timeline = export_table(job, "timeline", all=True).filter(pl.col("score") >= threshold, concept="cat")
    assert set(moments["id"]) == set(timeline["id"])
    hits = pl.DataFrame(pipeline.search(job, "cat", top=10_000, exact=True, moments=True))
    assert set(hits.filter(pl.col("score") >= threshold)[columns].rows()) == expected
    predicted = {
        (result["video"], moment["start"], moment["end"])
        for result in pipeline.predict(job.parent / "out/model", job.parent / "items.parquet", moments=True)
        for concept in result["concepts"]
        for moment in concept["moments"]
        if concept["concept"] == "cat" and moment["score"] >= threshold
    }
    assert predicted == expected


def test_a_lost_manifest_or_compaction_changes_no_score(long_videos, tmp_path):
    job = shutil.copytree(long_videos.job.parent, tmp_path / "copy") / "job.yaml"
    next(job.parent.glob("out/features/look/*/_manifest.json")).unlink()
    pipeline.clean(job, "shard_size=100")
    result = pipeline.run(job, force="train")
    assert "features.look" not in get_computed_counts(result)
    assert result["metrics"] == pytest.approx(long_videos.metrics, abs=0.01)


def test_two_ray_train_workers_match_in_process_training(long_videos, tmp_path, cluster):
    pipeline.run(long_videos.job, output := f"output={tmp_path}", "train.workers=2", until="train")
    expected, actual = (export_table(long_videos.job, "scores", *overrides)["score"] for overrides in ([output], []))
    np.testing.assert_allclose(expected, actual, atol=0.01)


def test_annotated_intervals_resolve_what_titles_cannot(tmp_path):
    job, ground_truth = create_long_video_project(tmp_path, video_count=120, logo=True)
    before = pipeline.run(job)["metrics"]["map_seconds"]
    ground_truth = ground_truth.filter(pl.int_range(pl.len()) % 5 > 0)  # annotated test videos would not be evaluated
    wrong = ground_truth.with_columns(start=pl.col("end"), end=pl.col("end") + 3, verdict=pl.lit("wrong"))
    pl.concat([ground_truth.with_columns(verdict=pl.lit("right")), wrong]).write_csv(tmp_path / "reviewed.csv")
    assert pipeline.run(job, f"reviewed={tmp_path / 'reviewed.csv'}")["metrics"]["map_seconds"] > max(
        before + 0.05, 0.9
    )


@pytest.mark.parametrize(("row", "message"), [("i0,cat,9,3", "a later end"), ("i0,cat,soon,3", "not 'soon'")])
def test_invalid_times_are_named(long_videos, tmp_path, row, message):
    (tmp_path / "truth.csv").write_text(f'id,concept,start,end\ni1,dog,0:01,"2,5"\n{row}\n')
    with pytest.raises(pipeline.InputError, match=message):
        pipeline.run(long_videos.job, f"truth={tmp_path / 'truth.csv'}")


def write_scenes(path, scenes, rate):
    """Write a video from `scenes`, a list of (color, seconds)."""
    graph = "".join(f"color={color}:64x48:{rate}:{seconds}[v{n}];" for n, (color, seconds) in enumerate(scenes))
    graph += "".join(f"[v{n}]" for n in range(len(scenes))) + f"concat={len(scenes)}"
    subprocess.run(["ffmpeg", "-v", "error", "-filter_complex", graph, "-preset", "ultrafast", path], check=True)
    return str(path)


def test_sampling_follows_cuts_and_a_still_scene_costs_one_frame(tmp_path):
    path = write_scenes(tmp_path / "a.mp4", [("gray", 131), ("red", 5), ("gray", 104)], 10)
    decoded = decode_video(path, {"rgb": Pictures(None, 32, 32, 32), "motion": Pictures(None, 32, 32, 32, length=8)})
    np.testing.assert_allclose(decoded.times["rgb"], [[0, 131], [131, 136], [136, 240]], atol=1)
    assert decoded.samples["rgb"][1, ..., 0].min() > 200 and "motion" not in decoded.samples


def test_ten_seconds_are_found_in_an_hour_with_bounded_memory(video_job, tmp_path):
    path = write_scenes(tmp_path / "hour.mp4", [("0x404040", 2500), ("0x3030b0", 10), ("0x404040", 1090)], 2)
    pipeline.run(video_job, "features.rgb.every=0.5")
    tracemalloc.start()
    [result] = pipeline.predict(video_job.parent / "out/model", path, top=1, moments=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    [best] = result["concepts"]
    assert best["concept"] == "blue" and peak < 7200 * 32 * 32 * 3 / 2
    assert (best["moments"][0]["start"], best["moments"][0]["end"]) == pytest.approx((2500, 2510), abs=1.6)
