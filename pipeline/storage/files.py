"""Reading, listing and atomic writing of local files and remote objects. It re-exports the common URI functions.

Listing and globbing do not use fsspec: its local walk does not follow directory symlinks, its glob rejects patterns
such as `**.mp4`, and S3 and GCS would each need another client library with its own credentials and URI options.
"""

import contextlib
import functools
import json
import mmap
import os
import posixpath
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa
import xxhash
from pyarrow import fs

from pipeline.storage import tar_members, temp_files, uris
from pipeline.storage.credentials import redact_credentials as redact_credentials
from pipeline.storage.directory_scan import DirectoryScan, Stat, scan_directory
from pipeline.storage.hub import client as hub_client
from pipeline.storage.objects import ObjectInfo, ObjectReader
from pipeline.storage.uris import get_name, get_parent, is_uri, join, replace_extension, resolve_filesystem  # noqa: F401

TEMP_FILE_PREFIX = temp_files.PREFIX
READ_ERRORS = (ValueError, pa.ArrowException)  # besides OSError; a failed read from GCS raises ValueError
_CHUNK_BYTES = 8 << 20
_GLOB_REGEXES = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


class FileVersion(NamedTuple):
    """A value that differs after every change of a file's content."""

    size: int
    tag: int | str  # a local file's mtime, or an object's version


def _has_empty_segment(location: str, path: str) -> bool:
    """Return whether `location`, which resolves to `path`, is an object that pyarrow refuses to address."""
    return "//" in path and uris.is_object(location)


def _get_object_info(location: str) -> ObjectInfo | None:
    client, key = uris.resolve_object(location)
    return client.get_info(key)


def open_file(location: str) -> pa.NativeFile:
    """Return a seekable binary reader."""
    filesystem, path = resolve_filesystem(location)
    path, span = tar_members.split_member_path(path)
    if not _has_empty_segment(location, path):
        file = filesystem.open_input_file(path)
    elif info := _get_object_info(location):
        file = pa.PythonFile(ObjectReader(uris.resolve_object(location)[0], info), "r")
    else:
        raise FileNotFoundError(f"There is no object {location}.")
    return tar_members.MemberReader(file, span) if span else file


def download_if_on_hub(location: str) -> str:
    """Return the local copy of an `hf://` file or archive member, after any download. Return any other `location`."""
    if not hub_client.is_hub_uri(location):
        return location
    path = resolve_filesystem(location)[1]
    member_suffix = path.removeprefix(tar_members.split_member_path(path)[0])
    return hub_client.download_file(uris.resolve_object(location)[1]) + member_suffix


@contextlib.contextmanager
def translate_storage_errors(location: str) -> Iterator[None]:
    """Raise OSError for Arrow's errors. It reports some failed requests as ValueError, which means invalid content."""
    try:
        yield
    except pa.ArrowException as error:
        raise OSError(f"{location} could not be read: {error}") from error


def read(location: str) -> bytes:
    """Return a file's content. Raise FileNotFoundError if it is absent, and another OSError if the read fails."""
    with translate_storage_errors(location), open_file(location) as file:
        return file.read()


def read_chunks(location: str, chunk_bytes: int = _CHUNK_BYTES) -> Iterator[bytes]:
    with translate_storage_errors(location), open_file(location) as file:
        while chunk := file.read(chunk_bytes):
            yield chunk


def read_json(location: str) -> Any:
    """Return the document, or None if the file is absent or corrupt. A storage error is raised."""
    try:
        return json.loads(read(location))
    except FileNotFoundError, json.JSONDecodeError, UnicodeDecodeError:
        return None


