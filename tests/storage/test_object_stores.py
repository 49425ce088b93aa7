"""S3 and GCS against local servers, behind a proxy that injects faults."""

import builtins
import contextlib
import io
import os
import socket
import subprocess
import sys
import types
from urllib.parse import parse_qs, urlsplit

import polars as pl
import pytest

import pipeline
from pipeline.storage import artifact, files, updates
from pipeline.storage import s3 as s3_module
from pipeline.storage.objects import WriteConflictError
from tests.support import projects
from tests.support.http_proxy import run_proxy

ROUND_TRIP = """
import sys
from pipeline.storage import files
uri = sys.argv[1]
files.write(files.join(uri, "a.mp4"), b"content")
assert list(files.scan_location(uri, recursive=True).files) == list(files.list_files(uri)) == ["a.mp4"]
assert files.read(files.join(uri, "a.mp4")) == b"content"
"""


def get_address(uri):
    return parse_qs(urlsplit(uri).query)["endpoint_override"][0]


@contextlib.contextmanager
def open_store(direct_uri):
    """Yield `uri`, which leads through `proxy`, and `direct_uri`."""
    with run_proxy(get_address(direct_uri)) as proxy:
        uri = direct_uri.replace(f"={get_address(direct_uri)}", f"={proxy.address}")
        yield types.SimpleNamespace(uri=uri, direct_uri=direct_uri, proxy=proxy)


def check_generation(store, request):
    """Return 412 if the `ifGenerationMatch` of a request, which the GCS emulator ignores, does not hold."""
    query = parse_qs(urlsplit(request.path).query)
    if request.method != "PUT" or "ifGenerationMatch" not in query:
        return None
    version = files.get_version(files.join(store.direct_uri, "reviewed.csv"))
    return None if query["ifGenerationMatch"] == [version.tag if version else "0"] else 412


@pytest.fixture(params=["s3", "gcs"])
def store(request):
    server = request.getfixturevalue(request.param)
    with open_store(server.uri("out") if request.param == "s3" else server) as opened:
        yield opened


@pytest.mark.parametrize("has_object", [False, True])
def test_an_interrupted_upload_commits_nothing(store, tmp_path, monkeypatch, has_object):
    location = files.join(store.direct_uri, "clip.mp4")
    if has_object:
        files.write(location, b"earlier")
    temp_file = tmp_path / "draft"
    temp_file.write_bytes(bytes(1 << 20))

    class InterruptedFile(io.FileIO):
        def read(self, size=-1):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        open_file = builtins.open
        patch.setattr(
            builtins,
            "open",
            lambda path, *arguments, **options: (
                InterruptedFile(path) if path == str(temp_file) else open_file(path, *arguments, **options)
            ),
        )
        files.commit_file(str(temp_file), location)
    assert files.list_files(store.direct_uri).keys() == ({"clip.mp4"} if has_object else set())
    assert updates.read_or_empty(location) == (b"earlier" if has_object else b"")


@pytest.mark.parametrize("content", [b"", b"x" * (9 << 20)], ids=["empty", "large"])
def test_an_upload_is_retried_from_the_start(store, content):
    failures = [503]
    store.proxy.intercept = lambda request: failures.pop() if request.method == "PUT" and failures else None
    files.write(files.join(store.uri, "a b%?.bin"), content)
    assert not failures and files.read(files.join(store.direct_uri, "a b%?.bin")) == content


def test_a_large_file_is_uploaded_to_s3_in_parts(s3, monkeypatch):
    monkeypatch.setattr(s3_module, "_MULTIPART_THRESHOLD", 1)
    content = os.urandom(9 << 20)
    files.write(s3.uri("large"), content)
    assert s3.read("large") == content


