"""Finding a URL's video with yt-dlp, and downloading its streams through an `HttpClient`."""

import logging
import math
import os
import re
import urllib.parse
from typing import Any

import yt_dlp
from yt_dlp.downloader.dash import DashSegmentsFD
from yt_dlp.downloader.hls import HlsFD
from yt_dlp.downloader.http import HttpFD
from yt_dlp.networking import Request, Response
from yt_dlp.networking.exceptions import HTTPError, TransportError
from yt_dlp.utils import ContentTooShortError, DownloadError, UnsupportedError, determine_protocol

from pipeline.readers.urls.failure import DownloadFailure
from pipeline.readers.urls.http_client import HttpClient, check_scheme
from pipeline.readers.urls.url_list import get_public_url
from pipeline.readers.videos.file_titles import extract_title
from pipeline.storage import files
from pipeline.storage.hashing import hash_to_key

type VideoInfo = dict[str, Any]  # yt-dlp's description of a video or of one of its streams

# These make all their requests through `urlopen`. yt-dlp's others run programs such as FFmpeg.
_DOWNLOADERS = {
    "http": HttpFD,
    "https": HttpFD,
    "m3u8": HlsFD,
    "m3u8_native": HlsFD,
    "http_dash_segments": DashSegmentsFD,
}
_MAX_EXTRACTION_REQUESTS = 100
_MAX_RESUME_COUNT = 20  # of one file in one run
_MAX_REASON_LENGTH = 300
_SIDECAR_KEYS = ("title", "description", "tags", "chapters", "language", "channel_id", "uploader_id", "uploader")
_SUBTITLE_EXTENSIONS = ("vtt", "srt")
_ERROR_PREFIX = re.compile(r"^(ERROR: )?\s*(\[[\w:.-]+\] ([^:]*: )?)?")

_log = logging.getLogger(__name__)


class _Logger:
    """Receives yt-dlp's messages. They quote URLs with their credentials, and errors are raised as well."""

    def debug(self, message: str) -> None:
        pass

    error = debug

    def warning(self, message: str) -> None:
        _log.debug("yt-dlp: %s", files.redact_credentials(message))


def _build_options(resolution: int) -> dict[str, Any]:
    return {
        "format": "bestvideo*+bestaudio/best",
        # `+res:N` prefers the smallest short side of at least N pixels, and then the largest below it.
        "format_sort": ["lang", f"+res:{resolution}", "hdr:sdr", "vcodec:h264", "acodec:aac"],
        "check_formats": False,
        "noplaylist": True,
        "extract_flat": "in_playlist",
        "playlist_items": "1:2",  # enough to tell a post with one video from a playlist
        "retries": _MAX_RESUME_COUNT,
        "fragment_retries": 2,
        "skip_unavailable_fragments": False,
        # HlsFD delegates some streams to FFmpeg, whose connections would bypass the client. This path cannot exist.
        "ffmpeg_location": os.path.join(os.devnull, "ffmpeg"),
        "logger": _Logger(),
        "quiet": True,
        "noprogress": True,
        "color": "no_color",
    }


def convert_error(error: Exception) -> DownloadFailure:
    """Return the failure for any error of yt-dlp, judged by its innermost known cause."""
    causes: list[BaseException] = []
    cause: BaseException | None = error
    while cause and cause not in causes:
        causes.append(cause)
        exception_info = getattr(cause, "exc_info", None) or (None, None)
        cause = getattr(cause, "cause", None) or exception_info[1] or cause.__cause__
    for cause in causes:
        if isinstance(cause, DownloadFailure):
            return DownloadFailure(files.redact_credentials(str(cause)), cause.is_transient)
        if isinstance(cause, HTTPError):
            return DownloadFailure(f"HTTP {cause.status} {cause.reason}")
        if isinstance(cause, UnsupportedError):
            return DownloadFailure("yt-dlp finds no video on the page")
    message = _ERROR_PREFIX.sub("", " ".join(str(error).split())).partition("; please report")[0]
    if "ffmpeg could not be found" in message:
        message = "the stream needs an external downloader, which is not allowed"
    is_transient = any(isinstance(cause, TransportError | ContentTooShortError | OSError) for cause in causes)
    return DownloadFailure(files.redact_credentials(message)[:_MAX_REASON_LENGTH] or repr(error), is_transient)


