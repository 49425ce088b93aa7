"""Whole jobs with `urls`, against a local server."""

import json
import shutil
import subprocess
import threading
import time

import polars as pl
import pytest

import pipeline
from pipeline.config.loading import load_job
from pipeline.data.catalog.catalog import Catalog
from pipeline.errors import FailureRateError, InputError
from pipeline.stages.download import transfer
from pipeline.storage.artifact import read_frame
from pipeline.storage.output import Output
from tests.support import projects
from tests.support.projects import COLORS, export_table, get_computed_counts, get_stage_counts
from tests.support.video_server import Drop, Reply

JOB = """\
urls: urls.csv
allow_private_urls: true
download: {requests_per_second: 200}
concepts: [red, green, blue]
features:
  rgb: {encoder: "encoders.py:load_color_encoder", frames: 1, precision: float32}
  audio: false
  motion: false
  text: false
"""


def write_job(directory, rows, extra_settings=""):
    shutil.copy(projects.ROOT / "tests/support/encoders.py", directory)
    pl.DataFrame(rows).write_csv(directory / "urls.csv")
    (directory / "job.yaml").write_text(JOB + extra_settings)
    return directory / "job.yaml"


def serve_clips(server, clips):
    return [
        {"id": f"v{n:02d}", "url": server.add_route(f"/{n}.mp4", clip), "title": f"A {COLORS[n % 3]} wall"}
        for n, clip in enumerate(clips)
    ]


def load_catalog(job, *overrides):
    settings = load_job(job, overrides)
    return Catalog.load(Output(settings.output), settings)


def read_texts(job):
    frames = map(read_frame, load_catalog(job).texts.get_locations().values())
    return {row["id"]: row for frame in frames for row in frame.to_dicts()}


def list_downloads(directory):
    return sorted(directory.glob("out/downloads/videos/*/*.mp4"))


def test_one_run_gives_a_model_from_a_hostile_server_and_a_rerun_requests_nothing_it_has(server, clips, tmp_path):
    rows = serve_clips(server, clips)
    server.faults["/1.mp4"] = [Reply(429, {"Retry-After": 1})]
    server.faults["/2.mp4"] = [Reply(503)]
    server.faults["/3.mp4"] = [Drop(1500), Drop(700)]
    rows[4]["url"] = server.add_route("/short", Reply(302, {"Location": "/4.mp4"}))
    rows += [
        {"id": "dead", "url": f"{server.url}/dead.mp4", "title": "A red wall"},
        {"id": "busy", "url": server.add_route("/busy.mp4", clips[0], *[Reply(500)] * 4), "title": "A red wall"},
    ]
    job = write_job(tmp_path, rows, "truth: truth.csv\nholdout: 0.3\n")
    (tmp_path / "truth.csv").write_text("id,concept\n" + "".join(f"v{n:02d},{COLORS[n % 3]}\n" for n in range(36)))
    assert get_computed_counts(pipeline.status(job)) == {"download": 38}
    assert not server.connection_count and not (tmp_path / "out").exists()

    result = pipeline.run(job)
    assert get_stage_counts(result, "download") == (36, 0, 2)
    assert (result["failures"]["tried"], result["failures"]["failed"]) == (38, 2)
    assert result["metrics"]["map"] > 0.95 and (tmp_path / "out/model/model.json").exists()
    assert sorted(path.read_bytes() for path in list_downloads(tmp_path)) == sorted(clips)
    assert all(server.sent_bytes[f"/{n}.mp4"] == len(clip) for n, clip in enumerate(clips))
    server.pop_paths()
    assert export_table(job, "failures").rows() == [
        ("busy", "download", "HTTP 500 Internal Server Error"),
        ("dead", "download", "HTTP 404 Not Found"),
    ]
    status = pipeline.status(job)
    assert get_stage_counts(status, "download") == (1, 36, 1)
    assert 1 < status["bytes"] / (sum(map(len, clips)) / len(clips)) < 1.2  # a video, its features and its labels
    assert status["stored_bytes"] > sum(map(len, clips))
    assert pipeline.export(job, "dataset", tmp_path / "dataset.csv") > 30
    assert pipeline.search(job, "red")[0]["title"] == "A red wall"
    assert not server.pop_paths()

    assert get_stage_counts(pipeline.run(job), "download") == (1, 36, 1)
    assert server.pop_paths() == ["/busy.mp4"]
    pl.DataFrame(rows[::-1]).write_csv(tmp_path / "urls.csv")
    assert not get_computed_counts(pipeline.run(job)) and not server.pop_paths()
    server.add_route("/dead.mp4", clips[3])
    assert get_stage_counts(pipeline.run(job, retry_failed=True, until="download"), "download") == (1, 37, 0)
    assert server.pop_paths() == ["/dead.mp4"]


