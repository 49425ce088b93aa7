"""The HTTP client behind every request of yt-dlp. It applies the address policy, the pacing and the limits."""

import http.client
import io
import math
import socket
import ssl
import threading
import time
import urllib.parse
import urllib.request
from dataclasses import dataclass
from typing import cast

import urllib3
from yt_dlp.cookies import YoutubeDLCookieJar
from yt_dlp.networking import Request, Response
from yt_dlp.networking.exceptions import HTTPError, TransportError
from yt_dlp.utils import extract_basic_auth
from yt_dlp.utils.networking import HTTPHeaderDict, normalize_url, select_proxy

from pipeline.readers.urls import addresses
from pipeline.readers.urls.coordinator import MAX_PAUSE_SECONDS, Coordinator, parse_http_date, parse_retry_after
from pipeline.readers.urls.failure import DownloadFailure

_SOCKET_TIMEOUT_SECONDS = 30.0
_URL_TIMEOUT_SECONDS = 7200
_MAX_REDIRECTS = 10
_MAX_ERROR_ATTEMPTS = 4  # of one request
_MAX_THROTTLED_ATTEMPTS = 8
_FIRST_BACKOFF_SECONDS = 0.5  # it doubles with each attempt
_MAX_PAGE_BYTES = 64 << 20  # of a response that is read into memory
_MAX_SNIFFED_BYTES = 512  # yt-dlp reads this much to tell a media file from a page
_CHUNK_BYTES = 1 << 20
_TRANSIENT_STATUSES = {408, 425, 429, *range(500, 600)} - {501}
_NETWORK_ERRORS = (urllib3.exceptions.HTTPError, http.client.HTTPException, OSError)


def check_scheme(url: str) -> None:
    if not url.lower().startswith(("http://", "https://")):
        raise DownloadFailure("refused a URL that does not start with http:// or https://")


def _find_root_cause(error: BaseException) -> BaseException:
    while inner := error.__cause__ or next((item for item in error.args if isinstance(item, BaseException)), None):
        error = inner
    return error


def _describe_network_error(error: BaseException) -> str:
    """Return the root cause's message, since urllib3's wrappers add the addresses of Python objects."""
    cause = _find_root_cause(error)
    return getattr(cause, "strerror", None) or str(cause) or type(cause).__name__


def _is_permanent_error(error: BaseException) -> bool:
    """Return whether the host has an invalid certificate, or a name that DNS denies. A DNS outage is EAI_AGAIN."""
    cause = _find_root_cause(error)
    is_unknown_host = isinstance(cause, socket.gaierror) and cause.errno == socket.EAI_NONAME
    return is_unknown_host or isinstance(cause, ssl.SSLCertVerificationError)


@dataclass
class _Limits:
    """What one URL may still use, over all its requests."""

    max_bytes: float
    deadline: float
    cancelled: threading.Event
    byte_count: int = 0

    def check_usage(self, expected_bytes: int = 0) -> None:
        if self.cancelled.is_set():
            raise DownloadFailure("the run was interrupted", is_transient=True)
        if time.monotonic() > self.deadline:
            raise DownloadFailure(f"not finished after {_URL_TIMEOUT_SECONDS} s", is_transient=True)
        if max(self.byte_count, expected_bytes) > self.max_bytes:
            raise DownloadFailure(f"larger than download.max_megabytes ({self.max_bytes / 1e6:g})")


class _StreamedResponse(Response):
    """A response whose body counts against the limits. It stays open until `release_connection`."""

    def __init__(self, source: urllib3.BaseHTTPResponse, url: str, limits: _Limits) -> None:
        super().__init__(io.BytesIO(), url, source.headers, source.status, source.reason)
        self.drop_reason: str | None = None
        self._source = source
        self._limits = limits
        self._sniffed: bytes | None = b""  # all that was read so far, or None once that is more than a sniff

    def _read_chunk(self, size: int) -> bytes:
        try:
            content = self._source.read1(size, decode_content=True)
        except _NETWORK_ERRORS as error:
            self._sniffed = None
            self.drop_reason = f"the connection was dropped: {_describe_network_error(error)}"
            raise TransportError(self.drop_reason) from error
        self._limits.byte_count += len(content)
        self._limits.check_usage()
        is_sniff = self._sniffed is not None and len(self._sniffed) + size <= _MAX_SNIFFED_BYTES
        self._sniffed = (self._sniffed or b"") + content if is_sniff else None
        return content

    def read(self, amt: int | None = None) -> bytes:
        """Return up to `amt` bytes as soon as any arrive, so that a dropped connection loses none."""
        if amt is not None:
            return self.fp.read(amt) or self._read_chunk(min(amt, _CHUNK_BYTES))
        content = bytearray(self.fp.read())
        while chunk := self._read_chunk(_CHUNK_BYTES):
            content += chunk
            if len(content) > _MAX_PAGE_BYTES:
                raise DownloadFailure(f"a page or manifest is larger than {_MAX_PAGE_BYTES >> 20} MiB")
        return bytes(content)

    def rewind(self) -> bool:
        """Restart the body from its first byte, and return whether that was possible."""
        if self._sniffed is not None:
            self.fp = io.BytesIO(self._sniffed)
        return self._sniffed is not None

    @property
    def is_finished(self) -> bool:
        return self._source.closed

    def close(self) -> None:
        """Do nothing, since the next request may reuse the response."""

    def release_connection(self) -> None:
        self._source.close()
        self._source.release_conn()


