"""Sidecar keys, file names and limits. No video is decoded, so the files hold arbitrary bytes."""

import json
import tarfile

import polars as pl
import pytest

import pipeline
from pipeline.readers.sidecars.reader import read_sidecars
from pipeline.readers.videos.clip_names import get_source_ids
from pipeline.readers.videos.discovery import list_videos
from tests.support.projects import export_table


def format_vtt(text, start="00:00.000", end="00:01.000"):
    return f"WEBVTT\n\n{start} --> {end}\n{text}\n"


class Project:
    def __init__(self, directory):
        self.videos = directory / "videos"
        self.job = directory / "job.yaml"
        self.job.write_text("videos: videos\nconcepts: [cat, dog, people]\noutput: out\n")

    def write_files(self, contents):
        """Write each value as bytes, text or JSON. Return the paths."""
        for name, content in contents.items():
            path = self.videos / name
            path.parent.mkdir(parents=True, exist_ok=True)
            content = content if isinstance(content, str | bytes) else json.dumps(content)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return [str(self.videos / name) for name in contents]

    def run_labels(self, *overrides):
        """Return the pairs of id and concept, and the notes as one text."""
        notes = pipeline.run(self.job, *overrides, until="labels")["notes"]
        return set(export_table(self.job, "labels", *overrides)["id", "concept"].rows()), "\n".join(notes)

    def run_catalog(self, *overrides):
        pipeline.run(self.job, *overrides, until="catalog")
        return pl.read_parquet(self.job.parent / "out/catalog/*.parquet").filter("live")


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_the_file_name_is_the_title_unless_a_sidecar_has_one(project):
    speech = "then we walk the dog"
    whisper = {"text": speech, "segments": [{"start": 0, "end": 1, "text": speech}]}
    for contents in (
        {"My cat.en.vtt": format_vtt(speech)},
        {"My cat.txt": "then we\nwalk the dog\n", "My cat.vtt": format_vtt(speech)},
        {"My cat.txt": speech, "My cat.json": whisper},
        {"My cat.json": [{"start": 0, "duration": 1, "text": speech}]},
        {"My cat.json": {"yt_meta_dict": {"subtitles": {"en": [{"start": 0, "end": 1, "lines": [speech]}]}}}},
        {"My cat.json": {"clip_subtitles": [{"start": 0, "end": 1, "lines": {"en": [speech]}}]}},
    ):
        columns, _ = read_sidecars(project.write_files(contents), "My cat")
        assert (columns["title"], columns["description"], columns["transcript"]) == ("My cat", None, speech), contents
    columns, _ = read_sidecars(project.write_files({"a.txt": "A caption", "a.vtt": format_vtt(speech)}), "a")
    assert columns["title"] == "A caption"


def test_notes_name_used_and_ignored_keys_and_columns_maps_them(project):
    document = {"content": "My cat", "author": {"id": 7}, "extra": {"story": "The dog barks"}, "startFrame": 3}
    project.write_files({"1.mp4": "x", "1.mp4.json": document | {"categories": ["People & Blogs"], "asr": 44100}})
    labels, notes = project.run_labels()
    assert labels == {("1", "cat")}
    assert "used 'author.id' as uploader, 'content' as title; ignored 'asr'." in notes
    assert "'categories' (text), 'extra.story' (text), 'startFrame' (times)." in notes
    assert project.run_labels() == (labels, notes)

    project.write_files({"2.mp4": "y", "2.json": {"headline": "A dog"}})
    assert "'content' as title, 'headline' as title" in project.run_labels()[1]  # the first from its stored row
    project.write_files({"2.json": {"title": "A dog"}})
    project.run_labels()
    labels, notes = project.run_labels("columns={description: extra.story, uploader: absent}")
    assert labels == {("1", "cat"), ("1", "dog"), ("2", "dog")}
    assert "headline" not in notes and "No sidecar file has a value for 'absent'" in notes


