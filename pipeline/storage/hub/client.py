"""The read-only `BucketClient` for `hf://datasets`, whose keys are `OWNER/NAME[@REVISION]/PATH`.

The library's own `HfFileSystem` streams without a cache, and lists the repository again in every process.
"""

import re
from collections.abc import Iterator
from typing import Any, NoReturn

import pyarrow as pa
import xxhash
from pyarrow import fs

from pipeline.errors import InputError
from pipeline.storage.hub.snapshots import Snapshot, open_snapshot
from pipeline.storage.objects import ObjectInfo

_BUCKET = "datasets"
_URI_FORMAT = "hf://datasets/OWNER/NAME[@REVISION][/PATH]"


def is_hub_uri(location: str) -> bool:
    return location.startswith("hf://")


def _parse_key(key: str) -> Any:
    import huggingface_hub

    try:
        return huggingface_hub.parse_hf_uri(f"hf://{_BUCKET}/{key}")
    except huggingface_hub.errors.HfUriError:
        raise InputError(f"Invalid URI hf://{_BUCKET}/{key}: expected {_URI_FORMAT}.") from None


def get_dataset_root(location: str) -> str:
    """Return the URI of the data set, with any revision, that `location` is in."""
    location = location.rstrip("/")
    return location.removesuffix(_parse_key(location.removeprefix(f"hf://{_BUCKET}/")).path_in_repo).rstrip("/")


def convert_web_url(url: str) -> str | None:
    """Return the `hf://` URI for the address of a data set's web page, or None for any other URL."""
    import huggingface_hub

    try:
        uri = huggingface_hub.parse_hf_uri(url)
    except huggingface_hub.errors.HfUriError:
        return None
    return uri.to_uri() if uri.type == "dataset" else None


def _resolve_key(key: str) -> tuple[Snapshot, str]:
    """Return the commit that `key` refers to, and the path within it."""
    uri = _parse_key(key)
    return open_snapshot(uri.id, uri.revision or "main"), uri.path_in_repo


def _build_info(key: str, size: int, content_hash: str) -> ObjectInfo:
    """The hub lists no modification times. A number that changes with the content, and only then, replaces them."""
    return ObjectInfo(key, size, xxhash.xxh3_64_intdigest(content_hash.encode()) >> 2, content_hash, content_hash)


def _reject_write(*arguments: Any, **options: Any) -> NoReturn:
    raise InputError("hf:// locations are read-only. Write to a directory or a bucket, and use `hf upload`.")


def download_file(key: str) -> str:
    """Return the file's local path, which has the same name."""
    snapshot, path = _resolve_key(key)
    if path not in snapshot.files:
        raise FileNotFoundError(f"There is no file hf://{_BUCKET}/{key}.")
    return snapshot.download_file(path)


class HubClient:
    def __init__(self, uri: str) -> None:
        """`uri` has no key."""
        if uri != f"hf://{_BUCKET}":
            has_query = re.match(rf"hf://{_BUCKET}\?", uri)
            problem = "it has a `?`, which is neither an option nor a wildcard there" if has_query else f"it has {uri}"
            raise InputError(f"Invalid hf:// URI: expected {_URI_FORMAT}, but {problem}.")
        self.filesystem = fs.PyFileSystem(_HubHandler(self))

    def list_objects(self, prefix: str, recursive: bool) -> Iterator[ObjectInfo]:
        """`prefix` is a directory's key, with a trailing slash."""
        snapshot, directory = _resolve_key(prefix)
        path_prefix = f"{directory}/" if directory else ""
        for path, (size, content_hash) in snapshot.files.items():
            name = path[len(path_prefix) :]
            if path.startswith(path_prefix) and (recursive or "/" not in name):
                yield _build_info(prefix + name, size, content_hash)

    def get_info(self, key: str) -> ObjectInfo | None:
        snapshot, path = _resolve_key(key)
        return _build_info(key, *snapshot.files[path]) if path in snapshot.files else None

    def read_range(self, key: str, offset: int, size: int) -> bytes:
        with pa.OSFile(download_file(key)) as file:
            return file.read_at(size, offset)

    def upload_file(self, path: str, key: str, expected_version: str | None = None) -> None:
        _reject_write()


def _get_key(path: str) -> str:
    return path.partition("/")[2]


def _build_file_info(info: ObjectInfo) -> fs.FileInfo:
    return fs.FileInfo(f"{_BUCKET}/{info.key}", fs.FileType.File, size=info.size, mtime_ns=info.mtime)


class _HubHandler(fs.FileSystemHandler):
    """pyarrow's file system interface, in which a path is `datasets/KEY`."""

    def __init__(self, client: HubClient) -> None:
        self._client = client

    def get_type_name(self) -> str:
        return "hf"

    def normalize_path(self, path: str) -> str:
        return path

    def _get_path_info(self, path: str) -> fs.FileInfo:
        if info := self._client.get_info(_get_key(path)):
            return _build_file_info(info)
        snapshot, directory = _resolve_key(_get_key(path))
        return fs.FileInfo(path, fs.FileType.Directory if directory in snapshot.directories else fs.FileType.NotFound)

    def get_file_info(self, paths: list[str]) -> list[fs.FileInfo]:
        return list(map(self._get_path_info, paths))

    def get_file_info_selector(self, selector: fs.FileSelector) -> list[fs.FileInfo]:
        infos = self._client.list_objects(f"{_get_key(selector.base_dir)}/", selector.recursive)
        return list(map(_build_file_info, infos))

    def open_input_file(self, path: str) -> pa.NativeFile:
        return pa.OSFile(download_file(_get_key(path)))

    open_input_stream = open_input_file
    open_output_stream = open_append_stream = create_dir = move = copy_file = _reject_write
    delete_file = delete_dir = delete_dir_contents = delete_root_dir_contents = _reject_write
