"""The files of a data set's commit, which are listed and downloaded through `huggingface_hub`.

Listings are cached on disk beside the downloads, so a node lists a commit once for all its processes.
`huggingface_hub` is imported on first use, since most jobs read nothing from the hub.
"""

import contextlib
import functools
import json
import posixpath
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from pipeline.errors import InputError
from pipeline.storage import temp_files

LOGIN_HINT = "set HF_TOKEN, or run `hf auth login`, on every node"
_MAX_AGE_SECONDS = 60  # of a node's record of a revision's commit, so that long-lived workers follow the driver
_TIMEOUT_SECONDS = 30
_MAX_ATTEMPTS = 3
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)

_expiry_time = time.time()  # a revision that was resolved earlier is resolved again


@dataclass(frozen=True)
class Snapshot:
    """One commit of a data set."""

    repo_id: str
    commit: str
    files: dict[str, tuple[int, str]]  # the size and the content hash, by path

    @functools.cached_property
    def directories(self) -> set[str]:
        directories = {""}
        for path in self.files:
            while (path := posixpath.dirname(path)) not in directories:
                directories.add(path)
        return directories

    def download_file(self, path: str) -> str:
        """Return the file's path in the Hugging Face cache. Content that is already there is not downloaded."""
        import huggingface_hub

        limit_etag_timeout()
        with _translate_hub_errors(self.repo_id, self.commit):
            return huggingface_hub.hf_hub_download(
                self.repo_id, path, repo_type="dataset", revision=self.commit, tqdm_class=_get_hidden_progress_bar()
            )


def limit_etag_timeout() -> None:
    """Users of some mirrors set HF_HUB_ETAG_TIMEOUT to decades, which overflows the HTTP client's timeout."""
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 86_400)


@functools.cache
def _get_hidden_progress_bar() -> Any:
    """Return a tqdm class that draws nothing. A bar per file would overwrite the run's own progress."""
    from huggingface_hub.utils.tqdm import tqdm

    class HiddenProgressBar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    return HiddenProgressBar


def _convert_error(error: Exception, repo_id: str, revision: str) -> Exception:
    """Return an InputError if only the user can remedy `error`, and otherwise an OSError, which a later run retries."""
    from huggingface_hub import constants, errors

    # A failed download is reported as a file that the cache lacks, with the real failure as its cause.
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
    subject = f"The data set '{repo_id}'"
    if isinstance(cause, errors.GatedRepoError):
        url = f"{constants.ENDPOINT}/datasets/{repo_id}"
        return InputError(f"{subject} is gated. Request access at {url}, and then {LOGIN_HINT}.")
    if isinstance(cause, errors.RepositoryNotFoundError):
        return InputError(f"{subject} does not exist or is private. Check its name; if it is private, {LOGIN_HINT}.")
    if isinstance(cause, errors.RevisionNotFoundError):
        return InputError(f"{subject} has no branch, tag or commit '{revision}'.")
    if not isinstance(cause, errors.HfHubHTTPError):
        detail = " ".join(str(cause).split()).rstrip(".") or type(cause).__name__
        hint = "" if constants.is_offline_mode() else " HF_HUB_OFFLINE=1 uses only the cached files."
        return OSError(f"{subject} could not be read from {constants.ENDPOINT}: {detail}.{hint}")
    # The error's own text is not used, since it may have a signed download URL.
    detail = f"HTTP {cause.response.status_code} {cause.server_message or cause.response.reason_phrase}".rstrip(". ")
    if cause.response.status_code in (401, 403) and str(cause.response.url).startswith(constants.ENDPOINT):
        return InputError(f"{subject} cannot be accessed: {detail}. With a token that may read it, {LOGIN_HINT}.")
    return OSError(f"{subject} could not be read from {constants.ENDPOINT}: {detail}.")


@contextlib.contextmanager
def _translate_hub_errors(repo_id: str, revision: str) -> Iterator[None]:
    import httpx2

    try:
        yield
    except (OSError, RuntimeError, httpx2.HTTPError) as error:  # a failed Xet transfer raises RuntimeError
        raise _convert_error(error, repo_id, revision) from error