def test_a_section_keeps_only_its_own_chapters_and_subtitles(project):
    chapters = [{"start_time": 0, "end_time": 60, "title": "Cat"}, {"start_time": 60, "end_time": 99, "title": "Dog"}]
    info = {"title": "T", "description": "0:00 Cat\n1:00 Dog", "chapters": chapters}
    info |= {"section_start": 60, "section_end": 70}
    source_subtitles = format_vtt("early") + "\n01:02.000 --> 01:03.000\nlate\n"
    columns, _ = read_sidecars(project.write_files({"a.info.json": info, "a.vtt": source_subtitles}), "a")
    assert columns["description"] == "1:00 Dog"
    assert json.loads(columns["cues"]) == [[0, 10, "Dog"], [2, 3, "late"]]
    columns, _ = read_sidecars(project.write_files({"a.info.json": info, "a.vtt": format_vtt("clip")}), "a")
    assert json.loads(columns["cues"])[0] == [0, 1, "clip"]


def test_the_videos_of_one_post_share_its_caption_and_its_group(project):
    project.write_files({"post.txt": "A cat", "post_1.mp4": "1", "post_2.mp4": "2", "solo.mp4": "3", "solo.txt": "Dog"})
    project.write_files({"solo_1.mp4": "4", "solo.ass": "unsupported"})
    labels, notes = project.run_labels()
    assert labels == {("post_1", "cat"), ("post_2", "cat"), ("solo", "dog")}
    assert "'solo.ass'" in notes
    assert project.run_catalog()["group"].n_unique() == 3


def test_a_subtitle_language_is_what_follows_the_video_name(project):
    contents = {"my.cat.fr.vtt": format_vtt("bonjour"), "my.cat.de.vtt": format_vtt("hallo")}
    columns, _ = read_sidecars(project.write_files(contents | {"my.cat.json": {"language": "fr"}}), "my.cat")
    assert columns["transcript"] == "bonjour"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Le café est prêt, on va à la plage", "cp1252"),
        ("El niño come piña en la playa, y después va a dormir", "cp1252"),
        ("Кошка спит на диване", "cp1251"),
        ("猫がソファで寝ています", "cp932"),
        ("고양이가 소파에서 잔다", "cp949"),
        ("Кошка", "utf-16"),
        ("Кошка", "utf-16-le"),
        ("Кошка", "utf-8-sig"),
    ],
)
def test_subtitles_are_decoded_and_a_detected_encoding_is_reported(project, text, encoding):
    columns, _ = read_sidecars(project.write_files({"a.vtt": format_vtt(text).encode(encoding)}), "a")
    assert columns["transcript"] == text
    assert json.loads(columns["sidecar_usage"])["encodings"] == ({} if "utf" in encoding else {"a.vtt": encoding})


def test_a_sidecar_above_a_limit_is_skipped_and_named(project):
    nested = '{"title": "A dog", "tags": ' + "[" * 5000 + "]" * 5000 + "}"
    contents = {"a.json": "[" * 500_000, "b.json": "[" + "0," * 4_000_001 + "0]", "c.vtt": "\n" * 500_001, "d.srt": ""}
    project.write_files(contents | {"e.json": nested} | {f"{name}.mp4": name for name in "abcde"})
    with open(project.videos / "d.srt", "wb") as file:
        file.truncate(200 << 20)
    labels, notes = project.run_labels()
    assert labels == {("e", "dog")}
    for expected in ("'a.json' (JSON nested too deeply)", "4,000,000 JSON values", "500,000 lines", "16 MiB"):
        assert expected in notes


def test_dot_titles_are_videos_and_system_files_are_not(project):
    videos = ["#cats/a", "...and more", ".38 Special", "@user/a"]
    skipped = ["._a b", ".trashed-1-a b", ".cache/a", "x/@eaDir/a.mp4/preview", "#recycle/a", "$RECYCLE.BIN/a", ".a"]
    project.write_files({f"{name}.mp4": "x" for name in videos + skipped})
    assert list(list_videos(str(project.videos)).videos) == videos


def test_files_that_differ_in_extension_are_all_used_and_keep_their_ids(project):
    def get_paths():
        return dict(project.run_catalog()["id", "path"].rows())

    project.write_files({"IMG_1.mp4": "small", "IMG_2.MOV": "larger", "IMG_2.mp4": "small", "IMG_1.MOV.txt": "A cat"})
    first = project.run_catalog()
    assert get_paths() == {"IMG_1": "IMG_1.mp4", "IMG_2": "IMG_2.MOV", "IMG_2.mp4": "IMG_2.mp4"}
    project.write_files({"IMG_1.MOV": "larger"})
    assert get_paths()["IMG_1.MOV"] == "IMG_1.MOV"
    assert project.run_catalog()["id", "place", "input"].head(3).equals(first["id", "place", "input"])
    assert project.run_labels()[0] == {("IMG_1.MOV", "cat")}
    (project.videos / "IMG_2.MOV").unlink()
    assert get_paths() == {"IMG_1": "IMG_1.mp4", "IMG_1.MOV": "IMG_1.MOV", "IMG_2.mp4": "IMG_2.mp4"}


