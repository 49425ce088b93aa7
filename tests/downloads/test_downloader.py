"""The download worker, against servers on loopback. No test resolves or connects to any other address."""

import email.utils
import itertools
import random
import time

import pytest

from pipeline.readers.urls import coordinator, http_client
from pipeline.readers.urls.addresses import is_public_address
from pipeline.readers.urls.coordinator import Coordinator, parse_retry_after
from pipeline.readers.urls.store import FAILED, OK, RETRY, DownloadStore
from pipeline.readers.urls.worker import DownloadRequest, DownloadWorker
from tests.support.video_server import Drop, Reply


@pytest.fixture
def download(tmp_path, monkeypatch):
    """Return a function from URLs to their records."""
    monkeypatch.setattr(http_client, "_FIRST_BACKOFF_SECONDS", 0.01)

    def download_urls(*urls, policy=None, resolution=32, max_bytes=1e6, rate=500):
        worker = DownloadWorker(DownloadStore(str(tmp_path)), Coordinator(rate), policy, resolution, max_bytes)
        records = worker([DownloadRequest(url, index, "") for index, url in enumerate(urls)])
        return sorted(records, key=lambda record: record.url_key)

    return download_urls


def allow_first_server(address):
    return address == "127.0.0.1"


def read_download(directory, record, suffix=".mp4"):
    return next(directory.glob(f"downloads/videos/*/{record.video_key}{suffix}")).read_bytes()


def build_playlist(*segments, header=""):
    entries = "".join(f"#EXTINF:1,\n{segment}\n" for segment in segments)
    return f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n{header}\n{entries}#EXT-X-ENDLIST\n"


@pytest.mark.parametrize(
    ("addresses", "is_public"),
    [
        ("93.184.216.34 172.32.0.1 2606:4700::1 ::ffff:93.184.216.34 64:ff9b::5db8:d822", True),
        ("127.0.0.1 127.9.9.9 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.169.254 100.64.0.1", False),
        ("168.63.129.16 192.0.0.192 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255", False),
        (":: ::1 fe80::1%eth0 fd00:ec2::254 fec0::1 ff0e::1 2001:db8::1", False),
        ("::ffff:127.0.0.1 ::10.0.0.1 64:ff9b::a9fe:a9fe 64:ff9b:1::1 2002:7f00:1:: 2001::1", False),
    ],
)
def test_only_global_unicast_addresses_are_public(addresses, is_public):
    assert [address for address in addresses.split() if is_public_address(address) != is_public] == []


def test_every_spelling_of_loopback_and_every_other_scheme_is_refused(download, server, clips, tmp_path, monkeypatch):
    server.add_route("/a.mp4", clips[0])
    monkeypatch.setenv("http_proxy", server.url)
    hosts = ("127.0.0.1", "localhost", "127.1", "2130706433", "0x7f.0.0.1", "[::ffff:127.0.0.1]")
    records = download(*(f"http://{host}:{server.server_port}/a.mp4" for host in hosts), policy=is_public_address)
    assert all(record.status == FAILED and "private address" in record.reason for record in records)
    (tmp_path / "a.mp4").write_bytes(clips[0])
    records = download((tmp_path / "a.mp4").as_uri(), server.url.replace("http", "ftp"), str(tmp_path / "a.mp4"))
    assert all(record.status == FAILED and "http://" in record.reason for record in records)
    assert not server.connection_count


def test_the_policy_applies_to_every_request_for_a_video(download, server, other_server, clips, tmp_path):
    private_url = other_server.add_route("/a.mp4", clips[0])
    server.add_route("/a.mp4", clips[0])
    variant = f"#EXTM3U\n#EXT-X-STREAM-INF:BANDWIDTH=1\n{other_server.url}/a.m3u8\n"
    key = f'#EXT-X-KEY:METHOD=AES-128,URI="{other_server.url}/key"'
    track = f"<html><video src='/a.mp4'><track kind='subtitles' src='{other_server.url}/a.vtt'></video></html>"
    *refused, without_subtitles, local_file = download(
        server.add_route("/redirect", Reply(302, {"Location": private_url})),
        server.add_route("/embed.html", f"<html><video src='{private_url}'></video></html>"),
        server.add_route("/variant.m3u8", variant),
        server.add_route("/fragment.m3u8", build_playlist(private_url)),
        server.add_route("/key.m3u8", build_playlist("/a.mp4", header=key)),
        server.add_route("/track.html", track),
        server.add_route("/file", Reply(302, {"Location": (tmp_path / "a.mp4").as_uri()})),
        policy=allow_first_server,
    )
    assert [record.status for record in refused] == [FAILED] * 5
    assert all("private address 127.0.0.2" in record.reason for record in (*refused, without_subtitles))
    assert read_download(tmp_path, without_subtitles) == clips[0] and "http://" in local_file.reason
    assert not other_server.connection_count


