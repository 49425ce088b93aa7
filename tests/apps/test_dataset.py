import io
import json
import shutil
import subprocess
import sys

import av
import polars as pl
import pytest
import webdataset
import yaml

import pipeline
from pipeline.apps.dataset import clips
from pipeline.errors import InputError
from tests.support import projects
from tests.support.projects import ANIMALS, COLORS, export_table

# Reads the rows as the documentation does without torchcodec. `class_name` is the name of a row's ClassLabel.
_LOAD = """
import datasets, json, sys
loaded = datasets.load_dataset(sys.argv[1], **json.loads(sys.argv[2]), cache_dir=sys.argv[3])
splits = {}
for name, split in loaded.items():
    video, label = ("mp4", "cls") if "mp4" in split.features else ("video", "label")
    splits[name] = [
        row | {video: {"path": row[video]["path"]}, "class_name": split.features[label].int2str(row[label])}
        for row in split.cast_column(video, datasets.Video(decode=False))
    ]
print(json.dumps(splits))
"""


def load_with_datasets(tmp_path, monkeypatch, name, **options):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    command = [sys.executable, "-c", _LOAD, name, json.dumps(options), str(tmp_path / "cache")]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def read_dominant_color(content):
    with av.open(io.BytesIO(content)) as file:
        return COLORS[next(file.decode(video=0)).to_ndarray(format="rgb24").mean((0, 1)).argmax()]


def test_titles_content_and_annotations_all_provide_evidence(tmp_path):
    items = projects.generate_items(600).with_columns(
        pl.when(pl.int_range(600) % 3 > 0).then("title").otherwise(pl.lit("Hi"))
    )
    job = projects.create_table_project(tmp_path, pl.concat([items, items[1:2].with_columns(id=pl.lit("i601"))]))
    pipeline.run(job)
    (reviewed_path := tmp_path / "marks.csv").write_text("id,concept,verdict\ni2,horse,wrong\ni2,cat,right\n")
    rows = pl.DataFrame(pipeline.export(job, "dataset", None, f"reviewed={reviewed_path}"))
    assert tuple(rows.columns) == clips.COLUMNS and set(rows["split"]) == {"train", "test"}
    assert rows.filter(id="i2")["concept", "score", "evidence"].rows() == [("cat", 1, "mark")]
    assert len(rows.filter(pl.col("id").is_in(["i1", "i601"]), concept="dog")) == 1
    correct_rows = rows.filter(
        pl.Series([ANIMALS[int(name[1:]) % 4] == concept for name, concept in rows["id", "concept"].rows()])
    )
    assert len(correct_rows) > 0.9 * len(rows) and len(correct_rows.filter(title="Hi", evidence="content")) > 100
    pipeline.export(job, "dataset", tmp_path / "set.jsonl", f"reviewed={reviewed_path}")
    assert pl.read_ndjson(tmp_path / "set.jsonl")["id"].equals(rows["id"])
    with pytest.raises(InputError, match="no videos to cut"):
        pipeline.export(job, "dataset", tmp_path / "clips")


def test_the_directory_loads_in_datasets_and_resumes(video_job, tmp_path, monkeypatch):
    (video_job.parent / "videos/red but broken.mp4").write_bytes(b"no video")
    pipeline.run(video_job)
    table = export_table(video_job, "dataset")
    directory = tmp_path / "set"
    assert pipeline.export(video_job, "dataset", directory) == len(table) >= 30
    splits = load_with_datasets(tmp_path, monkeypatch, str(directory))
    expected_counts = dict(table["split"].replace("test", "pseudo_labeled").value_counts().rows())
    assert {name: len(rows) for name, rows in splits.items()} == expected_counts
    for row in splits["pseudo_labeled"]:
        assert row["path"] == f"{row['id']}.mp4"
        with open(row["video"]["path"], "rb") as file:
            assert read_dominant_color(file.read()) == row["concept"] == row["class_name"]
    card = (directory / "README.md").read_text()
    assert yaml.safe_load(card.split("---\n")[1])["annotations_creators"] == ["machine-generated"]
    assert "are model-labelled" in card and str(tmp_path) not in card
    assert f"| 1 | green | {len(table.filter(concept='green'))} |" in card
    video_job.with_name("marks.csv").write_text("id,concept,verdict\nv01,green,right\n")
    pipeline.export(video_job, "dataset", directory, f"reviewed={video_job.with_name('marks.csv')}")
    assert "| `mark` | 0 |" in card and "| `mark` | 1 |" in (directory / "README.md").read_text()

    first, empty, truncated, *others = sorted(directory.glob("*/*.mp4"))
    expected_contents = [path.read_bytes() for path in (first, empty, truncated)]
    first.unlink()
    empty.write_bytes(b"")
    truncated.write_bytes(truncated.read_bytes()[:-100])
    (directory / "README.md").write_text("The user's own card")
    modification_times = [other_path.stat().st_mtime_ns for other_path in others]
    pipeline.export(video_job, "dataset", directory)
    assert [path.read_bytes() for path in (first, empty, truncated)] == expected_contents
    assert (directory / "README.md").read_text() == "The user's own card"
    assert [other_path.stat().st_mtime_ns for other_path in others] == modification_times
    for existing_directory in (video_job.parent, video_job.parent / "videos/clips"):
        with pytest.raises(InputError):
            pipeline.export(video_job, "dataset", existing_directory)


