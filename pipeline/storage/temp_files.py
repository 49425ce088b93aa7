"""Temporary local files, which make writes atomic."""

import contextlib
import errno
import fcntl
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path

PREFIX = ".partial-"
_NAME = re.compile(rf"{re.escape(PREFIX)}[0-9a-f]{{8}}-draft")
_DESCRIPTOR_DIRECTORY = "/proc/self/fd"


def is_temp_file(path: str) -> bool:
    return bool(_NAME.fullmatch(os.path.basename(path)))


def generate_name() -> str:
    return f"{PREFIX}{uuid.uuid4().hex[:8]}-draft"


@contextlib.contextmanager
def create_named_temp_file(directory: str) -> Iterator[str]:
    """Yield the path of an empty file, which is removed on exit. Its lock shows that its writer is alive."""
    while True:
        path = os.path.join(directory, generate_name())
        with open(path, "xb") as file:
            try:
                with contextlib.suppress(OSError):  # some network file systems have no locks
                    fcntl.flock(file, fcntl.LOCK_EX)
                if os.path.exists(path):  # `remove_stale_temp_files` may have run before the lock was taken
                    yield path
                    return
            finally:
                Path(path).unlink(missing_ok=True)


def _open_unnamed_file(directory: str) -> int | None:
    """Return a descriptor, or None if the platform or the file system lacks O_TMPFILE."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_DESCRIPTOR_DIRECTORY):
        with contextlib.suppress(OSError):
            return os.open(directory, os.O_TMPFILE | os.O_RDWR, 0o666)
    return None


@contextlib.contextmanager
def create_unnamed_temp_file(directory: str) -> Iterator[str]:
    """Yield a path, valid in this process, of a file that the kernel frees even after SIGKILL, if it supports that."""
    descriptor = _open_unnamed_file(directory)
    if descriptor is None:
        with create_named_temp_file(directory) as path:
            yield path
        return
    try:
        yield f"{_DESCRIPTOR_DIRECTORY}/{descriptor}"
    finally:
        os.close(descriptor)


def sync_path(path: str) -> None:
    """Flush a file or directory, so that a power failure cannot leave a manifest that names unwritten files."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot sync a directory
            raise
    finally:
        os.close(descriptor)


def commit_temp_file(temp_path: str, target_path: str) -> None:
    """Atomically and durably replace `target_path` with a temporary file on the same file system."""
    directory = os.path.dirname(os.path.abspath(target_path))
    sync_path(temp_path)
    if os.path.dirname(temp_path) == _DESCRIPTOR_DIRECTORY:
        link_path = os.path.join(directory, generate_name())
        with open(temp_path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                os.link(temp_path, link_path, follow_symlinks=True)
                os.replace(link_path, target_path)
            finally:
                Path(link_path).unlink(missing_ok=True)
    else:
        os.replace(temp_path, target_path)
    sync_path(directory)


def remove_stale_temp_files(directory: str) -> None:
    """Delete the temporary files in `directory` whose writers have died."""
    with contextlib.suppress(OSError):
        for name in filter(_NAME.fullmatch, os.listdir(directory)):
            path = os.path.join(directory, name)
            with contextlib.suppress(OSError), open(path, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                os.remove(path)
