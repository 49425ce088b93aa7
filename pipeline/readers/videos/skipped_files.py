"""Detecting the files that are not a user's videos: hidden files, system directories and partial downloads."""

import re
from collections.abc import Container

# A prefix rule would also skip directories that are named after accounts (@name) and hashtags (#name).
_SYSTEM_DIRECTORY = re.compile(
    r"(?i)(?:^|/)(?:@eaDir|@__thumb|@Recently-Snapshot|[#@$~]recycle(?:\.bin)?|[#@~]snapshots?|RECYCLER|__MACOSX"
    r"|System Volume Information|Network Trash Folder|lost\+found)/"
)
_DOT_DIRECTORY = re.compile(r"(?:^|/)\.(?!\.)[^/]*/")
_SYSTEM_FILE_PREFIXES = ("._", ".trashed-", ".pending-", ".partial-")

# YouTube's format ids of video-only and audio-only streams.
_FORMAT = r"13[3-9]|14[01]|160|24[2-9]|25[0168]|26[46]|27[128]|29[89]|30[2-58]|31[35]|33[0-7]|39[4-9]|40[0-2]|6[0-3]\d"
_PROTOCOL = r"hls|dash|https?|m3u8|hds|ism|mss"
_PARTIAL_SUFFIX = re.compile(rf"\.(temp|f({_FORMAT})([-+][\w+-]+)?|f({_PROTOCOL})([-_=\d][^/]*)?)$", re.IGNORECASE)
# This also matches `Ferrari.f40`, so it needs further evidence of a download.
_AMBIGUOUS_SUFFIX = re.compile(r"\.(orig|uncut|f(\d\d|(mp4|webm|video|audio)[-_=])[^./]*)$")
_DOWNLOAD_ID = re.compile(r" \[[\w-]+\]$")  # yt-dlp's `Title [id]`


def is_in_system_directory(path: str) -> bool:
    return "/" in path and bool(_SYSTEM_DIRECTORY.search(path))


def is_hidden(path: str) -> bool:
    """Return whether `path` is an operating system's metadata file, or is below a hidden directory."""
    if not path.startswith(".") and "/." not in path:
        return False
    return path.rpartition("/")[2].startswith(_SYSTEM_FILE_PREFIXES) or bool(_DOT_DIRECTORY.search(path))


def is_dotfile(path: str, all_paths: Container[str]) -> bool:
    """Return whether the file's name starts with a dot that is not part of a title, as in `...and more`."""
    name = path.rpartition("/")[2]
    if not name.startswith("."):
        return False
    return not (name.startswith("..") or " " in name or f"{path.rpartition('.')[0]}.info.json" in all_paths)


def is_partial_download(stem: str, video_stems: Container[str], all_paths: Container[str]) -> bool:
    """Return whether `stem`, a video's path without its extension, is an unmerged or unfinished file of yt-dlp."""
    if "." not in stem or f"{stem}.info.json" in all_paths:
        return False
    if _PARTIAL_SUFFIX.search(stem):
        return True
    if not _AMBIGUOUS_SUFFIX.search(stem):
        return False
    download = stem.rpartition(".")[0]
    return download in video_stems or f"{download}.info.json" in all_paths or bool(_DOWNLOAD_ID.search(download))