def test_members_of_a_tar_that_differ_in_extension_are_all_used(project):
    paths = project.write_files({"a.mkv": "larger", "a.mp4": "small", "a.txt": "A cat"})
    with tarfile.open(shard := project.job.with_name("shard.tar"), "w") as archive:
        for path in paths:
            archive.add(path, path.rpartition("/")[2])
    assert project.run_labels(f"videos={shard}")[0] == {("a", "cat"), ("a.mp4", "cat")}


UNRELATED_IDS = ["one", "two", "three"]


@pytest.mark.parametrize(
    "ids",
    [
        ("cats/trip-Scene-001", "dogs/trip-Scene-002", "trip"),
        ("trip_part1", "trip_part2"),
        ("trip (Part 1)", "trip (Part 2)"),
        ("trip/scene_01", "trip/scene_02"),
        ("trip_0_10", "trip_10_20"),
        ("trip-00.00.10.000-00.00.20.000", "trip-00.00.50.000-00.01.20.000"),
        ("dQw4w9WgXcQ_000010_000020", "dQw4w9WgXcQ_000030_000040"),
        ("dQw4w9WgXcQ.0", "dQw4w9WgXcQ.1"),
        ("Trip - 001 Beach [dQw4w9WgXcQ]", "Trip - 002 Hill [dQw4w9WgXcQ]"),
        ("v_Diving_g01_c01", "v_Diving_g01_c02"),
        ("IMG_0001", "IMG_0001.mp4"),
    ],
)
def test_clips_of_one_video_have_one_source(ids):
    sources = get_source_ids(pl.Series([*ids, *UNRELATED_IDS])).to_list()
    assert len(set(sources[: len(ids)])) == 1 and sources[len(ids) :] == UNRELATED_IDS


@pytest.mark.parametrize(
    "ids",
    [
        ("cat_001", "cat_002"),
        ("cats/clip_001", "cats/clip_002"),
        ("a/video-Scene-001", "b/video-Scene-001"),
        ("Cats [Compilation]", "Dogs [Compilation]"),
        ("Skateboards_1", "Skateboards_2"),
        ("cat_01_02", "cat_01_03"),
        ("VID_20240501_100000", "VID_20240502_110000"),
        ("a/0001", "b/0001"),
        ("trip-Scene-001", "dQw4w9WgXcQ_000010_000020"),
    ],
)
def test_other_ids_are_their_own_source(ids):
    assert get_source_ids(pl.Series([*ids, *UNRELATED_IDS])).to_list() == [*ids, *UNRELATED_IDS]


@pytest.mark.parametrize(
    "build_document",
    [
        lambda group: {"author": {"name": f"user {group}"}},
        lambda group: {"snippet": {"channelId": f"UC{group}"}},
        lambda group: {"source_video": f"trip{group}.mp4"},
        lambda group: {"webpage_url": f"https://example.com/watch/{group}"},
    ],
)
def test_holdout_keeps_an_uploader_or_a_source_on_one_side(project, build_document):
    for index in range(40):
        project.write_files({f"{index}.mp4": str(index), f"{index}.json": build_document(index % 8)})
    project.run_catalog("holdout=0.5")
    project.write_files({"48.mp4": "48", "48.json": build_document(0)})  # the others now come from stored rows
    rows = project.run_catalog("holdout=0.5")
    assert 0 < rows["test"].sum() < len(rows)
    assert rows.select(pl.col("id").cast(int) % 8, "test").n_unique() == 8


def test_a_source_with_most_of_the_videos_is_not_tested_on(project):
    names = [f"trip-Scene-{index:03}" for index in range(20)] + [f"other{index}" for index in range(10)]
    project.write_files({f"{name}.mp4": name for name in names})
    rows = project.run_catalog("holdout=0.5")
    assert set(rows.filter("test")["id"].str.head(4)) == {"othe"}
    assert rows["group"].n_unique() == len(names)