def test_a_kill_loses_no_finished_download_and_the_unfinished_one_is_continued(server, clips, tmp_path):
    job = write_job(tmp_path, serve_clips(server, clips[:6]))
    arguments = ["download.resolution=32"]
    release = threading.Event()
    server.add_route("/5.mp4", content := clips[5] + bytes(500_000), Drop(400_000, release))
    with subprocess.Popen([*projects.WEBLY, "run", job, *arguments]) as process:
        try:
            projects.wait_until(lambda: len(list_downloads(tmp_path)) == 5)
            projects.wait_until(lambda: any(path.stat().st_size for path in tmp_path.glob("out/**/*.part")))
        finally:
            process.kill()
            release.set()
    server.pop_paths()
    assert get_stage_counts(pipeline.run(job, *arguments, until="catalog"), "download") == (1, 5, 0)
    assert {request.path for request in server.requests} == {"/5.mp4"}
    assert server.requests[-1].headers["Range"] != "bytes=0-"
    assert content in [path.read_bytes() for path in list_downloads(tmp_path)]
    assert not list(tmp_path.glob("out/downloads/journal/*")) and not list(tmp_path.glob("out/downloads/partial/*"))


def test_a_page_gives_the_text_that_the_table_lacks(server, clips, tmp_path):
    server.add_route("/media.mp4", clips[0])
    server.add_route("/en.vtt", "WEBVTT\n\n00:00.000 --> 00:01.000\nlook at this wall\n")
    description = {
        "@context": "https://schema.org",
        "@type": "VideoObject",
        "name": "The page's title",
        "description": "Painted red",
        "contentUrl": f"{server.url}/other.mp4",
        "hasPart": [{"@type": "Clip", "name": "First coat", "startOffset": 0, "endOffset": 1}],
    }
    server.add_route("/other.mp4", clips[1])
    page = """<html><head><title>A home video</title><meta property="og:description" content="Filmed at home"></head>
        <video src="/media.mp4"><track kind="subtitles" srclang="en" src="/en.vtt"></video></html>"""
    linked_data_page = f"<html><script type='application/ld+json'>{json.dumps(description)}</script></html>"
    rows = [
        {"id": "a", "url": server.add_route("/a.html", page, Drop(600)), "title": "The table's title"},
        {"id": "b", "url": server.add_route("/b.html", linked_data_page)},
        {"id": "c", "url": server.add_route("/my_blue_wall.mp4", clips[2])},
    ]
    job = write_job(tmp_path, rows)
    pipeline.run(job, until="catalog")
    texts = read_texts(job)
    assert [texts[name]["title"] for name in "abc"] == ["The table's title", "The page's title", "my blue wall"]
    assert (texts["a"]["description"], texts["a"]["transcript"]) == ("Filmed at home", "look at this wall")
    assert texts["b"]["description"] == "Painted red|First coat"

    server.pop_paths()
    rows[0]["title"] = None
    rows[1]["title"] = "A new title"
    pl.DataFrame(rows).write_csv(tmp_path / "urls.csv")
    pipeline.run(job, until="catalog")
    texts = read_texts(job)
    assert texts["a"]["title"].startswith("A home video") and texts["b"]["title"] == "A new title"
    assert not server.pop_paths()


