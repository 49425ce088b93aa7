"""Collecting a shard's videos from the workers that encoded them.

Each worker stores its consecutive rows of a shard as a fragment, named by the positions at which it starts and stops. A
position is a video's index and one of its parts. The worker that finds the shard covered takes all the fragments, so
neither the driver nor any actor holds a partial shard.
"""

import re
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from pipeline.features.extraction.operators import VideoRecord
from pipeline.features.extraction.tables import convert_table_to_videos, convert_videos_to_table
from pipeline.storage import files

DIRECTORY = "fragments"  # below the output
_FILE_NAME = re.compile(r"(\d+\.\d+)-(\d+\.\d+)\.arrow")


def _get_start(video: VideoRecord) -> str:
    return f"{video.index}.{video.part}"


def _get_stop(video: VideoRecord) -> str:
    return f"{video.index + 1}.0" if video.is_last_part else f"{video.index}.{video.part + 1}"


def split_consecutive(videos: Iterable[VideoRecord]) -> Iterator[list[VideoRecord]]:
    """Yield the maximal runs of consecutive parts."""
    run: list[VideoRecord] = []
    for video in videos:
        if run and _get_stop(run[-1]) != _get_start(video):
            yield run
            run = []
        run.append(video)
    yield run


def _find_cover(file_names: Iterable[str], video_count: int) -> list[str] | None:
    """Return fragments that hold each part of the shard once, in order. A retried task may leave overlapping ones."""
    matches = [match for name in file_names if (match := _FILE_NAME.fullmatch(name))]
    covers: dict[str, list[str]] = {"0.0": []}  # by the position that they reach
    for match in sorted(matches, key=lambda match: tuple(map(int, match[1].split(".")))):
        if match[1] in covers:
            covers[match[2]] = [*covers[match[1]], match[0]]
    return covers.get(f"{video_count}.0")


def _write_fragment(directory: str, videos: list[VideoRecord], modalities: Iterable[str]) -> None:
    table = convert_videos_to_table(videos, dict.fromkeys(modalities, np.float32))
    location = files.join(directory, f"{_get_start(videos[0])}-{_get_stop(videos[-1])}.arrow")
    with files.open_atomic(location) as file, pa.ipc.new_stream(file, table.schema) as stream:
        stream.write_table(table)


def add_fragment(
    directory: str, videos: list[VideoRecord], video_count: int, modalities: Iterable[str]
) -> list[VideoRecord]:
    """Add consecutive `videos` to a shard's `directory`. Return the shard's parts if they are complete, or else []."""
    if _get_start(videos[0]) == "0.0" and _get_stop(videos[-1]) == f"{video_count}.0":
        return videos
    _write_fragment(directory, videos, modalities)
    parts = []
    for name in _find_cover(files.list_files(directory, recursive=False), video_count) or []:
        location = files.join(directory, name)
        try:
            parts += convert_table_to_videos(pa.ipc.open_stream(files.read(location)).read_all())
        except OSError:
            if files.stat(location):
                raise
            return []  # Another worker has found the shard complete at the same time, and has written it.
    return parts


def delete_fragments(directory: str) -> None:
    """Delete the fragments below `directory`, and the directories that this leaves empty."""
    for relative_path in files.list_files(directory):
        location = files.join(directory, relative_path)
        if _FILE_NAME.fullmatch(files.get_name(location)):
            files.delete_file(location)
            files.delete_if_empty(files.get_parent(location))
    files.delete_if_empty(directory)
