"""Parsing of locations, which are local paths or URIs, and their resolution to file systems."""

import functools
import posixpath
from collections.abc import Callable

from pyarrow import fs

from pipeline.errors import InputError
from pipeline.storage import tar_members
from pipeline.storage.credentials import check_no_credentials
from pipeline.storage.gcs import GcsClient
from pipeline.storage.hub.client import HubClient
from pipeline.storage.objects import BucketClient
from pipeline.storage.s3 import S3Client

_CLIENT_TYPES: dict[str, Callable[[str], BucketClient]] = {
    "s3": S3Client,
    "gs": GcsClient,
    "gcs": GcsClient,
    "hf": HubClient,
}


def is_uri(location: str) -> bool:
    return "://" in location


def is_object(location: str) -> bool:
    """Return whether `location` is on S3, GCS or the Hugging Face Hub."""
    return is_uri(location) and location.partition("://")[0] in _CLIENT_TYPES


def split_query(location: str) -> tuple[str, str]:
    """Return `location` without its query, and the query with its `?`. A local path has no query."""
    if not is_uri(location):
        return location, ""
    path, separator, query = location.partition("?")
    return path, separator + query


def join(location: str, *parts: str) -> str:
    """Append `parts` to the path of `location`. A URI's query, such as `?endpoint_override=`, stays at its end."""
    if not is_uri(location):
        return posixpath.join(location, *parts)
    path, query = split_query(location)
    for part in parts:  # a part that starts with `/` is still relative: it comes from a key that contains `//`
        path = path.removesuffix("/") + "/" + part.replace("%", "%25").replace("?", "%3F")
    return path + query


def get_parent(location: str) -> str:
    path, query = split_query(location)
    return posixpath.dirname(path) + query


def get_name(location: str) -> str:
    return posixpath.basename(split_query(location)[0].rstrip("/"))


def replace_extension(location: str, extension: str) -> str:
    path, query = split_query(location)
    return f"{path.rpartition('.')[0]}.{extension}{query}"


@functools.cache
def _open_client(root: str) -> BucketClient:
    return _CLIENT_TYPES[root.partition("://")[0]](root)


@functools.cache
def _open_filesystem(root: str) -> fs.FileSystem:
    return _open_client(root).filesystem if is_object(root) else fs.FileSystem.from_uri(root)[0]


def _split_uri(uri: str) -> tuple[str, str, str]:
    """Return the URI without its key, the bucket, and the key."""
    check_no_credentials(uri)
    path, query = split_query(uri)
    scheme, _, rest = path.partition("://")
    if scheme.lower() in ("http", "https"):
        raise InputError(
            f"Cannot read {uri} as a file. To download web videos, write their URLs in a text file, one per line, "
            "and set `urls: FILE` in the job in place of `videos`."
        )
    authority, _, key = rest.partition("/")
    key = key.replace("%3F", "?").replace("%25", "%")
    return f"{scheme}://{authority}{query}", authority.rpartition("@")[2], key.rstrip("/")


def resolve_object(location: str) -> tuple[BucketClient, str]:
    """Return the bucket's client and the key; for a member of an archive, the archive's key."""
    root, _, key = _split_uri(location)
    return _open_client(root), tar_members.split_member_path(key)[0]


def resolve_filesystem(location: str) -> tuple[fs.FileSystem, str]:
    """Return the file system of `location`, and the path within it."""
    if not is_uri(location):
        return fs.LocalFileSystem(), location
    root, bucket, key = _split_uri(location)
    if root.startswith("file://"):
        return fs.LocalFileSystem(), "/" + key
    return _open_filesystem(root), f"{bucket}/{key}".rstrip("/")


def get_local_path(location: str) -> str | None:
    """Return the non-empty path of a local file or a `file://` URI, and None for a remote location."""
    filesystem, path = resolve_filesystem(location)
    return (path or ".") if isinstance(filesystem, fs.LocalFileSystem) else None
