"""The extraction dataset: its Arrow rows, the fragments of shards, and a run on Ray against one in process."""

import itertools
import shutil

import numpy as np
import pyarrow as pa
import pytest

import pipeline
from pipeline.features.extraction import fragments, tables
from pipeline.features.extraction.operators import VideoRecord, join_parts
from tests.support import projects


def create_parts(generator, video_count):
    return [
        VideoRecord(
            "",
            ["rgb"],
            index,
            index,
            part=part,
            part_count=int(part_count),
            values={"rgb": values},
            times={"rgb": times},
        )
        for index, part_count in enumerate(generator.integers(1, 4, video_count))
        for part in range(part_count)
        for values, times in [(generator.random((2, 5), np.float32), generator.random((2, 2)))]
    ]


def split_randomly(generator, parts):
    bounds = [0, *np.flatnonzero(generator.random(len(parts) - 1) < 0.4) + 1, len(parts)]
    return [parts[start:stop] for start, stop in itertools.pairwise(bounds)]


@pytest.mark.parametrize("seed", range(10))
def test_a_shard_is_complete_only_with_every_part_in_any_order_and_despite_retries(seed, tmp_path):
    generator = np.random.default_rng(seed)
    parts = create_parts(generator, video_count=8)
    runs = split_randomly(generator, parts) + split_randomly(generator, parts)[1:]
    stored_positions = set()
    for run_index in generator.permutation(len(runs)):
        stored_positions |= {(part.index, part.part) for part in runs[run_index]}
        if collected := fragments.add_fragment(str(tmp_path / "shard"), runs[run_index], 8, ["rgb"]):
            break
    assert len(stored_positions) == len(collected) == len(parts)
    for actual, expected in zip(join_parts(collected), join_parts(parts), strict=True):
        np.testing.assert_array_equal(actual.values["rgb"], expected.values["rgb"])
        np.testing.assert_array_equal(actual.times["rgb"], expected.times["rgb"])
    (tmp_path / "notes.txt").touch()
    fragments.delete_fragments(str(tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_frames_are_read_from_typed_columns_without_a_copy():
    frames = np.random.default_rng(0).integers(256, size=(3, 1, 8, 8, 3), dtype=np.uint8)
    videos = [
        VideoRecord("", ["rgb"], failure="failed", reason="no frames"),
        VideoRecord("", ["rgb"], values={"rgb": frames}),
    ]
    table = tables.convert_videos_to_table(videos, {"rgb": np.uint8})
    failed, decoded = tables.convert_table_to_videos(table)
    assert table.schema.field("rgb.values").type.field("data").type.value_type == pa.uint8()
    assert failed == videos[0]
    np.testing.assert_array_equal(decoded.values["rgb"], frames)
    assert np.shares_memory(decoded.values["rgb"], tables.convert_table_to_videos(table)[1].values["rgb"])


def test_workers_write_the_shards_that_this_process_does(cluster, video_job, monkeypatch):
    shutil.rmtree(video_job.parent / "out")
    (video_job.parent / "videos/broken.mp4").write_text("<html>")
    settings = ["features.text=false", "shard_size=12"]
    in_process = [*settings, f"output={video_job.parent / 'expected'}"]
    pipeline.run(video_job, *in_process, until="features")
    pipeline.run(video_job, *settings, "limit=20", until="features.rgb")  # so that the modalities lack different rows
    projects.pop_encoded_counts(video_job.parent)

    monkeypatch.setenv("RAY_ADDRESS", cluster["RAY_ADDRESS"])
    monkeypatch.setattr("pipeline.stages.features.extracted.write_shard", None)  # The driver writes no shard.
    result = pipeline.run(video_job, *settings, until="features")
    assert projects.get_stage_counts(result, "features.audio") == (36, 0, 1)
    assert (
        projects.pop_encoded_counts(video_job.parent)["rgb"]
        == projects.get_stage_counts(result, "features.rgb")[0]
        < 20
    )
    assert not (video_job.parent / "out" / fragments.DIRECTORY).exists()
    expected = projects.export_table(video_job, "features", *in_process)
    projects.assert_tables_close(projects.export_table(video_job, "features", *settings), expected)


def test_an_error_in_an_actor_reaches_the_user_with_its_cause(cluster, video_job, monkeypatch):
    projects.add_video(video_job.parent, 50)
    monkeypatch.setenv("RAY_ADDRESS", cluster["RAY_ADDRESS"])
    (video_job.parent / "unloadable").touch()
    with pytest.raises(pipeline.InputError, match=r"^The encoder .* could not be loaded") as raised:
        pipeline.run(video_job, until="features")
    assert "Traceback" not in str(raised.value)
    (video_job.parent / "unloadable").rename(video_job.parent / "out-of-memory")
    with pytest.raises(RuntimeError, match="out of memory"):
        pipeline.run(video_job, until="features")
