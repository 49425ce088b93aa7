"""Listing of a local directory that follows symlinks and skips cycles."""

import heapq
import os
import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


class Stat(NamedTuple):
    size: int
    mtime: int  # nanoseconds

    def __repr__(self) -> str:
        return f"Stat(size={self[0]}, mtime={self[1]})"  # hashed into a catalog's stamp, so this text must not change


@dataclass(frozen=True)
class DirectoryScan:
    """All paths are relative to the scanned directory."""

    files: dict[str, Stat] = field(default_factory=dict)
    dangling_links: list[str] = field(default_factory=list)
    checksums: dict[str, str] = field(default_factory=dict)  # if an object store lists them


class _Directory(NamedTuple):
    """Of several paths to one directory, the smallest by these fields is used, so that ids are deterministic."""

    is_hidden: bool
    link_count: int  # symlinks in the path
    prefix: str  # the path relative to the root, with a trailing slash
    path: str
    inode: tuple[int, int]  # the device and the inode number


def scan_directory(root: str, recursive: bool = True) -> DirectoryScan:
    """List the files below `root`, with one system call per file. A missing directory is empty."""
    scan = DirectoryScan()
    queue = [_Directory(is_hidden=False, link_count=0, prefix="", path=root, inode=(0, 0))]
    visited: set[tuple[int, int]] = set()
    while queue:
        directory = heapq.heappop(queue)
        if directory.inode in visited:
            continue
        visited.add(directory.inode)
        subdirectories = _read_directory(directory, scan)
        if not recursive:
            break
        if subdirectories and not directory.prefix:  # a link to the root or to one of its ancestors is a cycle
            real_root = Path(root).resolve()
            visited |= {(info.st_dev, info.st_ino) for info in map(os.stat, [real_root, *real_root.parents])}
        for subdirectory in subdirectories:
            heapq.heappush(queue, subdirectory)
    return scan


def _read_directory(directory: _Directory, scan: DirectoryScan) -> list[_Directory]:
    """Add the files of `directory` to `scan`, and return its subdirectories."""
    try:
        entries = list(os.scandir(directory.path))
    except FileNotFoundError, NotADirectoryError:
        return []
    subdirectories = []
    while entries:
        entry = entries.pop()  # an entry caches its `stat` result, which takes too much memory for a large directory
        name = entry.name
        if not name.isascii():  # a name that is not UTF-8 is still listed, so that it is reported as unreadable
            name = os.fsencode(name).decode(errors="backslashreplace")
        path = directory.prefix + name
        try:
            info = entry.stat()
        except OSError as error:
            if entry.is_symlink():
                scan.dangling_links.append(path)
            elif not isinstance(error, FileNotFoundError):
                raise
            continue
        if stat.S_ISREG(info.st_mode):
            scan.files[path] = Stat(info.st_size, info.st_mtime_ns)
        elif stat.S_ISDIR(info.st_mode):
            is_hidden = directory.is_hidden or name.startswith(".")
            link_count = directory.link_count + entry.is_symlink()
            subdirectories.append(_Directory(is_hidden, link_count, path + "/", entry.path, (info.st_dev, info.st_ino)))
    return subdirectories
