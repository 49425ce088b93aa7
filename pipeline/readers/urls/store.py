"""OUTPUT/downloads: the downloaded files, and the record of what each URL gave.

`videos/` has each video under its key. The video file is committed after its sidecars, so a video that is listed is
complete. A worker commits each record as a file in `journal/`, and the driver later merges those into one table.
"""

import dataclasses
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import polars as pl

from pipeline.readers.videos import discovery
from pipeline.readers.videos.discovery import VideoListing
from pipeline.storage import files
from pipeline.storage.artifact import IO_THREAD_COUNT, Artifact, ManifestEntry, read_frame, write_frame
from pipeline.storage.hashing import hash_strings
from pipeline.storage.output import Writer

DIRECTORY = "downloads"
SIDECAR_SUFFIX = ".info.json"
OK = "ok"
FAILED = "failed"
RETRY = "retry"  # a transient failure
_RECORD_SCHEMA: Any = {"url_key": pl.UInt64} | dict.fromkeys(
    ("status", "video_key", "reason", "attempt_key"), pl.String
)
FAILURE_SCHEMA = dict.fromkeys(("id", "stage", "reason"), pl.String)


@dataclass(frozen=True)
class DownloadRecord:
    """The outcome of a URL's last attempt. The field names are stored."""

    url_key: int
    status: str
    video_key: str | None = None  # once the URL is resolved
    reason: str | None = None  # of a failure, or of missing subtitles
    attempt_key: str | None = None  # a hash of the credentials and the settings that a failure may be due to


def compute_url_keys(public_urls: pl.Series) -> pl.Series:
    return pl.Series("url_key", hash_strings(public_urls.to_list()))


def convert_records(records: Iterable[DownloadRecord]) -> pl.DataFrame:
    return pl.DataFrame([dataclasses.asdict(record) for record in records], _RECORD_SCHEMA)


def get_video_stem(video_key: str) -> str:
    """Return the path of a video's files, without their suffixes, relative to `videos/`."""
    return f"{video_key[:2]}/{video_key}"


@dataclass(frozen=True)
class DownloadStore:
    output: str

    @property
    def directory(self) -> str:
        return files.join(self.output, DIRECTORY)

    @property
    def video_directory(self) -> str:
        return files.join(self.directory, "videos")

    @property
    def partial_directory(self) -> str:
        """The unfinished downloads of a local output."""
        return files.join(self.directory, "partial")

    @property
    def _journal_directory(self) -> str:
        return files.join(self.directory, "journal")

    def list_videos(self) -> tuple[VideoListing, set[str]]:
        """Return the listing of `videos/`, whose ids are stems, and the keys of the complete videos."""
        if not files.is_directory(self.video_directory):
            return VideoListing(self.video_directory, {}), set()
        listing = discovery.list_videos(self.video_directory)
        stems = (stem for stem, (path, _) in listing.sidecars.items() if path.endswith(SIDECAR_SUFFIX))
        return listing, {stem.rpartition("/")[2] for stem in stems}

    def _get_record_location(self, url_key: int) -> str:
        return files.join(self._journal_directory, f"{url_key}.json")

    def write_record(self, record: DownloadRecord) -> None:
        files.write_json(self._get_record_location(record.url_key), dataclasses.asdict(record))

    def _read_journal(self) -> pl.DataFrame:
        names = [name for name in files.list_files(self._journal_directory, recursive=False) if name.endswith(".json")]
        with ThreadPoolExecutor(IO_THREAD_COUNT) as pool:
            documents = pool.map(files.read_json, [files.join(self._journal_directory, name) for name in names])
            return pl.DataFrame(list(filter(None, documents)), _RECORD_SCHEMA)

    def _read_table(self, name: str, schema: Any) -> pl.DataFrame:
        artifact: Artifact[ManifestEntry] = Artifact(self.directory, ManifestEntry)
        return read_frame(artifact.get_location(name)) if name in artifact.entries else pl.DataFrame(schema=schema)

    def _write_table(self, name: str, table: pl.DataFrame, writer: Writer) -> None:
        artifact: Artifact[ManifestEntry] = Artifact(self.directory, ManifestEntry)
        artifact.put_entry(name, write_frame(self.directory, name, table))
        writer.commit_artifact(artifact)

    def _overlay_records(self, newer_records: pl.DataFrame) -> pl.DataFrame:
        return pl.concat([self._read_table("records", _RECORD_SCHEMA), newer_records]).unique("url_key", keep="last")

    def read_records(self) -> pl.DataFrame:
        """Return the fields of DownloadRecord for every URL that was ever tried."""
        return self._overlay_records(self._read_journal())

    def merge_records(self, writer: Writer, records: pl.DataFrame | None = None) -> None:
        """Move `records` from the journal into the table. By default, move the whole journal."""
        records = self._read_journal() if records is None else records
        if records.is_empty():
            return
        self._write_table("records", self._overlay_records(records).sort("url_key"), writer)
        with ThreadPoolExecutor(IO_THREAD_COUNT) as pool:
            list(pool.map(files.delete_file, map(self._get_record_location, records["url_key"])))

    def read_failures(self) -> pl.DataFrame:
        """Return id, stage and reason of the last run's URLs that failed or lack their subtitles."""
        return self._read_table("failures", FAILURE_SCHEMA)

    def write_failures(self, failures: pl.DataFrame, writer: Writer) -> None:
        if not failures.equals(self.read_failures()):
            self._write_table("failures", failures, writer)