def test_the_address_is_checked_again_when_the_socket_is_opened(download, server, clips):
    answers = iter([True])  # as if the name resolved to another address the second time
    (record,) = download(server.add_route("/a.mp4", clips[0]), policy=lambda address: next(answers, False))
    assert "private address" in record.reason and not server.connection_count


def test_no_stream_is_passed_to_ffmpeg(download, server, tmp_path, monkeypatch):
    (tmp_path / "ffmpeg").write_text(f'#!/bin/sh\necho "ffmpeg version 7.0"\necho "$@" >> {tmp_path}/calls\n')
    (tmp_path / "ffmpeg").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    playlist = build_playlist("/a.ts", header='#EXT-X-KEY:METHOD=SAMPLE-AES,URI="/key"')
    (record,) = download(server.add_route("/a.m3u8", playlist))
    assert record.status == FAILED and "external downloader" in record.reason
    assert not (tmp_path / "calls").exists() or "m3u8" not in (tmp_path / "calls").read_text()


def test_a_proxy_is_used_only_without_a_policy(download, server, other_server, clips, monkeypatch):
    url = server.add_route("/a.mp4", clips[0])
    other_server.add_route(url, clips[0])
    monkeypatch.setenv("http_proxy", other_server.url)
    assert download(url, policy=allow_first_server)[0].status == OK and not other_server.connection_count
    assert download(url)[0].status == OK and other_server.pop_paths() == [url]


def test_a_redirect_keeps_cookies_and_drops_credentials_for_another_host(download, server, other_server, clips):
    server.add_route("/b", Reply(307, {"Location": other_server.add_route("/a.mp4", clips[0])}))
    url = server.add_route("/a", Reply(302, {"Location": "/b", "Set-Cookie": "session=1"}))
    assert download(url.replace("://", "://me:secret@"))[0].status == OK
    assert server.requests[1].headers["Cookie"] == "session=1"
    assert not {"Authorization", "Cookie"} & other_server.requests[0].headers.keys()


@pytest.mark.parametrize(("resolution", "height"), [(224, 240), (256, 360), (2000, 720)])
def test_the_smallest_sufficient_variant_is_downloaded(download, server, tmp_path, resolution, height):
    variants = ['#EXTM3U\n#EXT-X-MEDIA:TYPE=AUDIO,GROUP-ID="a",NAME="a",URI="/audio.m3u8"']
    for name in (144, 720, 360, 240, "audio"):
        server.add_route(f"/{name}.m3u8", build_playlist(f"/{name}-0.ts", f"/{name}-1.ts"))
        server.add_route(f"/{name}-0.ts", f"{name} first ")
        server.add_route(f"/{name}-1.ts", f"{name} second", Drop(3))
        if name != "audio":
            attributes = f'BANDWIDTH={name}000,RESOLUTION={2 * name}x{name},CODECS="avc1.42e01e,mp4a.40.2",AUDIO="a"'
            variants.append(f"#EXT-X-STREAM-INF:{attributes}\n/{name}.m3u8")
    (record,) = download(server.add_route("/master.m3u8", "\n".join(variants)), resolution=resolution)
    assert read_download(tmp_path, record).decode() == f"{height} first {height} second"
    assert read_download(tmp_path, record, ".m4a") == b"audio first audio second"
    assert {path[1:-5] for path in server.pop_paths() if path.endswith(".ts")} == {str(height), "audio"}


