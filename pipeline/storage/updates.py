"""Locked and conditional updates of files that users and other processes edit too."""

import contextlib
import fcntl
import os
import random
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import xxhash

from pipeline.storage import files, temp_files, uris
from pipeline.storage.objects import ABSENT, ObjectReader, WriteConflictError

_CONFLICT_TIMEOUT_SECONDS = 60


@contextlib.contextmanager
def lock_file(location: str) -> Iterator[None]:
    """Keep other webly processes on this machine from changing a file. A local file's lock is on its directory."""
    if path := uris.get_local_path(location):
        descriptor = os.open(os.path.dirname(os.path.realpath(path)), os.O_RDONLY)
    else:
        path_hash = xxhash.xxh3_64_hexdigest(uris.resolve_filesystem(location)[1].encode())
        lock_path = os.path.join(tempfile.gettempdir(), f"webly-{os.getuid()}-{path_hash}.lock")
        descriptor = os.open(lock_path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def is_read_only(path: str) -> bool:
    """Return whether `path` has no write permission bits. Unlike `os.access`, this applies to root too."""
    return os.path.exists(path) and not os.stat(path).st_mode & 0o222


def read_or_empty(location: str) -> bytes:
    """Return a file's content, or no bytes if it is absent."""
    try:
        return files.read(location)
    except FileNotFoundError:
        return b""


def _check_unchanged(location: str, current: bytes, expected: bytes) -> None:
    if current != expected:
        raise WriteConflictError(f"{location} was changed by another writer.")


def _append_bytes(path: str, content: bytes) -> None:
    """Append all of `content` or, if the write fails, none of it."""
    with open(path, "ab", buffering=0) as file:
        original_size = file.tell()
        try:
            while content:
                content = content[file.write(content) :]
            temp_files.sync_path(path)
        except BaseException:
            file.truncate(original_size)
            raise


def _update_local_file(path: str, old: bytes, new: bytes) -> None:
    if not os.path.exists(path):
        files.write(path, new)
    elif new.startswith(old):
        _append_bytes(path, new[len(old) :])
    else:
        with files.create_temp_file(os.path.dirname(path)) as temp_path:
            Path(temp_path).write_bytes(new)
            shutil.copymode(path, temp_path)
            _check_unchanged(path, read_or_empty(path), old)
            files.commit_file(temp_path, path)


def _update_object(location: str, old: bytes, new: bytes) -> None:
    client, key = uris.resolve_object(location)
    info = client.get_info(key)
    _check_unchanged(location, ObjectReader(client, info).read() if info else b"", old)
    with files.create_temp_file(uris.get_parent(location)) as temp_path:
        Path(temp_path).write_bytes(new)
        client.upload_file(temp_path, key, info.version if info else ABSENT)


def update_file(location: str, old: bytes, new: bytes) -> None:
    """Atomically change a user's file from `old` to `new`. It keeps its links and permissions.

    An addition to a local file is appended. Any other update raises WriteConflictError if the content is not `old`.
    """
    path = uris.get_local_path(location)
    if uris.is_object(location):
        _update_object(location, old, new)
    elif not path:
        _check_unchanged(location, read_or_empty(location), old)
        files.write(location, new)
    elif is_read_only(path):
        raise PermissionError(f"{location} is read-only. Make it writable.")
    else:
        try:
            _update_local_file(os.path.realpath(path), old, new)
        except OSError as error:
            if error.errno and not error.filename:  # a failed write names no file
                error.filename = location
            raise


def retry_on_conflict[Result](transaction: Callable[[], Result]) -> Result:
    """Call `transaction`, which reads a file and then calls `update_file`, until no other writer intervenes."""
    deadline = time.monotonic() + _CONFLICT_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(WriteConflictError):
            return transaction()
        time.sleep(random.uniform(0, 0.3))
    return transaction()
