"""Decoding in a child process, so that a file that hangs or crashes the decoder affects no other file.

InvalidVideoError means that the file is invalid, and is recorded permanently. OSError means that the storage or the
machine failed, and the next run retries. WeblyError means that the installation is broken, and stops the run.
"""

import contextlib
import mmap
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from pipeline.errors import WeblyError, format_error
from pipeline.media.reader import IoTimer
from pipeline.media.sampling import DecodedVideo, Excerpt, InvalidVideoError, Sampling, Sound

_MAX_ATTEMPTS = 3
_START_TIMEOUT_SECONDS = 300.0  # Imports from a cold network disk are slow.
_CRASH_SIGNALS = {signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP}


class _CrashError(InvalidVideoError):
    """The child crashed. This is retried, because an earlier file may have corrupted its memory."""


class _DecodeTimeoutError(InvalidVideoError):
    """Most of the timeout was spent decoding."""


class _StorageTimeoutError(OSError):
    """Most of the timeout was spent waiting for the storage."""


def _create_kill_error(status: int) -> OSError:
    if status == -signal.SIGKILL:
        return OSError("the decoder was killed, probably for lack of memory")
    return OSError(f"the decoder was stopped (status {status})")


def _send_response(pipe: Connection, response: DecodedVideo | bytes | Exception) -> None:
    """Send `response` with its arrays out of band, which avoids copying the frames."""
    buffers: list[pickle.PickleBuffer] = []
    content = pickle.dumps(response, protocol=5, buffer_callback=buffers.append)
    pipe.send((content, [buffer.raw().nbytes for buffer in buffers]))
    with open(pipe.fileno(), "wb", closefd=False) as stream:
        stream.writelines(buffer.raw() for buffer in buffers)


def _receive_response(pipe: Connection) -> Any:
    content, sizes = pipe.recv()
    buffers = [bytearray(size) for size in sizes]
    with open(pipe.fileno(), "rb", closefd=False) as stream:
        if [stream.readinto(buffer) for buffer in buffers] != sizes:
            raise EOFError
    return pickle.loads(content, buffers=buffers)


