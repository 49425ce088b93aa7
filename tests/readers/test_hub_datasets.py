"""Jobs that read `hf://datasets`, from a mock hub."""

import io
import json
import shutil
import tarfile

import polars as pl
import pytest
from huggingface_hub import constants

import pipeline
from pipeline.errors import InputError, WeblyError
from pipeline.storage import files
from pipeline.storage.hub.snapshots import expire_revisions
from tests.support import projects
from tests.support.mock_hub import TOKEN, MockHub
from tests.support.projects import COLORS, export_table, get_computed_counts, get_stage_counts

URI = "hf://datasets/owner/test-walls"
JOB = """\
concepts: [red, green, blue]
features:
  rgb: {encoder: "encoders.py:load_color_encoder", frames: 1, precision: float32}
  audio: false
  motion: false
  text: false
"""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = MockHub()
    settings = {
        "ENDPOINT": server.endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_ASSETS_CACHE": str(tmp_path / "assets"),
        "HF_TOKEN_PATH": str(tmp_path / "token"),
        "HF_HUB_OFFLINE": False,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """Return the content of 13 clips. Clip N has the color N % 3."""
    paths = [tmp_path_factory.mktemp("clip") / "clip.mp4" for _ in range(13)]
    for number, path in enumerate(paths):
        projects.write_clip(path, number % 3, number, sound=False)
    return [path.read_bytes() for path in paths]


@pytest.fixture
def job(tmp_path):
    shutil.copy(projects.ROOT / "tests/support/encoders.py", tmp_path)
    (tmp_path / "job.yaml").write_text(f"videos: {URI}\n{JOB}")
    return tmp_path / "job.yaml"


def build_videofolder(clips):
    """Return the files of two splits, which use the same file names for different clips."""
    contents = {"README.md": b"A data set"}
    contents |= {f"train/{number} é%.mp4": clips[number] for number in range(9)}
    contents |= {f"test/{number} é%.mp4": clips[10 + number] for number in range(3)}
    rows = [f"{number},{number} é%.mp4,A {COLORS[number % 3]} wall\n" for number in range(9)]
    contents["train/metadata.csv"] = "".join(["id,file_name,caption\n", *rows]).encode()
    records = [{"file_name": f"{number} é%.mp4", "caption": f"So {COLORS[(number + 1) % 3]}"} for number in range(3)]
    contents["test/metadata.jsonl"] = "\n".join(map(json.dumps, records)).encode()
    return contents


def build_tar(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return buffer.getvalue()


def test_a_videofolder_gives_a_model_and_a_rerun_downloads_only_changes(hub, job, clips):
    contents = build_videofolder(clips)
    hub.commit_files("owner/test-walls", contents)
    pipeline.run(job)
    assert hub.pop_downloads() == sorted(contents.keys() - {"README.md"})
    rows = export_table(job, "features")
    assert rows.filter(split="test")["id", "title", "path"].row(0) == ("test/0 é%", "So green", "test/0 é%.mp4")
    assert rows.filter(id="train/0 é%")["title", "split"].row(0) == ("A red wall", "train")
    best = export_table(job, "scores").sort("score").unique("id", keep="last").sort("id")
    assert best["concept"].to_list() == ["green", "blue", "red"]

    hub.actions.clear()
    assert not get_computed_counts(pipeline.run(job)) and hub.actions == ["revision"]

    changes = {"train/0 é%.mp4": clips[9], "test/metadata.jsonl": b'{"file_name": "0 \\u00e9%.mp4", "title": "New"}'}
    hub.commit_files("owner/test-walls", contents | changes)
    assert get_stage_counts(pipeline.run(job), "features.rgb") == (1, 11, 0)
    assert hub.pop_downloads() == sorted(changes)
    assert export_table(job, "features").filter(id="test/0 é%")["title"].item() == "New"
    assert pipeline.export(job, "dataset", job.parent / "clips") >= 9 and not hub.pop_downloads()


def test_a_revision_a_glob_and_a_limit_select_what_is_downloaded(hub, job, clips):
    contents = {f"{name}/{number}.mp4": clips[number] for name in ("a", "b") for number in range(6)}
    rows = [f"{path},Wall {path[0]} number {path[2]}\n" for path in contents]
    contents["metadata.csv"] = "".join(["file_name,title\n", *rows]).encode()
    hub.commit_files("owner/test-walls", contents, reference="refs/pr/1")
    overrides = [f"videos={URI}@refs/pr/1/b/[0-4].mp4", "limit=2"]
    pipeline.run(job, *overrides, until="features")
    rows = export_table(job, "features", *overrides)
    assert rows["title"].to_list() == [f"Wall b number {video_id}" for video_id in rows["id"]]
    assert hub.pop_downloads() == [*(f"b/{video_id}.mp4" for video_id in rows["id"]), "metadata.csv"]
    assert len(rows) == 2


def test_tar_shards_with_sidecars_and_a_metadata_table_from_another_data_set(hub, job, clips):
    def build_shard(numbers):
        members = {f"{number}.mp4": clips[number] for number in numbers}
        return build_tar(members | {f"{number}.txt": f"A {COLORS[number % 3]} wall".encode() for number in numbers})

    contents = {"data/train-0.tar": build_shard(range(6)), "data/test-0.tar": build_shard([6, 7])}
    hub.commit_files("owner/test-walls", contents)
    pipeline.run(job, until="features")
    rows = export_table(job, "features")
    assert rows.filter(split="test")["title", "path"].rows() == [
        ("A red wall", "data/test-0.tar/6.mp4"),
        ("A green wall", "data/test-0.tar/7.mp4"),
    ]
    assert hub.pop_downloads() == sorted(contents)

    hub.commit_files("other/titles", {"titles.csv": b"id,title\nclips/6.mp4,Another title\n"})
    overrides = ["metadata=hf://datasets/other/titles/titles.csv", "columns.split=false"]
    assert get_stage_counts(pipeline.run(job, *overrides, until="features"), "features.rgb") == (0, 8, 0)
    rows = export_table(job, "features", *overrides)
    assert rows.filter(id="6")["title", "split"].row(0) == ("Another title", "train")
    assert hub.pop_downloads() == ["titles.csv"]


def test_a_failed_download_is_retried_by_the_next_run(hub, job, clips):
    hub.commit_files("owner/test-walls", {f"red {number}.mp4": clips[number] for number in range(5)})
    hub.broken_paths = {"red 3.mp4"}
    assert get_stage_counts(pipeline.run(job, until="features"), "features.rgb")[2] == 1
    assert "HTTP 404" in export_table(job, "failures")["reason"].item()
    hub.broken_paths.clear()
    assert get_stage_counts(pipeline.run(job, until="features"), "features.rgb") == (1, 4, 0)


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("hf://datasets/owner/missing", "'owner/missing' does not exist or is private.*HF_TOKEN"),
        ("hf://datasets/owner/private", "'owner/private' does not exist or is private.*HF_TOKEN"),
        ("hf://datasets/owner/gated", "is gated. Request access at http://.*/datasets/owner/gated,"),
        ("hf://datasets/owner/public@v9", "has no branch, tag or commit 'v9'"),
        ("hf://datasets/owner/public/clips", "no videos"),
        ("hf://datasets/owner", "expected hf://datasets/OWNER/NAME"),
        ("hf://owner/public", "expected hf://datasets/OWNER/NAME"),
    ],
)
def test_an_unusable_data_set_is_an_input_error(hub, job, location, message):
    for access in ("public", "private", "gated"):
        hub.commit_files(f"owner/{access}", {"a.mp4": b"video"}, access=access)
    with pytest.raises(InputError, match=message):
        pipeline.run(job, f"videos={location}")
    with pytest.raises(InputError, match=message):
        pipeline.init(location, job=job.with_name("new.yaml"))