def map_file(location: str) -> Any:
    """Return a file's content as a buffer that slices like bytes. A local file is memory-mapped."""
    if is_uri(location) or not os.path.getsize(location):
        return read(location)
    with open(location, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def compute_checksum(location: str) -> str:
    digest = xxhash.xxh3_64()
    for chunk in read_chunks(location):
        digest.update(chunk)
    return digest.hexdigest()


@functools.cache
def _prepare_upload_directory() -> str:
    directory = tempfile.gettempdir()
    temp_files.remove_stale_temp_files(directory)
    return directory


def _prepare_temp_directory(directory: str) -> str:
    path = os.path.abspath(uris.get_local_path(directory) or _prepare_upload_directory())
    os.makedirs(path, exist_ok=True)
    return path


def create_temp_file(directory: str) -> contextlib.AbstractContextManager[str]:
    """Yield the path of a local file that `commit_file` can move into `directory`. Otherwise it is removed on exit."""
    return temp_files.create_named_temp_file(_prepare_temp_directory(directory))


def remove_stale_temp_files(directory: str) -> None:
    """Delete the temporary files that killed processes left in `directory`. Object stores never have any."""
    if path := uris.get_local_path(directory):
        temp_files.remove_stale_temp_files(path)


def commit_file(temp_path: str, location: str) -> None:
    """Move a temporary file to `location` atomically: by a rename on a disk, and by one upload on an object store."""
    filesystem, path = resolve_filesystem(location)
    if isinstance(filesystem, fs.LocalFileSystem):
        temp_files.commit_temp_file(temp_path, path)
    elif uris.is_object(location):
        client, key = uris.resolve_object(location)
        client.upload_file(temp_path, key)
    else:  # closing pyarrow's stream commits it, even after an error
        remote_temp_path = posixpath.join(posixpath.dirname(path), temp_files.generate_name())
        with open(temp_path, "rb") as file, filesystem.open_output_stream(remote_temp_path, compression=None) as stream:
            shutil.copyfileobj(file, stream, _CHUNK_BYTES)
        filesystem.move(remote_temp_path, path)


@contextlib.contextmanager
def open_atomic(location: str) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `location` if the block exits without an error."""
    with temp_files.create_unnamed_temp_file(_prepare_temp_directory(get_parent(location))) as temp_path:
        with open(temp_path, "wb") as file:
            yield file
        commit_file(temp_path, location)


def write(location: str, content: bytes) -> None:
    with open_atomic(location) as file:
        file.write(content)


def write_json(location: str, document: Any) -> None:
    write(location, json.dumps(document, indent=1, ensure_ascii=False).encode())


def copy_file(source: str, location: str) -> None:
    with open_atomic(location) as file:
        file.writelines(read_chunks(source))


def truncate_mtime(location: str, mtime: int) -> int:
    """Return `mtime` at the precision of `stat`. S3's HEAD gives seconds, while its LIST may give milliseconds."""
    return mtime - mtime % 1_000_000_000 if location.startswith("s3://") else mtime


def stat(location: str) -> Stat | None:
    """Return a file's size and modification time, or None if there is no such file."""
    filesystem, path = resolve_filesystem(location)
    path, span = tar_members.split_member_path(path)
    if _has_empty_segment(location, path):
        object_info = _get_object_info(location)
        return Stat(span[1] if span else object_info.size, object_info.mtime) if object_info else None
    info = filesystem.get_file_info(path)
    return Stat(span[1] if span else info.size, info.mtime_ns or 0) if info.is_file else None


def get_version(location: str) -> FileVersion | None:
    """Return None if there is no such file."""
    if uris.is_object(location):
        info = _get_object_info(location)
        return FileVersion(info.size, info.version) if info else None
    file_stat = stat(location)
    return FileVersion(*file_stat) if file_stat else None


def is_directory(location: str) -> bool:
    filesystem, path = resolve_filesystem(location)
    if _has_empty_segment(location, path):
        return any(_list_objects(location, recursive=True))
    return filesystem.get_file_info(path).type == fs.FileType.Directory


def is_same_file(first: str, second: str) -> bool:
    """Return whether two locations refer to one file, following links."""
    if is_uri(first) or is_uri(second):
        return resolve_filesystem(first)[1] == resolve_filesystem(second)[1]
    return os.path.exists(first) and os.path.exists(second) and os.path.samefile(first, second)


def _list_objects(location: str, recursive: bool) -> Iterator[tuple[str, ObjectInfo]]:
    """Yield each object below an S3 or GCS URI, with its path relative to the URI."""
    client, key = uris.resolve_object(location)
    prefix = f"{key}/" if key else ""
    for info in client.list_objects(prefix, recursive):
        if not info.key.endswith("/"):  # a directory marker
            yield info.key.removeprefix(prefix), info


def _decode_path(info: fs.FileInfo) -> str:
    try:
        return info.path
    except UnicodeDecodeError as error:  # it is still listed, so that it is reported as unreadable
        return error.object.decode(errors="backslashreplace")


def list_files(location: str, recursive: bool = True) -> dict[str, Stat]:
    """Return the `stat` of every file below a directory, by relative path. A missing directory is empty."""
    filesystem, path = resolve_filesystem(location)
    if isinstance(filesystem, fs.LocalFileSystem):
        return scan_directory(path, recursive).files
    if _has_empty_segment(location, path):
        entries = [(name, info.size, info.mtime) for name, info in _list_objects(location, recursive)]
    else:
        start = len(path.rstrip("/")) + 1
        infos = filesystem.get_file_info(fs.FileSelector(path, allow_not_found=True, recursive=recursive))
        entries = [(_decode_path(info)[start:], info.size, info.mtime_ns or 0) for info in infos if info.is_file]
    return {name: Stat(size, truncate_mtime(location, mtime)) for name, size, mtime in entries}


def scan_location(location: str, recursive: bool) -> DirectoryScan:
    """List a directory with its dangling links, or a bucket with its checksums, in one request per 1,000 objects."""
    if path := uris.get_local_path(location):
        return scan_directory(path, recursive)
    if not uris.is_object(location):
        return DirectoryScan(list_files(location, recursive))
    scan = DirectoryScan()
    for path, info in _list_objects(location, recursive):
        scan.files[path] = Stat(info.size, info.mtime)
        scan.checksums[path] = info.checksum
    return scan


def find_root(location: str) -> str:
    """Return `location` if it is a directory, and otherwise its deepest ancestor without a wildcard."""
    root = location if is_directory(location) else get_parent(location)
    while re.search(r"[*?\[]", uris.split_query(root)[0]) and not is_directory(root):
        root = get_parent(root)
    return root


def find_files(
    location: str, list_directory: Callable[[str, bool], dict[str, Stat]] = list_files
) -> tuple[str, dict[str, Stat]]:
    """Return the root of a directory, file or glob, and the files that it matches by their paths below the root."""
    root = find_root(location)
    if root == location:
        return root, list_directory(root, True)
    if file_stat := stat(location):
        return root, {get_name(location): file_stat}
    pattern = uris.split_query(location)[0][len(uris.split_query(root)[0]) :].lstrip("/")
    parts = re.split(r"(\*\*/?|\*|\?|\[[^\]/]+\])", pattern)  # literals alternate with wildcards
    if len(parts) == 1:
        return root, {}
    parts[::2] = map(re.escape, parts[::2])
    parts[1::2] = [_GLOB_REGEXES.get(wildcard, wildcard.replace("[!", "[^")) for wildcard in parts[1::2]]
    regex = re.compile("".join(parts))
    candidates = list_directory(root, "/" in pattern or "**" in pattern)
    return root, {path: file_stat for path, file_stat in candidates.items() if regex.fullmatch(path)}


def delete_file(location: str) -> None:
    filesystem, path = resolve_filesystem(location)
    with contextlib.suppress(FileNotFoundError):
        filesystem.delete_file(path)


def delete_if_empty(directory: str) -> None:
    """Remove an empty local directory. On an object store, deleting a directory would be recursive."""
    if path := uris.get_local_path(directory):
        with contextlib.suppress(OSError):
            os.rmdir(path)


def delete_tree(directory: str) -> None:
    """Delete `directory` with everything below it, if it exists."""
    filesystem, path = resolve_filesystem(directory)
    if filesystem.get_file_info(path).type == fs.FileType.Directory:
        filesystem.delete_dir(path)
