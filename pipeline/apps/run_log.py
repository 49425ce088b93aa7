"""OUTPUT/runs/: the log and the JSON summary of each run. The files have unique names, so they need no lease."""

import contextlib
import importlib.metadata
import json
import logging
import os
import re
import socket
import threading
import time
import traceback
import uuid
from collections import deque
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from pipeline.apps.log_capture import capture_records
from pipeline.apps.printing import sanitize_text
from pipeline.errors import InputError, WeblyError
from pipeline.storage import files, marker

DIRECTORY = "runs"
MAX_RUNS = 200
_MAX_LINES = 10_000
_MIN_FLUSH_INTERVAL_SECONDS = 2.0  # each interval is a twentieth longer than the last
_MAX_FLUSH_INTERVAL_SECONDS = 60.0
_FILE_NAME = re.compile(r"(\d{8}T\d{6}\.\d{3}Z-[0-9a-f]{6})\.(?:log|json)")
_SECRET_VARIABLE = re.compile(r"(SECRET|TOKEN|PASSWORD|(ACCESS|API|SECRET)_KEY(_ID)?)$")
_MIN_SECRET_LENGTH = 8  # a shorter value, such as that of a flag, would match ordinary text

_log = logging.getLogger(__name__)


def _redact_strings(value: Any, secrets: list[str]) -> Any:
    """Return a JSON value without `secrets`, and without the credentials of its URIs."""
    if isinstance(value, dict):
        return {name: _redact_strings(item, secrets) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_redact_strings(item, secrets) for item in value]
    if not isinstance(value, str):
        return value
    for secret in secrets:
        value = value.replace(secret, "***")
    return files.redact_credentials(value)


def _list_environment_secrets() -> list[str]:
    values = [value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)]
    return sorted((value for value in values if len(value) >= _MIN_SECRET_LENGTH), key=len, reverse=True)


def _format_time(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).isoformat(timespec="seconds")


class RunLog:
    """Holds one run's log and summary. Object stores cannot append, so `save_files` rewrites both."""

    def __init__(self, output: str, arguments: dict[str, Any]) -> None:
        self._start_time = time.time()
        name = f"{datetime.now(UTC).strftime('%Y%m%dT%H%M%S.%f')[:-3]}Z-{uuid.uuid4().hex[:6]}"
        self.location = files.join(output, DIRECTORY, f"{name}.log")
        self._summary_location = files.join(output, DIRECTORY, f"{name}.json")
        self._secrets = _list_environment_secrets()
        self._lock = threading.Lock()
        self._lines = deque[str](maxlen=_MAX_LINES)
        self._line_count = 0
        self._saved_line_count = 0
        self._summary: dict[str, Any] = {
            "status": "running",
            "exit_status": None,
            "error": None,
            "started_at": _format_time(self._start_time),
            "version": importlib.metadata.version("webly"),
            "host": socket.gethostname(),
            "arguments": arguments,
        }
        self.append_line("INFO", f"Started with {json.dumps(_redact_strings(arguments, self._secrets))}")

    def append_line(self, level: str, message: str) -> None:
        line = f"{_format_time(time.time())} {level} {sanitize_text(_redact_strings(message, self._secrets))}\n"
        with self._lock:
            self._lines.append(line)
            self._line_count += 1

    def append_record(self, record: logging.LogRecord) -> None:
        self.append_line(record.levelname, record.getMessage())

    def record_result(self, result: dict[str, Any]) -> None:
        """Add the document of `run --json` to the summary, and its counts, metrics and notes to the log."""
        self._summary = self._summary | result
        for name, values in (*result["stages"].items(), ("metrics", result["metrics"])):
            self.append_line("INFO", f"Result of {name}: {json.dumps(values)}")
        for note in result["notes"]:
            self.append_line("WARNING", note)

    def record_outcome(self, error: BaseException | None) -> None:
        """Set the status of a run that has ended, with `error` or successfully."""
        if error is None:
            outcome: dict[str, Any] = {"status": "succeeded", "exit_status": 0}
        elif isinstance(error, KeyboardInterrupt):
            outcome = {"status": "interrupted", "exit_status": 130}
        else:
            is_expected = isinstance(error, WeblyError)
            message = str(error) if is_expected else f"{type(error).__name__}: {error}"
            outcome = {"status": "failed", "exit_status": 2 if isinstance(error, InputError) else 1, "error": message}
            for line in (message if is_expected else "".join(traceback.format_exception(error))).splitlines():
                self.append_line("ERROR", line)
        self._summary = self._summary | outcome
        self.append_line("INFO", f"Ended with status {outcome['status']} (exit status {outcome['exit_status']}).")

    def save_files(self) -> None:
        now = time.time()
        times = {"updated_at": _format_time(now), "seconds": round(now - self._start_time, 1)}
        summary = _redact_strings(self._summary | times, self._secrets)
        files.write(self._summary_location, json.dumps(summary, indent=1).encode())
        with self._lock:
            line_count = self._line_count
            lines = list(self._lines)
        if line_count > self._saved_line_count:
            header = f"{line_count - len(lines):,} earlier lines are omitted.\n" if line_count > len(lines) else ""
            files.write(self.location, "".join([header, *lines]).encode(errors="backslashreplace"))
            self._saved_line_count = line_count

    @contextlib.contextmanager
    def save_periodically(self) -> Iterator[None]:
        """Save the files from a thread, so that they are recent if the process is killed."""
        finished = threading.Event()

        def save_until_finished() -> None:
            interval = _MIN_FLUSH_INTERVAL_SECONDS
            while not finished.wait(min(interval, _MAX_FLUSH_INTERVAL_SECONDS)):
                interval *= 1.05
                with contextlib.suppress(OSError):  # the final save reports an error that persists
                    self.save_files()

        thread = threading.Thread(target=save_until_finished, daemon=True)
        thread.start()
        try:
            yield
        finally:
            finished.set()
            thread.join()


def _delete_old_runs(output: str) -> None:
    """Delete the files of all but the latest MAX_RUNS runs. Files that webly did not write are kept."""
    directory = files.join(output, DIRECTORY)
    names = files.list_files(directory, recursive=False)
    runs = {name: match[1] for name in names if (match := _FILE_NAME.fullmatch(name))}
    old_runs = set(sorted(set(runs.values()))[:-MAX_RUNS])
    for name, run in runs.items():
        if run in old_runs:
            files.delete_file(files.join(directory, name))


@contextlib.contextmanager
def record_run(output: str, arguments: dict[str, Any]) -> Iterator[RunLog]:
    """Keep the log and the outcome of the block in `output`. `arguments` are those of `run`."""
    marker.read_marker(output)  # raises for an output that this release must not write to
    run_log = RunLog(output, arguments)
    run_log.save_files()
    try:
        with run_log.save_periodically(), capture_records(run_log.append_record):
            yield run_log
        run_log.record_outcome(None)
    except BaseException as error:
        run_log.record_outcome(error)
        raise
    finally:
        try:
            run_log.save_files()
            _delete_old_runs(output)
        except OSError as error:  # raising it would hide the run's result or error
            _log.warning("The run's log could not be saved: %s", files.redact_credentials(str(error)))
