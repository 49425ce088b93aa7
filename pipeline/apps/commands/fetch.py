"""Downloads a release of YouTube-8M by its official download plan, and looks up the videos' YouTube ids."""

import functools
import hashlib
import http.client
import json
import logging
import os
import re
import shlex
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import polars as pl

from pipeline.errors import InputError, WeblyError, format_count
from pipeline.progress import show_progress
from pipeline.readers.features import youtube8m
from pipeline.readers.tables import table_io
from pipeline.storage import files
from pipeline.storage.credentials import check_no_credentials

_VERSIONS = {2017: 1, 2018: 2}  # by release
_SPLITS = ("train", "validate", "test")
_YOUTUBE_ID = r"[\w-]{11}"
# The status of a lookup. The official server answers 403 for a deleted video, but so does a proxy or a rate limiter.
_RESOLVED, _MISSING, _DENIED = "found", "missing", "denied"
_ID_COLUMNS = ("id", "youtube_id", "status")
_MIN_BLOCKED_LOOKUPS = 20  # this many denials without one success mean that the client is blocked
_MAX_ATTEMPTS = 4

_Lookup = tuple[str | None, str]  # the YouTube id and the status
_log = logging.getLogger(__name__)


class _AccessDeniedError(WeblyError):
    """The server answered 403."""


def _request_url[Result](url: str, read_response: Callable[[Any], Result]) -> Result | None:
    """Return None after a 404, and raise _AccessDeniedError after a 403. Other failures are retried."""
    for attempt in range(_MAX_ATTEMPTS):
        time.sleep(attempt**2 / 2)
        try:
            with urllib.request.urlopen(url, timeout=60) as response:
                return read_response(response)
        except (OSError, ValueError, http.client.HTTPException) as error:
            status_code = error.code if isinstance(error, urllib.error.HTTPError) else None
            if status_code == 404:
                return None
            if status_code == 403:
                raise _AccessDeniedError(f"Access to {url} was denied (HTTP 403).") from error
            cause = error
    raise WeblyError(f"{url} could not be downloaded: {cause}. Run the command again to resume.")


def _compute_md5(source: Any, copy_to: Any = None) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    while chunk := source.read(1 << 22):
        digest.update(chunk)
        if copy_to:
            copy_to.write(chunk)
    return digest.hexdigest()


def _download_file(url: str, location: str, expected_md5: str) -> bool:
    """Return whether a download was needed. The file is published only if its checksum matches."""
    if files.stat(location):
        with files.open_file(location) as file:
            if _compute_md5(file) == expected_md5:
                return False

    def write_response(response: Any) -> bool:
        with files.open_atomic(location) as file:
            if _compute_md5(response, file) != expected_md5:
                raise ValueError("its checksum is wrong")
        return True

    if not _request_url(url, write_response):
        raise WeblyError(f"The download plan lists {url}, but the server answered 404.")
    return True


def _parse_youtube_id(response: Any) -> str:
    """Return the YouTube id of a lookup response, or an empty string if the response says that there is none."""
    text = response.read(1000).decode()
    if match := re.search(rf'"[^"]*"\s*,\s*"({_YOUTUBE_ID})"', text, re.ASCII):
        return match[1]
    if re.match(r"\W*i\(", text):
        return ""
    raise ValueError(f"the response is not an id lookup: {text[:40]!r}")


def _look_up_id(base_url: str, release: int, video_id: str) -> _Lookup:
    """Return the YouTube id and the lookup's status. A deleted or private video has no YouTube id."""
    if release == 2017:  # its ids are YouTube ids
        return video_id, _RESOLVED
    prefix, name = (urllib.parse.quote(part, safe="") for part in (video_id[:2], video_id))
    try:
        youtube_id = _request_url(f"{base_url}/2/j/i/{prefix}/{name}.js", _parse_youtube_id)
    except _AccessDeniedError:
        return None, _DENIED
    return (youtube_id, _RESOLVED) if youtube_id else (None, _MISSING)


def _read_ids(record_location: str, table: str) -> pl.DataFrame:
    """Return id, youtube_id and status of a record file's videos. The status is null where it is unknown."""
    if files.stat(table):
        ids = table_io.read_table(table, _ID_COLUMNS[:2], _ID_COLUMNS[2:])
    else:
        ids = pl.DataFrame({"id": youtube8m.scan_file(record_location).ids})
    return pl.concat([pl.DataFrame(schema=dict.fromkeys(_ID_COLUMNS, pl.String)), ids], how="diagonal")


def _complete_ids(ids: pl.DataFrame, table: str, look_up_id: Callable[[str], _Lookup]) -> pl.DataFrame:
    """Look up every video that has neither a YouTube id nor a 404, store the result in `table` and return it."""
    pending_ids = ids.filter(pl.col("youtube_id").is_null(), pl.col("status").ne_missing(_MISSING))["id"]
    if not len(pending_ids):
        return ids
    with ThreadPoolExecutor(32) as pool:
        lookups = list(pool.map(look_up_id, pending_ids))
    results = pl.DataFrame(lookups, dict.fromkeys(_ID_COLUMNS[1:], pl.String), orient="row")
    completed = ids.update(results.with_columns(id=pending_ids), on="id")
    if len(ids) >= _MIN_BLOCKED_LOOKUPS and completed["status"].eq_missing(_DENIED).all():
        raise WeblyError(
            f"All {len(ids):,} lookups of YouTube ids for {files.get_name(table)} were denied (HTTP 403). Check for a "
            "proxy or a rate limit, and run the command again to resume."
        )
    if not completed.equals(ids):
        table_io.write_table(table, [completed])
    return completed


