"""Text from a video's file name and sidecars. No video is decoded, so the files hold arbitrary bytes."""

import json
import tarfile

import polars as pl
import pytest

import pipeline
from pipeline.data.catalog import sidecar_spool
from pipeline.readers.metadata import hash_texts
from pipeline.readers.sidecars.cues import parse_subtitles
from pipeline.readers.sidecars.reader import read_sidecars
from pipeline.readers.videos.file_titles import extract_title
from pipeline.storage.hashing import hash_strings
from tests.support.projects import export_table

SRT = (
    "1\r\n00:00:01,000 --> 00:00:02,500\r\n<i>Two cats</i>\r\nsleep\r\n\r\n2\r\n00:01:00,000 --> 00:01:01,000\r\n42\r\n"
)
ROLLING = """WEBVTT
Kind: captions

00:00:00.000 --> 00:00:02.000 align:start position:0%
\x20
my<00:00:00.500><c> dog</c>

00:00:02.000 --> 00:00:02.010 align:start position:0%
my dog
\x20

00:00:02.010 --> 00:00:04.000 align:start position:0%
my dog
runs<00:00:03.000><c> &amp; jumps</c>

NOTE not spoken

last
00:04.000 --> 00:04.010
runs & jumps
"""


@pytest.fixture
def run_labels(tmp_path):
    """Return a function that writes files into the video directory, runs the job, and returns its labels."""
    (tmp_path / "videos").mkdir()
    (tmp_path / "concepts.txt").write_text("cat\ndog\nvideo\n")
    job = tmp_path / "job.yaml"
    job.write_text("videos: videos\nconcepts: concepts.txt\noutput: out\nholdout: 0\n")

    def write_and_run(contents, *overrides):
        for name, content in contents.items():
            (tmp_path / "videos" / name).write_text(content if isinstance(content, str) else json.dumps(content))
        pipeline.run(job, *overrides, until="labels")
        return set(export_table(job, "labels", *overrides).select("id", "concept").rows())

    return write_and_run


@pytest.mark.parametrize(
    ("name", "title"),
    [
        ("dogs/my_cat.plays.theCello", "my cat plays the Cello"),
        ("Funny cats [dQw4w9WgXcQ]", "Funny cats"),
        ("v_PlayingCello_g01", "v Playing Cello g01"),
        ("MyCatIsCute", "My Cat Is Cute"),
        ("猫", "猫"),
        *((name, None) for name in ("IMG_0042", "video7010", "dQw4w9WgXcQ", "dQw4w9WgXcQ_000010_000020", "007")),
        *((name, None) for name in ("3fa9cafe01b2", "WhatsApp Video 2024-01-02 at 10.11.12", "cats/GOPR0012")),
    ],
)
def test_a_title_is_extracted_from_a_file_name(name, title):
    assert extract_title(name) == title


def test_only_a_video_without_a_title_has_its_name_as_its_title(run_labels, tmp_path):
    names = dict.fromkeys(["my_cat.mp4", "cat2.mp4", "video12.mp4", "bigDog.mp4"], "x")
    sidecars = {"cat2.txt": "A dog", "bigDog.info.json": {"uploader": "me"}}
    expected = {("my_cat", "cat"), ("cat2", "dog"), ("bigDog", "dog")}
    assert run_labels(names | sidecars) == expected
    assert {("my_cat", "cat"), ("my_cat", "dog")} < run_labels({"my_cat.description": "A dog"})
    (tmp_path / "videos/cat2.txt").unlink()
    assert ("cat2", "cat") in run_labels({})
    (tmp_path / "videos/cat2.mp4").unlink()
    assert ("cat2", "cat") in run_labels({}, "keep_missing=true")


def test_subtitles_are_read_without_styles_and_repeats():
    assert parse_subtitles(SRT) == [(1, 2.5, "Two cats sleep"), (60, 61, "42")]
    assert parse_subtitles(ROLLING) == [(0, 2, "my dog"), (2.01, 4, "runs & jumps")]


def test_chapters_and_subtitles_give_labels_with_their_times(run_labels, tmp_path):
    chapters = [{"start_time": 5, "end_time": 9.5, "title": "The dog"}, {"title": "no times"}]
    info = {"title": "T", "categories": ["Videos"], "chapters": chapters}
    contents = {"a.mp4": "x", "a.info.json": info, "a.en.srt": SRT, "a.en-orig.srt": SRT, "cat.mp4": "y"}
    assert run_labels(contents) == {("a", "cat"), ("a", "dog"), ("cat", "cat")}
    spans = dict(pl.read_parquet(tmp_path / "out/labels/*/*.parquet").select("id", "spans").rows())
    assert spans == {"a": [{"concept": 0, "start": 1, "end": 2.5}, {"concept": 1, "start": 5, "end": 9.5}], "cat": []}


def test_an_edit_of_any_sidecar_is_detected_and_unchanged_videos_are_not_read(run_labels, monkeypatch):
    run_labels({"a.mp4": "x", "a.info.json": {"title": "T"}, "a.de.vtt": ROLLING, "b.mp4": "y", "b.srt": SRT})
    read_paths = []
    monkeypatch.setattr(
        sidecar_spool, "read_sidecars", lambda paths, *rest: read_paths.extend(paths) or read_sidecars(paths, *rest)
    )
    assert run_labels({"a.de.vtt": ROLLING.replace("dog", "cats")}) == {("a", "cat"), ("b", "cat")}
    assert {path.rpartition("/")[2] for path in read_paths} == {"a.info.json", "a.de.vtt"}


def test_an_invalid_sidecar_does_not_affect_the_others(run_labels):
    assert run_labels({"a.mp4": "x", "a.info.json": "<html>", "a.srt": SRT}) == {("a", "cat")}


def test_the_text_hash_changes_only_with_cues_or_a_foreign_language():
    rows = pl.DataFrame({"title": ["T"] * 4, "language": [None, "en-US", "de", None], "cues": [None] * 3 + ["[]"]})
    hashes = hash_texts(rows).to_list()
    assert hashes[0] == hashes[1] == hash_strings(["T" + "\x1f" * 5])[0]
    assert len(set(hashes)) == 3


def test_real_video2dataset_clips_keep_their_own_words(shared, tmp_path):
    with tarfile.open(shared / "data/formats/video2dataset.tar") as shard:
        shard.extractall(tmp_path, filter="data")
    for caption in tmp_path.glob("*_*.txt"):
        columns, errors = read_sidecars([str(caption.with_suffix(".json")), str(caption)])
        assert caption.read_text() in columns["description"]
        assert columns["title"] and columns["transcript"] and not errors
        assert all(0 <= start < end < 41 for start, end, _ in json.loads(columns["cues"]))
