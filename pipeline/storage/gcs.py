"""The `BucketClient` for Google Cloud Storage, through its JSON API."""

import base64
import functools
import itertools
import os
import random
import time
import urllib.request
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any
from urllib.parse import parse_qsl, quote, urlsplit

from pyarrow import fs

from pipeline.storage.objects import ObjectInfo, WriteConflictError, get_endpoint_url, to_nanoseconds

_SCOPES = ["https://www.googleapis.com/auth/devstorage.read_write"]
_FIELDS = "name,size,updated,md5Hash,generation"
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_TIMEOUT_SECONDS = 60
_RETRY_LIMIT_SECONDS = 120  # unless the URI has `retry_limit_seconds`
_MAX_BACKOFF_SECONDS = 16


def _build_info(fields: dict[str, str]) -> ObjectInfo:
    checksum = base64.b64decode(fields.get("md5Hash", "")).hex()  # a composite object has none
    mtime = to_nanoseconds(datetime.fromisoformat(fields["updated"]))
    return ObjectInfo(fields["name"], int(fields["size"]), mtime, checksum, fields.get("generation", ""))


class GcsClient:
    def __init__(self, uri: str) -> None:
        """`uri` has the bucket and the options, and no key."""
        parts = urlsplit(uri)
        options = dict(parse_qsl(parts.query))
        self._bucket = parts.netloc.rpartition("@")[2]
        self._is_anonymous = parts.username == "anonymous"
        self._retry_limit = float(options.get("retry_limit_seconds", _RETRY_LIMIT_SECONDS))
        endpoint = get_endpoint_url(options) or "https://storage.googleapis.com"
        self._objects_url = f"{endpoint}/storage/v1/b/{self._bucket}/o"
        self._upload_url = f"{endpoint}/upload/storage/v1/b/{self._bucket}/o"
        if proxy_url := urllib.request.getproxies().get("http"):
            os.environ.setdefault("http_proxy", proxy_url)  # pyarrow's libcurl ignores the upper-case HTTP_PROXY
        self.filesystem = fs.FileSystem.from_uri(uri)[0]

    @functools.cached_property
    def _session(self) -> Any:
        import google.auth
        from google.auth.credentials import AnonymousCredentials
        from google.auth.transport.requests import AuthorizedSession

        credentials = AnonymousCredentials() if self._is_anonymous else google.auth.default(_SCOPES)[0]
        # The session's own retry after a 401 would send a file body that is already consumed.
        return AuthorizedSession(credentials, max_refresh_attempts=0)

    def _send_with_retries(self, key: str, action: str, send: Callable[[], Any], accepted: tuple[int, ...] = ()) -> Any:
        """Return the first response of `send` that is a success or has an `accepted` status."""
        import requests
        from google.auth.exceptions import GoogleAuthError, TransportError

        message = f"gs://{self._bucket}/{key} could not be {action}"
        deadline = time.monotonic() + self._retry_limit
        for attempt in itertools.count():
            try:
                response = send()
            except (requests.RequestException, TransportError) as error:
                cause = str(error)
            except GoogleAuthError as error:
                raise OSError(f"{message}: {error}") from error
            else:
                if response.status_code < 300 or response.status_code in accepted:
                    return response
                cause = f"HTTP {response.status_code} {' '.join(response.text.split())[:300]}"
                if response.status_code not in _TRANSIENT_STATUSES:
                    break
            if (remaining := deadline - time.monotonic()) <= 0:
                break
            time.sleep(min(random.uniform(0.1, 0.2) * 2 ** min(attempt, 10), _MAX_BACKOFF_SECONDS, remaining))
        raise OSError(f"{message}: {cause}")

    def _get_resource(self, key: str, action: str, url: str, accepted: tuple[int, ...] = (), **options: Any) -> Any:
        return self._send_with_retries(
            key, action, lambda: self._session.get(url, timeout=_TIMEOUT_SECONDS, **options), accepted
        )

    def _build_object_url(self, key: str) -> str:
        return f"{self._objects_url}/{quote(key, safe='')}"

    def list_objects(self, prefix: str, recursive: bool) -> Iterator[ObjectInfo]:
        parameters = {"prefix": prefix, "fields": f"nextPageToken,items({_FIELDS})"}
        parameters |= {} if recursive else {"delimiter": "/"}
        while True:
            page = self._get_resource(prefix, "listed", self._objects_url, params=parameters).json()
            yield from map(_build_info, page.get("items", ()))
            if not page.get("nextPageToken"):
                return
            parameters["pageToken"] = page["nextPageToken"]

    def get_info(self, key: str) -> ObjectInfo | None:
        response = self._get_resource(key, "read", self._build_object_url(key), (404,), params={"fields": _FIELDS})
        return None if response.status_code == 404 else _build_info(response.json())

    def read_range(self, key: str, offset: int, size: int) -> bytes:
        headers = {"Range": f"bytes={offset}-{offset + size - 1}"}
        url = self._build_object_url(key)
        return self._get_resource(key, "read", url, params={"alt": "media"}, headers=headers).content

    def upload_file(self, path: str, key: str, expected_version: str | None = None) -> None:
        """Use a resumable upload, which commits only once it has the declared number of bytes."""
        size = os.path.getsize(path)
        parameters = {"uploadType": "resumable", "name": key}
        if expected_version is not None:
            parameters["ifGenerationMatch"] = expected_version or "0"

        def send_file() -> Any:
            response = self._session.post(self._upload_url, params=parameters, json={}, timeout=_TIMEOUT_SECONDS)
            if not response.ok:
                return response
            headers = {"Content-Range": f"bytes 0-{size - 1}/{size}" if size else "bytes */0"}
            with open(path, "rb") as file:
                body = file if size else b""
                return self._session.put(response.headers["Location"], body, headers=headers, timeout=_TIMEOUT_SECONDS)

        if self._send_with_retries(key, "written", send_file, (412,)).status_code == 412:
            raise WriteConflictError(f"gs://{self._bucket}/{key} was changed by another writer.")