def test_an_export_holds_no_location_tag_and_no_local_path(video_job, tmp_path):
    (extra_directory := video_job.parent / "more").mkdir()
    projects.write_clip(untagged := tmp_path / "untagged.mp4", 0, 99)
    tags = ["-metadata", "location=+48.8584+002.2945/", "-metadata:s", "handler_name=+48.8584"]
    command = ["ffmpeg", "-v", "error", "-i", untagged, "-c", "copy", *tags, "-movflags", "use_metadata_tags"]
    subprocess.run([*command, extra_directory / "red.mp4"], check=True)
    (extra_directory / "red.json").write_text(json.dumps({"key": "red", "url": str(untagged)}))
    videos = f"videos=[{video_job.parent}/videos, {extra_directory}]"
    pipeline.run(video_job, videos)
    pipeline.export(video_job, "dataset", tmp_path / "set", videos)
    rows = pl.read_parquet(tmp_path / "set/train/metadata.parquet")
    assert str(tmp_path) not in rows.write_csv()
    row = rows.filter(id="red").row(0, named=True)
    clip = tmp_path / "set/train" / row["file_name"]
    assert row["path"] == "red.mp4"
    assert b"48.8584" in (extra_directory / "red.mp4").read_bytes() and b"48.8584" not in clip.read_bytes()
    with av.open(str(untagged)) as source, av.open(str(clip)) as copy:
        assert list(map(bytes, copy.demux(video=0))) == list(map(bytes, source.demux(video=0)))


def test_shards_are_cut_on_ray_and_load_in_both_libraries(video_job, tmp_path, monkeypatch, cluster):
    reviewed_path = video_job.with_name("marks.csv")
    reviewed_path.write_text("id,concept,verdict,start,end\nv01,green,right,0.2,0.6\n")
    monkeypatch.setattr(clips, "_CLIPS_PER_SHARD", 20)
    monkeypatch.setattr(clips, "_MAX_IN_PROCESS_CLIPS", 0)
    count = pipeline.export(video_job, "dataset", tmp_path / "set/clips.tar", f"reviewed={reviewed_path}")
    shards = sorted(map(str, (tmp_path / "set").glob("*.tar")))
    samples = list(webdataset.WebDataset(shards, shardshuffle=False))
    assert len(shards) == 2 and len(samples) == count
    assert all(read_dominant_color(sample["mp4"]) == json.loads(sample["json"])["concept"] for sample in samples)
    [clip] = [sample["mp4"] for sample in samples if json.loads(sample["json"])["evidence"].startswith("mark")]
    with av.open(io.BytesIO(clip)) as file:
        assert file.streams.audio and len(list(file.decode(video=0))) == 2
    rows = load_with_datasets(tmp_path, monkeypatch, str(tmp_path / "set"))["train"]
    assert len(rows) == count and all(row["class_name"] == row["json"]["concept"] for row in rows)
    shutil.copy(shards[0], tmp_path / "theirs.tar")
    monkeypatch.setattr(clips, "_CLIPS_PER_SHARD", 1000)
    with pytest.raises(InputError, match="not an earlier export"):
        pipeline.export(video_job, "dataset", tmp_path / "theirs.tar")