class HttpClient:
    """The connections of one thread. Call `start_url` before the requests of each URL."""

    def __init__(
        self,
        coordinator: Coordinator,
        address_policy: addresses.AddressPolicy | None,
        max_bytes: float,
        cancelled: threading.Event,
    ) -> None:
        """With an `address_policy`, proxies are not used, since a proxy would resolve the host and bypass it."""
        self.remaining_request_count = math.inf
        self._coordinator = coordinator
        self._address_policy = address_policy
        self._limits = _Limits(max_bytes, math.inf, cancelled)
        self._proxies = {} if address_policy else urllib.request.getproxies()
        self._managers: dict[str | None, urllib3.PoolManager] = {}  # by proxy
        self._checked_hosts: set[str] = set()
        self._open_responses: list[_StreamedResponse] = []
        self._last_download: _StreamedResponse | None = None

    @property
    def last_drop_reason(self) -> str | None:
        """Why the last response ended early, if it did."""
        return self._open_responses[-1].drop_reason if self._open_responses else None

    def start_url(self) -> None:
        """Release the previous URL's responses, and reset the limits."""
        for response in self._open_responses:
            response.release_connection()
        self._open_responses = []
        self._last_download = None
        self._limits.byte_count = 0
        self._limits.deadline = time.monotonic() + _URL_TIMEOUT_SECONDS

    def close(self) -> None:
        self.start_url()
        for manager in self._managers.values():
            manager.clear()

    def _get_manager(self, url: str) -> urllib3.PoolManager:
        proxy = select_proxy(url, self._proxies)
        if proxy not in self._managers:
            if proxy:
                proxy_url, authorization = extract_basic_auth(proxy if "://" in proxy else f"http://{proxy}")
                proxy_headers = {"Proxy-Authorization": authorization} if authorization else {}
                self._managers[proxy] = urllib3.ProxyManager(proxy_url, proxy_headers=proxy_headers)
            else:
                self._managers[proxy] = urllib3.PoolManager()
            if self._address_policy:
                addresses.restrict_connections(self._managers[proxy], self._address_policy)
        return self._managers[proxy]

    def _sleep(self, seconds: float) -> None:
        self._limits.cancelled.wait(seconds)
        self._limits.check_usage()

    def _wait_for_turn(self, host: str) -> None:
        while (seconds := self._coordinator.reserve_request(host)) is not None:
            self._sleep(seconds)
            if not seconds or not self._coordinator.is_paused(host):
                return
        raise DownloadFailure(f"not requested, since {host} keeps failing or throttling", is_transient=True)

    def _send_once(self, request: Request, host_name: str, host: str) -> urllib3.BaseHTTPResponse:
        if self._address_policy and host_name not in self._checked_hosts:  # so that a refusal waits for no turn
            addresses.resolve_allowed_addresses(host_name, self._address_policy)
            self._checked_hosts.add(host_name)
        self._wait_for_turn(host)
        return self._get_manager(request.url).urlopen(
            request.method,
            request.url,
            body=request.data,
            headers=dict(request.headers),
            timeout=_SOCKET_TIMEOUT_SECONDS,
            redirect=False,
            retries=False,
            preload_content=False,
        )

    def _send_with_retries(self, request: Request) -> urllib3.BaseHTTPResponse:
        """Return the first response that is not a transient error. Redirects are not followed."""
        check_scheme(request.url)
        try:
            url = urllib3.util.parse_url(request.url)
        except urllib3.exceptions.LocationParseError:
            raise DownloadFailure("the URL has an invalid host or port") from None
        if not url.host:
            raise DownloadFailure("the URL has no host")
        host = url.netloc or url.host
        error_count = throttled_count = 0
        while True:
            backoff_seconds = _FIRST_BACKOFF_SECONDS * 2 ** (error_count + throttled_count)
            try:
                response = self._send_once(request, url.host, host)
            except _NETWORK_ERRORS as error:
                reason = f"cannot reach {host}: {_describe_network_error(error)}"
                if _is_permanent_error(error):
                    raise DownloadFailure(reason) from error
                pause_seconds = None
            else:
                if response.status not in _TRANSIENT_STATUSES:
                    self._coordinator.record_success(host)
                    return response
                response.close()
                reason = f"HTTP {response.status} {response.reason}"
                server_time = parse_http_date(response.headers.get("Date")) or time.time()
                pause_seconds = parse_retry_after(response.headers.get("Retry-After"), server_time)
                if pause_seconds is None and response.status == http.HTTPStatus.TOO_MANY_REQUESTS:
                    pause_seconds = min(backoff_seconds, MAX_PAUSE_SECONDS)
            if pause_seconds is None:
                error_count += 1
            else:
                throttled_count += 1
                self._coordinator.pause_host(host, pause_seconds)
                if pause_seconds > MAX_PAUSE_SECONDS:
                    raise DownloadFailure(f"{reason}, with a Retry-After of {pause_seconds:.0f} s", is_transient=True)
            if error_count == _MAX_ERROR_ATTEMPTS or throttled_count == _MAX_THROTTLED_ATTEMPTS:
                self._coordinator.record_failure(host)
                raise DownloadFailure(reason, is_transient=True)
            if pause_seconds is None:
                self._sleep(min(backoff_seconds, MAX_PAUSE_SECONDS))

    def _send_with_cookies(self, request: Request, cookies: YoutubeDLCookieJar) -> _StreamedResponse:
        request = request.copy()
        request.url, authorization = extract_basic_auth(request.url)
        check_scheme(request.url)
        for name, value in (("Authorization", authorization), ("Cookie", cookies.get_cookie_header(request.url))):
            if value:
                request.headers[name] = value
        source = self._send_with_retries(request)
        cookies.extract_cookies(cast(http.client.HTTPResponse, source), urllib.request.Request(request.url))
        response = _StreamedResponse(source, request.url, self._limits)
        self._open_responses = [*(other for other in self._open_responses if not other.is_finished), response]
        return response

    def _reuse_response(self, request: Request) -> _StreamedResponse | None:
        """Return the last response if it is unread and answers `request`.

        yt-dlp requests a direct link to inspect it, again after a redirect, and once more to download it.
        """
        response = self._last_download
        is_repeated = response and response.url == extract_basic_auth(request.url)[0] and _is_plain_get(request)
        return response if response and is_repeated and response.rewind() else None

    def send_request(self, request: Request, default_headers: HTTPHeaderDict, cookies: YoutubeDLCookieJar) -> Response:
        """Return the response after any redirects. Raise HTTPError for a permanent error status, as yt-dlp expects."""
        self.remaining_request_count -= 1
        if self.remaining_request_count < 0:
            raise DownloadFailure("too many requests were needed to find the video")
        if reused_response := self._reuse_response(request):
            return reused_response
        request = request.copy()
        request.headers = HTTPHeaderDict({"Accept-Encoding": "gzip"}, default_headers, request.headers)
        for _ in range(_MAX_REDIRECTS + 1):
            response = self._send_with_cookies(request, cookies)
            if response.status not in urllib3.HTTPResponse.REDIRECT_STATUSES or not response.get_header("Location"):
                break
            response.release_connection()
            request = _build_redirect(request, response)
        else:
            raise DownloadFailure(f"more than {_MAX_REDIRECTS} redirects")
        if not 200 <= response.status < 300:
            raise HTTPError(response)
        length = response.get_header("Content-Length", "")
        self._limits.check_usage(int(length) if length.isdecimal() else 0)
        self._last_download = response if _is_plain_get(request) else None
        return response


def _is_plain_get(request: Request) -> bool:
    return request.method == "GET" and "Range" not in request.headers


def _build_redirect(request: Request, response: Response) -> Request:
    """Return the request that follows a redirect. Credentials are not sent to another origin."""
    location = urllib.parse.quote(response.get_header("Location"), safe="%/:?#[]@!$&'()*+,;=~", encoding="latin-1")
    redirect = request.copy()
    redirect.url = normalize_url(urllib.parse.urljoin(request.url, location))
    if urllib.parse.urlsplit(redirect.url)[:2] != urllib.parse.urlsplit(request.url)[:2]:
        for name in ("Authorization", "Cookie", "Host"):
            redirect.headers.pop(name, None)
    if request.method == "POST" and response.status < http.HTTPStatus.TEMPORARY_REDIRECT:
        redirect.data = None
        redirect.method = "GET"
    return redirect