def test_urls_that_lead_to_one_video_share_its_download(server, clips, tmp_path):
    url = server.add_route("/wall.mp4", clips[0])
    page = server.add_route("/page.html", "<html><video src='/wall.mp4'></video></html>")
    broken_pages = [server.add_route(f"/{n}.html", "<html><video src='/gone.mp4'></video></html>") for n in range(2)]
    job = write_job(tmp_path, {"url": [url, page, url, *broken_pages]}, "max_failure_rate: 1\n")
    assert get_stage_counts(pipeline.run(job, until="catalog"), "download") == (2, 0, 2)
    assert len(list_downloads(tmp_path)) == 1 and sorted(read_texts(job)) == [page, url]
    assert server.pop_paths().count("/gone.mp4") == 1
    assert get_stage_counts(pipeline.run(job, until="catalog"), "download") == (0, 2, 2) and not server.pop_paths()
    assert load_catalog(job).resolve_ids(pl.Series([url, "wall", "wall.mp4"]))["place"].drop_nulls().len() == 3


def test_budget_and_limit_download_only_what_they_choose(server, clips, tmp_path):
    rows = serve_clips(server, clips)
    for row in rows[6:]:
        row["title"] = "My holiday"
    job = write_job(tmp_path, rows)
    assert get_stage_counts(pipeline.run(job, "budget=10", until="catalog"), "download") == (10, 0, 0)
    paths = server.pop_paths()
    assert len(paths) == 10 and {f"/{n}.mp4" for n in range(6)} < set(paths)
    assert load_catalog(job).count_videos() == 10 and load_catalog(job).sampling_weights == (1, 30 / 4)
    assert not get_computed_counts(pipeline.run(job, "budget=10", until="catalog")) and not server.pop_paths()

    output = f"output={tmp_path}/limited"
    job = write_job(tmp_path, rows, "splits: splits.csv\n")
    (tmp_path / "splits.csv").write_text("id,split\nv00,test\nv01,test\n")
    for limit, new_count in ((4, 4), (7, 3), (2, 0)):
        assert "matched no video" not in str(pipeline.run(job, f"limit={limit}", output, until="catalog")["notes"])
        assert len(server.pop_paths()) == new_count and load_catalog(job, output).count_videos() == limit


def test_clean_removes_only_unlisted_downloads_and_only_with_consent(server, clips, tmp_path):
    rows = serve_clips(server, clips[:9])
    job = write_job(tmp_path, rows)
    pipeline.run(job)
    pipeline.run(job, "limit=6")
    pipeline.clean(job, "limit=6", yes=True)
    assert len(list_downloads(tmp_path)) == 9
    pl.DataFrame(rows[1:]).write_csv(tmp_path / "urls.csv")
    pipeline.run(job)
    pipeline.clean(job)
    assert len(list_downloads(tmp_path)) == 9
    pipeline.clean(job, yes=True)
    assert sorted(path.read_bytes() for path in list_downloads(tmp_path)) == sorted(clips[1:9])

    server.pop_paths()
    list_downloads(tmp_path)[0].unlink()
    assert "download" not in get_computed_counts(pipeline.run(job, "keep_missing=true", until="catalog"))
    assert get_computed_counts(pipeline.run(job, until="download")) == {"download": 1}


def test_private_urls_are_refused_until_they_are_allowed(server, clips, tmp_path):
    job = write_job(tmp_path, serve_clips(server, clips[:3]))
    with pytest.raises(FailureRateError, match="No video could be downloaded.*allow_private_urls"):
        pipeline.run(job, "allow_private_urls=null")
    command = projects.run_webly("run", job, "allow_private_urls=null")
    assert command.returncode == 1 and "refused the private address" in command.stderr
    assert not server.connection_count
    assert export_table(job, "failures")["reason"].str.contains("private address 127.0.0.1").to_list() == [True] * 3
    assert get_stage_counts(pipeline.run(job, until="download"), "download") == (3, 0, 0)


