"""WebDataset tar shards, as video2dataset writes them. The files of a clip share a stem, which is its id."""

import io
import tarfile
from typing import Any

import polars as pl

from pipeline.errors import InputError
from pipeline.readers.source import SOURCE_SCHEMA
from pipeline.readers.videos import discovery, fingerprints
from pipeline.storage import files, tar_members

_READ_AHEAD_BYTES = 1 << 15  # so that one request fetches a clip's small files and the next header


def _index_members(file: Any, location: str) -> tuple[dict[str, tar_members.Span], bool]:
    """Return the span of each complete member, and whether the archive is truncated. Only the headers are read."""
    spans = {}
    stream = io.BufferedReader(file, _READ_AHEAD_BYTES)
    try:
        with tarfile.open(fileobj=stream, mode="r:", errors="backslashreplace") as archive:
            for member in archive:
                if member.isfile() and member.offset_data + member.size <= file.size():
                    spans[member.name.removeprefix("./")] = member.offset_data, member.size
            stream.seek(archive.offset)
            return spans, stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE)
    except tarfile.TarError:
        if not spans and file.size() and file.read_at(5, 257) != b"ustar":
            raise InputError(f"{location} is not an uncompressed tar archive.") from None
        return spans, True
    finally:
        stream.detach()


def scan_archive(root: str, path: str, stat: files.Stat) -> pl.DataFrame:
    """Return a row per clip, with columns of SOURCE_SCHEMA, `archive`, and `cut` (the archive is truncated)."""
    location = files.join(root, path)
    rows = []
    with files.translate_storage_errors(location), files.open_file(location) as file:
        spans, is_truncated = _index_members(file, location)
        stats = {name: files.Stat(size, stat.mtime) for name, (_, size) in spans.items()}
        videos, _ = discovery.select_videos(stats, stats)
        sidecars = discovery.find_sidecars(videos, stats)
        audio_files = discovery.find_audio_files(videos, stats)
        for video_id, (name, video_stat) in videos.items():
            stem = discovery.get_stem(name)
            audio_name = f"{stem}.{audio_files[video_id].partition(' ')[0]}" if video_id in audio_files else None
            video, audio = (
                tar_members.MemberReader(file, spans[member]) if member else None for member in (name, audio_name)
            )
            identity = fingerprints.identify_open_files(video_id, video, audio, not files.is_uri(location))
            clip_members = [name, audio_name, *(sidecar for sidecar, _ in sidecars.get(video_id, ()))]
            spans_by_suffix = {member[len(stem) + 1 :]: spans[member] for member in clip_members if member}
            clip_path = files.join(path, tar_members.format_member_path(spans_by_suffix, name))
            rows.append((video_id, clip_path, *video_stat, *identity, audio_files.get(video_id)))
    schema = {name: SOURCE_SCHEMA[name] for name in ("id", "path", "size", "mtime", "input", "probe", "sound")}
    return pl.DataFrame(rows, schema, orient="row").with_columns(archive=pl.lit(path), cut=is_truncated)


def get_archive_paths(member_paths: pl.Expr) -> pl.Expr:
    is_uri = member_paths.str.contains("://", literal=True)  # its query follows the member's name
    return (
        pl.when(is_uri)
        .then(member_paths.str.replace(r"(?i)(\.tar)/#[^?]*", "$1"))
        .otherwise(member_paths.str.replace(r"(?i)(\.tar)/#.*", "$1"))
    )


def find_member_sidecars(clips: pl.DataFrame) -> dict[str, list[discovery.FileEntry]]:
    """Return each clip's sidecars by id. Its path encodes their spans, so no archive is read."""
    sidecars: dict[str, list[discovery.FileEntry]] = {}
    for video_id, path, mtime in clips.select("id", "path", "mtime").iter_rows():
        stats = {
            f"video.{suffix}": files.Stat(size, mtime) for suffix, (_, size) in tar_members.parse_spans(path).items()
        }
        for name, stat in discovery.find_sidecars({video_id: next(iter(stats.items()))}, stats).get(video_id, ()):
            sidecars.setdefault(video_id, []).append((files.replace_extension(path, name.removeprefix("video.")), stat))
    return sidecars