def test_playlists_loops_and_large_files_fail(download, server, clips, tmp_path):
    items = "".join(f"<item><link>{server.url}/{n}.mp4</link></item>" for n in range(500))
    loop = '<html><meta http-equiv="refresh" content="0;url=/{}.html"></html>'
    server.add_route("/pong.html", loop.format("ping"))
    server.add_route("/part.ts", bytes(400_000))
    records = download(
        server.add_route("/feed.xml", f"<rss><channel><title>a</title>{items}</channel></rss>"),
        server.add_route("/loop", Reply(302, {"Location": "/loop"})),
        server.add_route("/ping.html", loop.format("pong")),
        server.add_route("/large.mp4", bytes(1_000_001)),
        server.add_route("/large.m3u8", build_playlist(*["/part.ts"] * 50)),
        server.add_route("/empty.html", "<html>Nothing here</html>"),
    )
    expected = ("playlist", "10 redirects", "too many requests", "max_megabytes (1)", "max_megabytes (1)", "no video")
    for record, text in zip(records, expected, strict=True):
        assert record.status == FAILED and text in record.reason
    paths = server.pop_paths()
    assert "/0.mp4" not in paths and paths.count("/part.ts") == 3
    assert not list(tmp_path.glob("downloads/partial/*")) and not list(tmp_path.glob("downloads/videos/*"))


@pytest.mark.parametrize("is_date", [False, True])
def test_retry_after_pauses_the_host(download, server, clips, is_date):
    retry_after = email.utils.formatdate(time.time() + 3, usegmt=True) if is_date else 1
    earliest_time = email.utils.parsedate_to_datetime(retry_after).timestamp() if is_date else time.time() + 1
    (record,) = download(server.add_route("/a.mp4", clips[0], Reply(503, {"Retry-After": retry_after})))
    first, second = server.requests
    assert record.status == OK and second.time - time.monotonic() + time.time() >= earliest_time - 0.01
    assert is_date or second.time - first.time >= 1


def test_a_long_retry_after_and_a_closed_port_are_left_for_the_next_run(download, server, other_server, clips):
    other_server.shutdown()
    other_server.server_close()
    records = download(server.add_route("/a.mp4", clips[0], Reply(429, {"Retry-After": 86400})), other_server.url)
    assert [record.status for record in records] == [RETRY, RETRY] and len(server.requests) == 1
    assert "Retry-After of 86400 s" in records[0].reason and records[1].reason.endswith("Connection refused")


def test_a_server_that_keeps_dropping_is_resumed_in_the_next_run(download, server, clips, tmp_path):
    url = server.add_route("/a.mp4", clips[0], Drop(0), *[Drop(10)] * 25)
    assert download(url)[0].status == RETRY
    assert read_download(tmp_path, download(url)[0]) == clips[0]
    assert int(server.requests[-1].headers["Range"].strip("bytes=-")) == 240


def test_retry_after_is_parsed():
    values = ("120", "Thu, 01 Jan 1970 00:01:40 GMT", "Thu Jan  1 00:00:01 1970", "-5", "soon", "nan", None)
    assert [parse_retry_after(value, now=40) for value in values] == [120, 60, 0, 0, None, None, None]


@pytest.mark.parametrize("seed", range(5))
def test_turns_keep_their_interval_and_avoid_pauses(monkeypatch, seed):
    generator = random.Random(seed)
    clock = type("Clock", (), {"now": 0.0, "monotonic": lambda self: self.now})()
    monkeypatch.setattr(coordinator, "time", clock)
    schedule = Coordinator(requests_per_second=4)
    turns = {"a": [], "b": []}
    pause_ends = dict.fromkeys(turns, 0.0)
    for _ in range(300):
        clock.now += generator.expovariate(5)
        host = generator.choice("ab")
        if generator.random() < 0.05:
            schedule.pause_host(host, seconds := generator.uniform(0, 5))
            pause_ends[host] = max(pause_ends[host], clock.now + seconds)
        assert schedule.is_paused(host) == (clock.now < pause_ends[host])
        turns[host].append(clock.now + schedule.reserve_request(host))
        assert turns[host][-1] >= pause_ends[host] - 1e-9
        schedule.record_success(host)
    assert all(
        later - earlier >= 0.25 - 1e-9 for times in turns.values() for earlier, later in itertools.pairwise(times)
    )


def test_a_host_that_keeps_failing_gets_no_more_requests():
    schedule = Coordinator(requests_per_second=1000)
    for _ in range(20):
        assert schedule.reserve_request("a") is not None
        schedule.record_failure("a")
    schedule.pause_host("b", 86400)
    assert schedule.reserve_request("a") is None and 59 < schedule.reserve_request("b") <= 60
    assert schedule.reserve_request("c") == 0