def test_dead_links_count_toward_max_failure_rate(server, clips, tmp_path):
    rows = serve_clips(server, clips[:6])
    del server.routes["/0.mp4"], server.routes["/1.mp4"]
    job = write_job(tmp_path, rows)
    with pytest.raises(FailureRateError, match="2 of 6 videos failed, such as 'v00: HTTP 404"):
        pipeline.run(job, until="features")
    assert get_stage_counts(pipeline.run(job, until="features"), "download") == (0, 4, 2)


def test_credentials_are_sent_and_never_stored(server, clips, tmp_path):
    url = server.add_route("/0.mp4", clips[0])
    urls = [url.replace("://", "://me:hunter2@") + "?X-Amz-Date=1&token=hunter3", f"{server.url}/get?token=hunter4"]
    job = write_job(tmp_path, {"url": urls})
    result = pipeline.run(job, until="catalog")
    assert "Authorization" in next(request for request in server.requests if request.path == "/0.mp4").headers
    assert list(read_texts(job)) == [url] and "hunter" not in json.dumps(result)
    for path in filter(lambda path: path.is_file(), (tmp_path / "out").rglob("*")):
        content = str(pl.read_parquet(path).rows()).encode() if path.suffix == ".parquet" else path.read_bytes()
        assert b"hunter" not in content, path
    server.pop_paths()
    write_job(tmp_path, {"url": [f"{url}?X-Amz-Date=2&token=renewed"]})
    assert not get_computed_counts(pipeline.run(job, until="download")) and not server.pop_paths()


def test_downloads_go_to_an_s3_output(server, clips, tmp_path, s3):
    job = write_job(tmp_path, serve_clips(server, clips[:3]), f"output: {s3.uri('out')}\n")
    assert get_computed_counts(pipeline.run(job, until="features"))["features.rgb"] == 3
    assert sorted(s3.read(key) for key in s3.keys("out/downloads/") if key.endswith(".mp4")) == sorted(clips[:3])
    server.pop_paths()
    assert not get_computed_counts(pipeline.run(job, until="features")) and not server.pop_paths()


def test_ray_workers_share_one_schedule_for_a_host(server, clips, tmp_path, cluster, monkeypatch):
    monkeypatch.setattr(transfer, "MAX_IN_PROCESS_URLS", 0)
    monkeypatch.setattr(transfer, "_BATCH_SIZE", 12)
    job = write_job(tmp_path, serve_clips(server, clips))
    start = time.monotonic()
    result = pipeline.run(job, "download.requests_per_second=8", "download.resolution=32", until="download")
    assert get_stage_counts(result, "download") == (36, 0, 0) and len(list_downloads(tmp_path)) == 36
    times = sorted(request.time - start for request in server.requests)
    assert len(times) == 36 and min(later - earlier for earlier, later in zip(times, times[24:], strict=False)) > 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["urls=null", "videos={server}/0.mp4"], "set `urls: FILE`"),
        (["urls=null", "videos={directory}/urls.csv"], "is a list of URLs.*`urls`"),
        (["urls={server}/0.mp4"], "Write the URLs in a file"),
        (["urls={directory}/absent.txt"], "absent.txt"),
        (["columns.title=titel"], "no column 'titel' in urls. Did you mean 'title'"),
    ],
)
def test_invalid_settings_are_rejected_before_any_request(server, clips, tmp_path, overrides, message):
    job = write_job(tmp_path, serve_clips(server, clips[:3]))
    with pytest.raises(InputError, match=message):
        pipeline.run(job, *(override.format(server=server.url, directory=tmp_path) for override in overrides))
    assert not server.connection_count