class VideoExtractor(yt_dlp.YoutubeDL):
    """A yt-dlp instance for one thread, which reaches the network only through `client`."""

    def __init__(self, client: HttpClient, resolution: int) -> None:
        self.client = client
        super().__init__(_build_options(resolution))

    def build_request_director(self, handlers: Any, preferences: Any = None) -> Any:
        """Return a director without yt-dlp's own HTTP clients."""
        return super().build_request_director([])

    def urlopen(self, req: Request | str) -> Response:
        request = Request(req) if isinstance(req, str) else req
        return self.client.send_request(request, self.params["http_headers"], self.cookiejar)

    def dl(self, name: str, info: VideoInfo, subtitle: bool = False, test: bool = False) -> tuple[bool, bool]:
        """Download one stream to the file `name`, and continue any `name`.part."""
        protocol = determine_protocol(info)
        if protocol not in _DOWNLOADERS:
            raise DownloadFailure(f"refused the protocol {protocol}: expected HTTP, HLS or DASH")
        try:
            is_complete, is_new = _DOWNLOADERS[protocol](self, self.params).download(name, info, subtitle)
        except DownloadError as error:  # after its last retry, yt-dlp reports only the text of the cause
            if reason := self.client.last_drop_reason:
                raise DownloadFailure(reason, is_transient=True) from error
            raise
        if not is_complete:
            raise DownloadFailure("yt-dlp could not download the stream")
        return is_complete, is_new

    def find_video(self, url: str) -> VideoInfo:
        """Return the URL's one video, with its streams selected."""
        check_scheme(url)
        self.client.start_url()
        self.client.remaining_request_count = _MAX_EXTRACTION_REQUESTS
        info = self.extract_info(url, download=False)
        while info and info.get("_type", "video") != "video":
            if "entries" not in info:
                info = self.process_ie_result(info, download=False)
            elif len(entries := list(info["entries"])) > 1:
                raise DownloadFailure(
                    "the URL is a playlist; `yt-dlp --flat-playlist --print url URL` lists its videos"
                )
            else:
                info = entries[0] if entries else None
        self.client.remaining_request_count = math.inf
        if not info:
            raise DownloadFailure("yt-dlp finds no video on the page")
        if info.get("is_live"):
            raise DownloadFailure("the URL is a live stream")
        return info

    def compute_video_key(self, info: VideoInfo) -> str:
        """Return a hash that all URLs of one video share: of the site's id for it, or else of its media's URL."""
        extractor_key = info["extractor_key"]
        if extractor_key != "Generic" and self.get_info_extractor(extractor_key).suitable(info["webpage_url"]):
            return hash_to_key(extractor_key, info.get("webpage_url_domain"), info["id"])
        stream = list_streams(info)[0]
        return hash_to_key(get_public_url(urllib.parse.urldefrag(stream.get("manifest_url") or stream["url"]).url))


def list_streams(info: VideoInfo) -> list[VideoInfo]:
    """Return the selected video stream, followed by the audio stream if that is separate."""
    common = {name: value for name, value in info.items() if name != "requested_formats"}
    streams = [common | stream for stream in info.get("requested_formats") or [{}]]
    return sorted(streams, key=lambda stream: stream.get("vcodec") == "none")


def _list_tracks(info: VideoInfo, key: str) -> list[tuple[str, list[VideoInfo]]]:
    """Return the subtitle tracks under `key` by their language tag, which is empty if a page gives none."""
    return [((tag or "").lower(), tracks) for tag, tracks in (info.get(key) or {}).items()]


def select_subtitles(info: VideoInfo) -> dict[str, VideoInfo]:
    """Return the tracks in the video's language and in English, or else the first, by a suffix such as `en.vtt`."""
    language = (info.get("language") or "")[:2].lower()
    # A site translates its automatic captions into every language, and only the original one is of use.
    automatic = [(tag, tracks) for tag, tracks in _list_tracks(info, "automatic_captions") if tag[:2] == language]
    tracks_by_language: dict[str, VideoInfo] = {}
    for tag, tracks in _list_tracks(info, "subtitles") + automatic:
        for track in tracks:
            if track.get("ext") in _SUBTITLE_EXTENSIONS:
                code = re.match(r"[a-z]{2,3}\b", tag)
                tracks_by_language.setdefault(code[0] if code else "und", track)
    codes = [code for code in tracks_by_language if code[:2] in (language, "en")] or list(tracks_by_language)[:1]
    headers = {"http_headers": info.get("http_headers")}
    return {f"{code}.{tracks_by_language[code]['ext']}": headers | tracks_by_language[code] for code in codes}


def build_sidecar(info: VideoInfo) -> dict[str, Any]:
    """Return the part of yt-dlp's .info.json that describes the video. The rest has signed URLs and cookies."""
    sidecar = {name: info.get(name) for name in _SIDECAR_KEYS}
    file_name = urllib.parse.unquote(info.get("webpage_url_basename") or "")
    if sidecar["title"] == os.path.splitext(file_name)[0]:  # a direct link has only a file name
        sidecar["title"] = extract_title(sidecar["title"])
    sidecar["webpage_url"] = get_public_url(info["webpage_url"])
    return {name: value for name, value in sidecar.items() if value}