def test_a_listing_retries_a_503_and_reports_a_403(store):
    files.write(files.join(store.direct_uri, "a.mp4"), b"content")
    failures = [503, 429]
    store.proxy.intercept = lambda request: failures.pop() if failures else None
    assert list(files.scan_location(store.uri, recursive=True).files) == ["a.mp4"]
    store.proxy.intercept = lambda request: 403
    with pytest.raises(OSError, match="could not be listed.*403"):
        files.scan_location(store.uri, recursive=True)


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY"])
def test_reads_writes_and_listings_use_the_proxy(store, variable):
    """The client is another process, since pyarrow holds the GIL while it reads from GCS."""
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment[variable] = f"http://{store.proxy.address}"
    with socket.socket() as unreachable:
        unreachable.bind(("127.0.0.1", 0))
        uri = store.uri.replace(store.proxy.address, f"127.0.0.1:{unreachable.getsockname()[1]}")
        command = [sys.executable, "-c", ROUND_TRIP, uri.replace("&region=us-east-1", "")]
        subprocess.run(command, env=environment, check=True, timeout=60)


def test_no_proxy_exempts_an_endpoint(store, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://{store.proxy.address}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    files.write(files.join(store.direct_uri, "a"), b"content")
    assert files.read(files.join(store.direct_uri, "a")) == b"content" and not store.proxy.requests


def test_shards_are_not_downloaded_where_listings_have_milliseconds(s3, tmp_path):
    with open_store(s3.uri("out")) as store:
        store.proxy.rewrite = lambda request, body: body.replace(b".000Z</LastModified>", b".789Z</LastModified>")
        written = artifact.Artifact(store.uri, artifact.ManifestEntry)
        written.put_entry("0", artifact.write_frame(store.uri, "0", pl.DataFrame({"id": ["a"]})))
        written.save()
        store.proxy.requests.clear()
        assert artifact.Artifact(store.uri, artifact.ManifestEntry).entries == written.entries
        assert not [request.path for request in store.proxy.requests if ".parquet" in request.path]
        assert all(
            files.stat(files.join(store.uri, name)) == stat for name, stat in files.list_files(store.uri).items()
        )


def test_a_key_with_an_empty_segment_is_read_from_the_store(store, tmp_path):
    local_file = tmp_path / "clip.mp4"
    local_file.write_bytes(b"local")
    for path in (str(local_file), "a//b.mp4", "https://host/c.mp4"):
        location = files.join(store.direct_uri, path)
        files.write(location, b"remote")
        assert path in files.scan_location(store.direct_uri, recursive=True).files
        assert files.read(location) == b"remote" and files.stat(location).size == 6
        assert files.open_file(location).read_at(2, 3) == b"ot"
    assert local_file.read_bytes() == b"local"
    assert files.is_directory(files.join(store.direct_uri, str(tmp_path)))
    assert list(files.list_files(files.join(store.direct_uri, str(tmp_path)))) == ["clip.mp4"]
    assert files.stat(files.join(store.direct_uri, "a//absent")) is None


def test_videos_whose_keys_have_empty_segments_get_features(tmp_path, s3):
    job = projects.create_video_project(tmp_path, 3)
    for path in (tmp_path / "videos").iterdir():
        files.write(files.join(s3.uri("videos"), f"/nowhere//{path.name}"), path.read_bytes())
    overrides = [f"videos={s3.uri('videos')}", "splits=", "truth=", "features.text=false", "features.audio=false"]
    assert projects.get_stage_counts(pipeline.run(job, *overrides, until="features"), "features.rgb") == (3, 0, 0)


@pytest.mark.parametrize("original", [None, b"first\n"])
def test_an_update_keeps_a_write_that_arrives_just_before_it(store, original):
    direct_location = files.join(store.direct_uri, "reviewed.csv")
    if original:
        files.write(direct_location, original)
    concurrent_lines = [b"concurrent\n"]

    def write_before_upload(request):
        if request.method == "PUT" and concurrent_lines:
            files.write(direct_location, (original or b"") + concurrent_lines.pop())
        return check_generation(store, request)

    def append_line():
        old = updates.read_or_empty(direct_location)
        updates.update_file(files.join(store.uri, "reviewed.csv"), old, old + b"ours\n")

    store.proxy.intercept = write_before_upload
    updates.retry_on_conflict(append_line)
    assert files.read(direct_location) == (original or b"") + b"concurrent\nours\n"
    with pytest.raises(WriteConflictError):
        updates.update_file(direct_location, b"stale", b"stale, and more")