def _read_download_plan(base_url: str, release: int, level: str, split: str, partition: str) -> dict[str, str]:
    """Return the MD5 of each file in `partition`, X/Y. Files are partitioned as the official script does it."""
    match = re.fullmatch(r"(\d+)[/,](\d+)", partition)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"Invalid --share '{partition}': expected X/Y, for part X of Y, such as 1/100.")
    url = f"{base_url}/{_VERSIONS[release]}/download_plans/{level}_{split}.json"
    hint = " The 2017 release was withdrawn." if release == 2017 else ""
    try:
        plan = _request_url(url, json.load)
    except _AccessDeniedError as error:
        raise WeblyError(f"{error}{hint}") from error
    if plan is None:
        raise InputError(f"There is no download plan at {url}.{hint}")
    return {
        name: md5
        for name, md5 in sorted(plan["files"].items())
        if int(hashlib.md5(name.encode(), usedforsecurity=False).hexdigest(), 16) % int(match[2]) == int(match[1]) - 1
    }


def _check_choice(option: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise InputError(f"Invalid {option} '{value}': expected {' or '.join(map(str, choices))}.")


def _write_video_lists(root: str, videos: pl.DataFrame) -> dict[str, Any]:
    """Write splits.csv, youtube_ids.csv and urls.txt. Return the number of `urls`, and the `next` command to run."""
    if denied_count := videos["status"].eq(_DENIED).sum():
        _log.warning(
            "%s denied (HTTP 403), as those of deleted videos are. The next `fetch` repeats them.",
            format_count(int(denied_count), "lookup[s] [was|were]"),
        )
    resolved = videos.filter(pl.col("youtube_id").str.contains(f"^{_YOUTUBE_ID}$"))
    table_io.write_table(files.join(root, "splits.csv"), [videos.select("id", "split")])
    table_io.write_table(files.join(root, "youtube_ids.csv"), [resolved.select("id", "youtube_id")])
    urls = ("https://www.youtube.com/watch?v=" + resolved["youtube_id"] + "\n").str.join("").item()
    files.write(files.join(root, "urls.txt"), urls.encode())
    command = ["yt-dlp", "--skip-download", "--write-info-json", "--ignore-errors", "--sleep-requests", "3"]
    command += ["--download-archive", files.join(root, "done.txt"), "--force-write-archive"]
    command += ["-a", files.join(root, "urls.txt"), "-o", files.join(root, "info", "%(id)s")]
    return {"urls": len(resolved), "next": shlex.join(command) if len(resolved) else None}


def fetch(
    dataset: str,
    folder: str | os.PathLike,
    release: int = 2018,
    splits: Sequence[str] | None = None,
    level: str = "video",
    share: str = "1/1",
    mirror: str = "us",
    lookup: bool = True,
    quiet: bool = False,
) -> dict[str, Any]:
    """Write records/, youtube_ids.csv, splits.csv and urls.txt into `folder`. The lists cover earlier fetches too."""
    root = os.fspath(folder)
    splits = splits or _SPLITS[:2]
    check_no_credentials(mirror)
    _check_choice("dataset", dataset, ["youtube8m"])
    _check_choice("--release", release, list(_VERSIONS))
    _check_choice("--level", level, ["video", "frame"])
    for split in splits:
        _check_choice("--split", split, _SPLITS)
    if "://" in mirror:
        base_url = files_url = mirror.rstrip("/")
    elif mirror in ("us", "eu", "asia"):
        base_url = "http://data.yt8m.org"
        files_url = f"http://{mirror}.data.yt8m.org"
    else:
        raise InputError(f"Invalid --mirror '{mirror}': expected us, eu, asia or a URL.")
    for directory in (root, files.join(root, "records"), files.join(root, "ids")):
        files.remove_stale_temp_files(directory)
    level = f"{level}_level" if release == 2017 else level

    downloads = []
    for split in splits:
        for name, md5 in _read_download_plan(base_url, release, level, split, share).items():
            # The official names differ only in case, which some file systems ignore.
            hex_name = name.removeprefix(split).removesuffix(".tfrecord").encode().hex()
            url = f"{files_url}/{_VERSIONS[release]}/{level}/{split}/{urllib.parse.quote(name)}"
            downloads.append((url, files.join(root, "records", f"{split}-{hex_name}.tfrecord"), md5))
    download_count = 0
    with ThreadPoolExecutor(8) as pool, show_progress("download", len(downloads), "files", not quiet) as advance:
        for is_new in pool.map(lambda arguments: _download_file(*arguments), downloads):
            download_count += is_new
            advance(1)

    record_names = sorted(name for name in files.list_files(files.join(root, "records")) if not name.startswith("."))
    id_tables = [pl.DataFrame(schema=dict.fromkeys((*_ID_COLUMNS, "split"), pl.String))]
    with show_progress("ids", len(record_names), "files", not quiet) as advance:
        for name in record_names:
            table = files.join(root, "ids", f"{name}.csv")
            ids = _read_ids(files.join(root, "records", name), table)
            if lookup:
                ids = _complete_ids(ids, table, functools.partial(_look_up_id, base_url, release))
            id_tables.append(ids.with_columns(split=pl.lit("train" if name.startswith("train") else "test")))
            advance(1)
    videos = pl.concat(id_tables)
    counts = {"files": len(record_names), "downloaded": download_count, "videos": len(videos)}
    return counts | _write_video_lists(root, videos)
