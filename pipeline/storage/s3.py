"""The `BucketClient` for S3 and compatible servers. boto3 is imported on first use, since readers seldom need it."""

import contextlib
import functools
import logging
import os
import urllib.request
from collections.abc import Iterator
from datetime import datetime
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from pyarrow import fs

from pipeline.storage.objects import ABSENT, ObjectInfo, WriteConflictError, get_endpoint_url, to_nanoseconds

_MULTIPART_THRESHOLD = 256 << 20  # bytes; a killed single request leaves no parts in the bucket
_MAX_CONNECTIONS = 64
_CONFLICT_CODES = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")

_log = logging.getLogger(__name__)


def _parse_timestamp(text: str) -> datetime:
    """Parse a listing's ISO 8601 time much faster than botocore does."""
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        from botocore.utils import parse_timestamp

        return parse_timestamp(text)


def _build_proxy_options(proxy_url: str) -> dict[str, Any]:
    proxy = urlsplit(proxy_url if "://" in proxy_url else f"http://{proxy_url}")
    return {
        "scheme": proxy.scheme,
        "host": proxy.hostname,
        "port": proxy.port or (443 if proxy.scheme == "https" else 80),
        "username": unquote(proxy.username or ""),
        "password": unquote(proxy.password or ""),
    }


def _build_info(key: str, size: int, fields: dict[str, Any]) -> ObjectInfo:
    etag = fields.get("ETag", "")
    return ObjectInfo(key, size, to_nanoseconds(fields["LastModified"]), etag.strip('"'), etag)


class S3Client:
    def __init__(self, uri: str) -> None:
        """`uri` has the bucket and the options, and no key."""
        parts = urlsplit(uri)
        self._bucket = parts.netloc.rpartition("@")[2]
        self._options = dict(parse_qsl(parts.query))
        self._supports_conditions = True
        self.filesystem = self._create_proxied_filesystem() or fs.FileSystem.from_uri(uri)[0]

    def _create_client(self, region: str | None) -> Any:
        import boto3
        import botocore.config
        import botocore.session

        session = botocore.session.get_session()
        session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=_parse_timestamp)
        config = botocore.config.Config(
            signature_version=None if session.get_credentials() else botocore.UNSIGNED,
            max_pool_connections=_MAX_CONNECTIONS,
            request_checksum_calculation="when_required",  # many compatible servers reject checksum trailers
            response_checksum_validation="when_required",
        )
        verify: str | bool | None = self._options.get("tls_ca_file_path") or self._options.get("tls_ca_dir_path")
        if self._options.get("tls_verify_certificates", "").lower() in ("0", "false"):
            verify = False
        return boto3.Session(botocore_session=session).client(
            "s3", region or None, endpoint_url=get_endpoint_url(self._options), verify=verify, config=config
        )

    @functools.cached_property
    def _client(self) -> Any:
        return self._create_client(self.filesystem.region)

    @contextlib.contextmanager
    def _translate_errors(self, key: str, action: str) -> Iterator[None]:
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield
        except (Boto3Error, BotoCoreError, ClientError) as error:
            raise OSError(f"s3://{self._bucket}/{key} could not be {action}: {error}") from error

    def _find_region(self, client: Any) -> str:
        with self._translate_errors("", "reached"):
            try:
                response = client.head_bucket(Bucket=self._bucket)
            except client.exceptions.ClientError as error:  # a refusal names the region too
                response = error.response
        return response["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region") or client.meta.region_name

    def _create_proxied_filesystem(self) -> fs.FileSystem | None:
        """Return None unless botocore would use a proxy. pyarrow ignores the proxy environment variables."""
        if not urllib.request.getproxies().keys() & {"http", "https"}:
            return None
        from botocore.utils import get_environ_proxies

        client = self._create_client(self._options.get("region"))
        endpoint = urlsplit(client.meta.endpoint_url)
        proxy_url = get_environ_proxies(client.meta.endpoint_url).get(endpoint.scheme)
        if not proxy_url:
            return None
        is_default_endpoint = "endpoint_override" not in self._options and endpoint.netloc.endswith(".amazonaws.com")
        return fs.S3FileSystem(
            region=self._options.get("region") or self._find_region(client),
            scheme=endpoint.scheme,
            endpoint_override=None if is_default_endpoint else endpoint.netloc + endpoint.path,
            proxy_options=_build_proxy_options(proxy_url),
            tls_ca_file_path=self._options.get("tls_ca_file_path"),
        )

    def list_objects(self, prefix: str, recursive: bool) -> Iterator[ObjectInfo]:
        parameters = {"Bucket": self._bucket, "Prefix": prefix} | ({} if recursive else {"Delimiter": "/"})
        with self._translate_errors(prefix, "listed"):
            for page in self._client.get_paginator("list_objects_v2").paginate(**parameters):
                for fields in page.get("Contents", ()):
                    yield _build_info(fields["Key"], fields["Size"], fields)

    def get_info(self, key: str) -> ObjectInfo | None:
        with self._translate_errors(key, "read"):
            try:
                fields = self._client.head_object(Bucket=self._bucket, Key=key)
            except self._client.exceptions.ClientError as error:
                if error.response["ResponseMetadata"]["HTTPStatusCode"] == 404:
                    return None
                raise
        return _build_info(key, fields["ContentLength"], fields)

    def read_range(self, key: str, offset: int, size: int) -> bytes:
        with self._translate_errors(key, "read"):
            byte_range = f"bytes={offset}-{offset + size - 1}"
            return self._client.get_object(Bucket=self._bucket, Key=key, Range=byte_range)["Body"].read()

    def _put_object(self, path: str, key: str, **conditions: str) -> None:
        with open(path, "rb") as file:
            self._client.put_object(Bucket=self._bucket, Key=key, Body=file, **conditions)

    def _put_conditionally(self, path: str, key: str, expected_version: str) -> None:
        condition = {"IfNoneMatch": "*"} if expected_version == ABSENT else {"IfMatch": expected_version}
        try:
            self._put_object(path, key, **condition)
        except self._client.exceptions.ClientError as error:
            code = error.response["Error"].get("Code")
            if code in _CONFLICT_CODES:
                raise WriteConflictError(f"s3://{self._bucket}/{key} was changed by another writer.") from error
            if code != "NotImplemented":
                raise
            _log.warning("s3://%s has no conditional writes. Edit %s from one machine at a time.", self._bucket, key)
            self._supports_conditions = False
            self._put_object(path, key)

    def upload_file(self, path: str, key: str, expected_version: str | None = None) -> None:
        with self._translate_errors(key, "written"):
            if expected_version is not None and self._supports_conditions:
                self._put_conditionally(path, key, expected_version)
            elif os.path.getsize(path) < _MULTIPART_THRESHOLD:
                self._put_object(path, key)
            else:
                self._client.upload_file(path, self._bucket, key)