def test_a_token_opens_a_data_set_and_its_cache_works_offline(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    for access in ("private", "gated"):
        hub.commit_files(f"owner/{access}", {"a.txt": b"first", "b.txt": b"second"}, access=access)
        assert files.read(f"hf://datasets/owner/{access}/a.txt") == b"first"
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(WeblyError, match="is gated"):
        files.read("hf://datasets/owner/gated/b.txt")
    with pytest.raises(InputError, match="read-only"):
        files.write("hf://datasets/owner/gated/c.txt", b"")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.actions.clear()
    expire_revisions()
    assert files.read("hf://datasets/owner/private/a.txt") == b"first" and not hub.actions


def test_init_counts_a_data_sets_videos_and_downloads_only_its_tables(hub, tmp_path, clips):
    hub.commit_files("owner/test-walls", build_videofolder(clips))
    result = pipeline.init(URI, job=tmp_path / "job.yaml")
    assert (result["videos"], result["tables"]) == (12, 2) and f'videos: "{URI}"' in (tmp_path / "job.yaml").read_text()
    assert any("'caption' as title" in note for note in result["notes"])
    assert hub.pop_downloads() == ["test/metadata.jsonl", "train/metadata.csv"]


def test_an_exported_data_set_can_be_read_from_the_hub(hub, job, clips):
    hub.commit_files("owner/test-walls", build_videofolder(clips))
    pipeline.run(job)
    directory = job.parent / "clips"
    pipeline.export(job, "dataset", directory)
    paths = [path for path in directory.rglob("*") if path.is_file()]
    hub.commit_files("owner/export", {str(path.relative_to(directory)): path.read_bytes() for path in paths})
    overrides = ["videos=hf://datasets/owner/export", f"output={job.parent / 'second'}"]
    pipeline.run(job, *overrides, until="features")
    expected = pl.read_parquet(directory / "*/metadata.parquet")["title", "split"]
    assert sorted(export_table(job, "features", *overrides)["title", "split"].rows()) == sorted(expected.rows())
