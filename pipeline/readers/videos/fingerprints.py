"""Hashes that identify a video's content with few reads."""

import contextlib
from collections.abc import Collection
from typing import Any

import xxhash

from pipeline.storage import files
from pipeline.storage.checksums import compute_etags

MAX_FULL_PROBE_BYTES = 1 << 22
_RANGE_BYTES = 1 << 16

Identity = tuple[int, int | None]  # the catalog's `input` and `probe`


def compute_fingerprint(file: Any) -> str:
    """Return a hash of the file's size and of three ranges: the start, the middle and the end."""
    size = file.size()
    digest = xxhash.xxh3_64(str(size).encode())
    if size <= 3 * _RANGE_BYTES:
        digest.update(file.read_at(size, 0))
    else:
        for start in (0, size // 2, size - _RANGE_BYTES):
            digest.update(file.read_at(_RANGE_BYTES, start))
    return digest.hexdigest()


def _compute_probe(file: Any) -> int:
    """Return a hash of all of a small file, or of 64 ranges of a large one, for changes that a fingerprint misses."""
    size = file.size()
    if size <= MAX_FULL_PROBE_BYTES:
        return xxhash.xxh3_64_intdigest(file.read_at(size, 0))
    return xxhash.xxh3_64_intdigest(b"".join(file.read_at(4096, size * index // 64) for index in range(64)))


def hash_input(video_id: str, fingerprint: str) -> int:
    return xxhash.xxh3_64_intdigest(f"{video_id}\n{fingerprint}".encode())


def identify_open_files(video_id: str, video: Any, audio: Any | None, is_local: bool) -> Identity:
    fingerprint = " ".join(compute_fingerprint(file) for file in (video, audio) if file is not None)
    return hash_input(video_id, fingerprint), _compute_probe(video) if is_local else None


def identify_video(
    video_id: str, location: str, audio_location: str | None, checksum: str, known_inputs: Collection[int]
) -> Identity:
    """Return the video's identity. With a `checksum` from an object store's listing, the file need not be read.

    `known_inputs` are the output's inputs for this id. One that matches the content is reused, so that a video keeps
    its features after it moves between a disk and an object store, or was cataloged by another method.
    """
    checksum_input = hash_input(video_id, checksum) if checksum and not audio_location else None
    if checksum_input and (not known_inputs or checksum_input in known_inputs):
        return checksum_input, None
    with files.translate_storage_errors(location), contextlib.ExitStack() as stack:
        video = stack.enter_context(files.open_file(location))
        audio = stack.enter_context(files.open_file(audio_location)) if audio_location else None
        content_input, probe = identify_open_files(video_id, video, audio, not files.is_uri(location))
    if content_input in known_inputs:
        return content_input, probe
    if known_inputs and not audio_location:
        for computed_checksum in compute_etags(location):
            if (candidate := hash_input(video_id, computed_checksum)) in known_inputs:
                return candidate, probe
    return checksum_input or content_input, probe
