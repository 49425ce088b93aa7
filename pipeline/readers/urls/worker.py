"""Downloading a batch of URLs into the output, on several threads of one process."""

import contextlib
import dataclasses
import json
import os
import queue
import shutil
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from pipeline.readers.tables.text_files import remove_surrogates
from pipeline.readers.urls import extractor, store
from pipeline.readers.urls.addresses import AddressPolicy
from pipeline.readers.urls.coordinator import Coordinator
from pipeline.readers.urls.extractor import VideoExtractor, VideoInfo
from pipeline.readers.urls.failure import DownloadFailure
from pipeline.readers.urls.http_client import HttpClient
from pipeline.readers.urls.store import DownloadRecord, DownloadStore
from pipeline.readers.videos.discovery import VIDEO_EXTENSIONS
from pipeline.storage import files, uris
from pipeline.storage.hashing import hash_to_key

THREAD_COUNT = 8
_MAX_EXTRACTION_ATTEMPTS = 3  # yt-dlp resumes a dropped stream, but not a dropped page
_AUDIO_SUFFIX = ".m4a"  # whatever the container is: the decoder identifies it by its content


@dataclass(frozen=True)
class DownloadRequest:
    url: str = dataclasses.field(repr=False)  # with any credentials
    url_key: int
    attempt_key: str


@contextlib.contextmanager
def _convert_errors() -> Iterator[None]:
    """Raise DownloadFailure for any error. A site's unexpected response can make an extractor raise any type."""
    try:
        yield
    except Exception as error:
        raise extractor.convert_error(error) from error


def _find_video(video_extractor: VideoExtractor, url: str) -> VideoInfo:
    for _ in range(_MAX_EXTRACTION_ATTEMPTS - 1):
        try:
            return video_extractor.find_video(url)
        except DownloadFailure:  # the client has made its own retries
            raise
        except Exception as error:
            if not extractor.convert_error(error).is_transient:
                raise
    return video_extractor.find_video(url)


def _download_subtitles(
    video_extractor: VideoExtractor, tracks: dict[str, VideoInfo], directory: Path
) -> tuple[list[Path], str]:
    """Return the subtitle files, each named by its suffix, and why any is missing. A video is usable without them."""
    paths = []
    reason = ""
    for suffix, track in tracks.items():
        path = directory / f".{suffix}"
        try:
            with _convert_errors():
                if track.get("data") is None:
                    video_extractor.dl(str(path), track, subtitle=True)
                else:
                    path.write_text(remove_surrogates(track["data"]), encoding="utf-8")
            paths.append(path)
        except DownloadFailure as failure:
            reason = f"the subtitles are missing: {failure}"
    return paths, reason


def _download_stream(video_extractor: VideoExtractor, stream: VideoInfo, directory: Path) -> Path:
    """Return the stream's file. Its name keeps a later run from continuing it with another stream."""
    path = directory / hash_to_key(stream.get("format_id"), stream.get("height"), stream.get("filesize"))
    with _convert_errors():
        video_extractor.dl(str(path), stream)
    return path


@dataclass(frozen=True)
class DownloadWorker:
    """A picklable function from a batch of requests to their records, each of which is committed when it is known."""

    store: DownloadStore
    coordinator: Coordinator
    address_policy: AddressPolicy | None
    resolution: int
    max_bytes: float

    @contextlib.contextmanager
    def _open_work_directory(self, video_key: str) -> Iterator[Path]:
        """Yield a local directory. In a local output, it outlives a kill or a transient failure, for resuming."""
        parent = uris.get_local_path(self.store.partial_directory)
        if not parent:
            with tempfile.TemporaryDirectory(prefix="webly-") as directory:
                yield Path(directory)
            return
        path = Path(parent, video_key)
        path.mkdir(parents=True, exist_ok=True)
        try:
            yield path
        except DownloadFailure as failure:
            if not failure.is_transient:
                shutil.rmtree(path)
            raise
        shutil.rmtree(path)

    def _download_video(
        self, video_extractor: VideoExtractor, info: VideoInfo, record: DownloadRecord
    ) -> DownloadRecord:
        """Commit the video's files, and return `record` with the reason for any missing subtitles."""
        assert record.video_key
        with _convert_errors():
            video, *audio = extractor.list_streams(info)
            tracks = extractor.select_subtitles(info)
            sidecar = json.dumps(extractor.build_sidecar(info)).encode()
        video_suffix = "." + (video["ext"] if video.get("ext") in VIDEO_EXTENSIONS else "mp4")
        stem = store.get_video_stem(record.video_key)

        def get_location(suffix: str) -> str:
            return files.join(self.store.video_directory, stem + suffix)

        if files.stat(get_location(video_suffix)) and files.stat(get_location(store.SIDECAR_SUFFIX)):
            return record  # Ray repeats the whole batch of a lost worker.
        with self._open_work_directory(record.video_key) as directory:
            video_path = _download_stream(video_extractor, video, directory)
            paths = {_AUDIO_SUFFIX: _download_stream(video_extractor, audio[0], directory)} if audio else {}
            subtitle_paths, reason = _download_subtitles(video_extractor, tracks, directory)
            if reason:
                record = dataclasses.replace(record, reason=remove_surrogates(reason))
                self.store.write_record(record)
            paths |= {path.name: path for path in subtitle_paths}
            files.write(get_location(store.SIDECAR_SUFFIX), sidecar)
            for suffix, path in (*paths.items(), (video_suffix, video_path)):
                files.commit_file(os.fspath(path), get_location(suffix))
        return record

    def _process_request(self, video_extractor: VideoExtractor, request: DownloadRequest) -> DownloadRecord:
        """Return the URL's record. An error of the output's storage is raised, since it is not the URL's fault."""
        record = DownloadRecord(request.url_key, store.OK, attempt_key=request.attempt_key)
        try:
            with _convert_errors():
                info = _find_video(video_extractor, request.url)
                video_key = video_extractor.compute_video_key(info)
            record = dataclasses.replace(record, video_key=video_key)
            self.store.write_record(record)  # before the video, so that no committed video lacks its record
            if self.coordinator.claim_video(video_key, str(request.url_key)):
                record = self._download_video(video_extractor, info, record)
        except DownloadFailure as failure:
            status = store.RETRY if failure.is_transient else store.FAILED
            record = dataclasses.replace(record, status=status, reason=remove_surrogates(str(failure)))
            self.store.write_record(record)
        return record

    def __call__(self, requests: list[DownloadRequest]) -> list[DownloadRecord]:
        pending = queue.Queue[DownloadRequest]()
        for request in requests:
            pending.put(request)
        pending.shutdown()
        cancelled = threading.Event()

        def process_pending() -> list[DownloadRecord]:
            records = []
            client = HttpClient(self.coordinator, self.address_policy, self.max_bytes, cancelled)
            with (
                contextlib.closing(client),
                VideoExtractor(client, self.resolution) as video_extractor,
                contextlib.suppress(queue.ShutDown),
            ):
                while not cancelled.is_set():
                    records.append(self._process_request(video_extractor, pending.get()))
            return records

        with ThreadPoolExecutor(THREAD_COUNT) as pool:
            try:
                futures = [pool.submit(process_pending) for _ in requests[:THREAD_COUNT]]
                return [record for future in futures for record in future.result()]
            finally:
                cancelled.set()
