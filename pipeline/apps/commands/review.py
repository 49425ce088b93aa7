"""Serves the review app on the loopback interface."""

import contextlib
import functools
import os
import secrets
import socket
import sys
import webbrowser
from collections.abc import Mapping

import uvicorn

from pipeline.apps.commands.reading import open_run_results
from pipeline.apps.commands.search import searcher
from pipeline.apps.review.app import create_app
from pipeline.apps.review.session import ReviewSession
from pipeline.config.loading import get_annotation_file_name, load_job
from pipeline.config.saved_annotations import assign_annotation_file
from pipeline.errors import InputError
from pipeline.readers.annotations import annotation_file
from pipeline.storage import files
from pipeline.storage.lease import Lease

_DEFAULT_PORT = 8741  # fixed, because a browser stores unsent annotations per origin


def _ensure_annotation_file(job: str, overrides: tuple[str, ...]) -> str:
    """Return the location of the job's `reviewed` file. A new one is beside the job file, or else in its output."""
    settings = load_job(job, overrides)
    location = settings.reviewed
    if not location:
        if any(override.startswith("reviewed=") for override in overrides):
            raise InputError("A review needs a `reviewed` file. Remove the override reviewed=, or set it to a file.")
        with open_run_results(settings):  # raises for a job without results, before its file is edited
            location = assign_annotation_file(settings, get_annotation_file_name(job))
    annotation_file.create_file(location)
    return location


def _bind_socket(port: int | None) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", _DEFAULT_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return socket.create_server(("127.0.0.1", 0))
        raise InputError(f"Cannot listen on port {port}: {error.strerror}. Choose another with --port.") from None


def review(job: str | os.PathLike, *overrides: str, port: int | None = None, open_browser: bool = True) -> None:
    """Print the app's URL, and serve it until interrupted."""
    if isinstance(job, Mapping):
        raise InputError("`review` needs the path of a job file, since it retrains with `webly run`.")
    path = os.path.abspath(job)
    with contextlib.ExitStack() as lifetime:
        server_socket = lifetime.enter_context(_bind_socket(port))
        location = _ensure_annotation_file(path, overrides)
        with contextlib.suppress(OSError):  # the lease blocks `clean`, which cannot run on a read-only output anyway
            lifetime.enter_context(Lease(load_job(path, overrides).output, is_shared=True).hold_lease())
        session = ReviewSession(
            name=files.get_name(files.get_parent(path)),
            run_args=[path, *overrides],
            load_run=lambda: lifetime.enter_context(open_run_results(load_job(path, overrides))),
            load_searcher=functools.partial(searcher, path, *overrides),
        )
        lifetime.callback(session.close)
        token = secrets.token_urlsafe(24)
        url = f"http://127.0.0.1:{server_socket.getsockname()[1]}/?token={token}"
        print(f"Annotations are saved in {location}. Press Ctrl-C to stop the app.", file=sys.stderr)
        print(url, flush=True)
        if open_browser:
            webbrowser.open(url)
        app = create_app(session, token)
        config = uvicorn.Config(
            app, log_level="warning", access_log=False, proxy_headers=False, timeout_graceful_shutdown=2
        )
        uvicorn.Server(config).run([server_socket])