class DecoderProcess:
    """The child starts at the first request, and restarts after it has died."""

    def __init__(self, decoder: str, timeout: float) -> None:
        self._decoder = decoder
        self._timeout = timeout
        self._child: subprocess.Popen | None = None

    def _spawn_child(self, stderr: int) -> subprocess.Popen:
        self._pipe, child_pipe = multiprocessing.Pipe()
        with child_pipe, tempfile.TemporaryFile() as timer_file:
            timer_file.truncate(IoTimer.LAYOUT.size)
            self._io_timer = IoTimer(mmap.mmap(timer_file.fileno(), 0))
            descriptors = [child_pipe.fileno(), timer_file.fileno()]
            return subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *map(str, descriptors)],
                pass_fds=descriptors,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=stderr,
            )

    def start_process(self) -> None:
        """Start the child and wait for its imports, so that an import error is not attributed to a file."""
        with tempfile.TemporaryFile() as stderr:
            try:
                self._child = self._spawn_child(stderr.fileno())
            except (FileNotFoundError, PermissionError) as error:
                raise WeblyError(f"The decoder cannot start: {error}") from error
            try:
                if not self._pipe.poll(_START_TIMEOUT_SECONDS):
                    self.close()
                    raise WeblyError(f"The decoder did not start within {_START_TIMEOUT_SECONDS:g} s.")
                self._pipe.recv()
                return
            except EOFError, ConnectionError:
                status = self._wait_for_exit()
            stderr.seek(0)
            lines = stderr.read().decode(errors="replace").strip().splitlines()
        if status < 0 and -status not in _CRASH_SIGNALS:
            raise _create_kill_error(status)
        cause = lines[-1] if lines else f"it exited with status {status}"
        if "MemoryError" in cause:
            raise OSError("the decoder ran out of memory")
        raise WeblyError(f"The decoder cannot start: {cause}")

    def _wait_for_exit(self) -> int:
        """Return the exit status of a child that has closed its pipe. An immediate kill could replace that status."""
        if self._child:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(5)
        return self.close()

    def close(self) -> int:
        """Kill the child, and return its exit status."""
        child, self._child = self._child, None
        if child is None:
            return 0
        child.kill()
        self._pipe.close()
        return child.wait()

    def _create_exit_error(self, status: int) -> Exception:
        if status == -signal.SIGALRM:
            limit = f"decode_timeout, {self._timeout:g} s"
            if self._io_timer.get_seconds() > self._timeout / 2:
                return _StorageTimeoutError(f"the storage stalled: reading took most of {limit}")
            return _DecodeTimeoutError(f"decoding took longer than {limit}")
        if -status in _CRASH_SIGNALS:
            return _CrashError(f"the decoder crashed (status {status})")
        return _create_kill_error(status)

    def _send_request(self, request: Excerpt | tuple) -> Any:
        """Return the child's result, or raise its error."""
        if not self._child:
            self.start_process()
        self._io_timer.reset_time()
        try:
            self._pipe.send((request, self._timeout))
            if self._pipe.poll(self._timeout + 30):
                response = _receive_response(self._pipe)
            else:
                self.close()
                response = self._create_exit_error(-signal.SIGALRM)
        except EOFError, ConnectionError:
            response = self._create_exit_error(self._wait_for_exit())
        if isinstance(response, Exception):
            raise response
        return response

    def render_excerpt(self, excerpt: Excerpt) -> bytes:
        return self._send_request(excerpt)

    def __call__(self, location: str, samplings: dict[str, Sampling], part: int = 0) -> DecodedVideo:
        """Return the samples, retrying after transient errors. The module's docstring lists the errors."""
        decoder = self._decoder
        attempt_count = 0
        while True:
            try:
                return self._send_request((location, samplings, decoder, part))
            except (_CrashError, _DecodeTimeoutError, OSError) as error:
                if decoder == "decord" and isinstance(error, InvalidVideoError):
                    decoder = "pyav"
                    continue
                attempt_count += 1
                if isinstance(error, _DecodeTimeoutError | _StorageTimeoutError) or attempt_count == _MAX_ATTEMPTS:
                    raise
            if not self._child:  # The child died, possibly because decord exhausted the memory.
                decoder = "pyav"
            time.sleep(attempt_count**2 / 2)

    def decode_files(
        self, location: str, audio_location: str | None, samplings: dict[str, Sampling], part: int
    ) -> DecodedVideo:
        """Decode the video's file and any separate audio file. An invalid audio file only adds a note."""
        if not audio_location:
            return self(location, samplings, part)
        sounds: dict[str, Sampling] = {name: value for name, value in samplings.items() if isinstance(value, Sound)}
        pictures = {name: value for name, value in samplings.items() if name not in sounds}
        visual = self(location, pictures, part)
        try:
            audio = self(audio_location, sounds, part) if sounds else DecodedVideo()
        except InvalidVideoError as error:
            return replace(visual, note=f"damaged: its audio file is unusable: {error}")
        part_count = max(visual.part_count, audio.part_count)
        note = visual.note or audio.note
        return DecodedVideo(
            visual.samples | audio.samples, visual.times | audio.times, part_count, audio.sample_rate, note
        )


def _classify_error(error: Exception) -> Exception:
    """Return `error` as a picklable InvalidVideoError, OSError or WeblyError."""
    if isinstance(error, InvalidVideoError | WeblyError):
        return error
    if isinstance(error, MemoryError):
        return OSError("the decoder ran out of memory")
    if isinstance(error, OSError):
        return OSError(format_error(error))
    if isinstance(error, ImportError):
        return WeblyError(f"The decoder cannot run: {type(error).__name__}: {error}")
    if isinstance(error, TypeError | AttributeError | NameError):  # typical of an incompatible library version
        return OSError(f"the decoder failed: {type(error).__name__}: {error}")
    # Arbitrary input can make a decoder raise any exception.
    return InvalidVideoError(f"cannot be decoded: {type(error).__name__}: {error}")


def _serve_requests(pipe: Connection, io_timer: IoTimer) -> None:
    from pipeline.media.decode import decode_video

    # The parent reads stderr only to explain a failure to start.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    pipe.send("ready")
    while True:
        request, timeout = pipe.recv()
        # SIGALRM terminates this process even inside native code, and even if the parent has died.
        signal.setitimer(signal.ITIMER_REAL, timeout)
        response: DecodedVideo | bytes | Exception
        try:
            if isinstance(request, Excerpt):
                from pipeline.media.excerpts import render_excerpt  # needs Pillow, which an ONNX bundle lacks

                response = render_excerpt(request, io_timer)
            else:
                location, samplings, decoder, part = request
                response = decode_video(location, samplings, decoder, io_timer, part)
        except Exception as error:
            response = _classify_error(error)
        signal.setitimer(signal.ITIMER_REAL, 0)
        _send_response(pipe, response)


if __name__ == "__main__":
    _serve_requests(Connection(int(sys.argv[1])), IoTimer(mmap.mmap(int(sys.argv[2]), 0)))