def _fetch_dataset_info(repo_id: str, revision: str) -> Any:
    """Return the revision's `sha` and `gated`. Unlike its listings and downloads, the library does not retry this."""
    import httpx2
    import huggingface_hub

    def request_info() -> Any:
        api = huggingface_hub.HfApi()
        return api.dataset_info(repo_id, revision=revision, timeout=_TIMEOUT_SECONDS, expand=["sha", "gated"])

    for attempt in range(1, _MAX_ATTEMPTS):
        try:
            return request_info()
        except (httpx2.TransportError, huggingface_hub.errors.HfHubHTTPError) as error:
            is_transient = isinstance(error, httpx2.TransportError) or error.response.status_code in _TRANSIENT_STATUSES
            if not is_transient:
                raise
        time.sleep(attempt**2 / 2)
    return request_info()


def _fetch_listing(repo_id: str, commit: str) -> dict[str, tuple[int, str]]:
    import huggingface_hub

    api = huggingface_hub.HfApi()
    entries = api.list_repo_tree(repo_id, recursive=True, revision=commit, repo_type="dataset")
    return {
        entry.path: (entry.size, entry.lfs.sha256 if entry.lfs else entry.blob_id)
        for entry in entries
        if isinstance(entry, huggingface_hub.RepoFile)
    }


def _write_json(path: Path, document: Any) -> None:
    with temp_files.create_unnamed_temp_file(str(path.parent)) as temp_path:
        Path(temp_path).write_text(json.dumps(document))
        temp_files.commit_temp_file(temp_path, str(path))


def _get_listing_path(directory: Path, commit: str) -> Path:
    return directory / f"listing-{quote(commit, safe='')}.json"


def _read_commit(reference_path: Path, min_time: float) -> str | None:
    """Return the commit that a revision was resolved to at `min_time` or later, if its listing is cached."""
    try:
        reference = json.loads(reference_path.read_text())
    except FileNotFoundError:
        return None
    has_listing = _get_listing_path(reference_path.parent, reference["commit"]).exists()
    return reference["commit"] if has_listing and reference["time"] >= min_time else None


def _resolve_commit(repo_id: str, revision: str, reference_path: Path) -> str:
    """Request the revision's commit, and cache it with its listing."""
    import huggingface_hub

    with _translate_hub_errors(repo_id, revision):
        info = _fetch_dataset_info(repo_id, revision)
        listing_path = _get_listing_path(reference_path.parent, info.sha)
        if not listing_path.exists():
            if info.gated:  # anyone may list its files
                huggingface_hub.HfApi().auth_check(repo_id, repo_type="dataset")
            _write_json(listing_path, _fetch_listing(repo_id, info.sha))
    _write_json(reference_path, {"commit": info.sha, "time": time.time()})
    return info.sha


@functools.lru_cache(16)
def _load_snapshot(directory: Path, repo_id: str, commit: str) -> Snapshot:
    return Snapshot(repo_id, commit, json.loads(_get_listing_path(directory, commit).read_text()))


def expire_revisions() -> None:
    """Make this process resolve each revision again at its next use, so that it sees any new commit."""
    global _expiry_time
    _expiry_time = time.time()


def open_snapshot(repo_id: str, revision: str) -> Snapshot:
    """Return the commit that `revision` refers to. Under HF_HUB_OFFLINE, that is the last one that this node saw."""
    import huggingface_hub
    from huggingface_hub import constants
    from huggingface_hub.utils import WeakFileLock

    host = urlsplit(constants.ENDPOINT).netloc
    directory = huggingface_hub.cached_assets_path("webly", host, repo_id, assets_dir=constants.HF_ASSETS_CACHE)
    reference_path = directory / f"revision-{quote(revision, safe='')}.json"
    is_offline = huggingface_hub.is_offline_mode()
    min_time = 0 if is_offline else max(_expiry_time, time.time() - _MAX_AGE_SECONDS)
    commit = _read_commit(reference_path, min_time)
    if not commit and is_offline:
        raise InputError(f"The data set '{repo_id}' is not in this machine's cache, and HF_HUB_OFFLINE is set.")
    if not commit:
        with WeakFileLock(directory / ".lock"):
            commit = _read_commit(reference_path, min_time) or _resolve_commit(repo_id, revision, reference_path)
    return _load_snapshot(directory, repo_id, commit)
