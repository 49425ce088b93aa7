"""The file object through which FFmpeg reads a local or remote file."""

import contextlib
import mmap
import struct
import time
from collections.abc import Iterator

from pipeline.storage import files, tar_members

ZEROS = bytes(4096)  # the shortest run of zeros that can count as damage


class IoTimer:
    """Measures the time spent waiting for storage. In shared memory, the result survives a killed decoder process."""

    LAYOUT = struct.Struct("dd")  # the seconds of completed waits, and the start of the current one or 0

    def __init__(self, buffer: mmap.mmap | None = None) -> None:
        self._buffer = buffer or bytearray(self.LAYOUT.size)

    def reset_time(self) -> None:
        self.LAYOUT.pack_into(self._buffer, 0, 0, 0)

    def get_seconds(self) -> float:
        completed_seconds, start_time = self.LAYOUT.unpack_from(self._buffer)
        return completed_seconds + time.monotonic() - start_time if start_time else completed_seconds

    @contextlib.contextmanager
    def measure_wait(self) -> Iterator[None]:
        """Time a storage call, and convert any error from it to OSError."""
        self.LAYOUT.pack_into(self._buffer, 0, self.get_seconds(), time.monotonic())
        try:
            yield
        except files.READ_ERRORS as error:
            raise OSError(f"cannot be read: {error}") from error
        finally:
            self.LAYOUT.pack_into(self._buffer, 0, self.get_seconds(), 0)


class MediaReader:
    """Records storage errors, which FFmpeg would treat as the end of the file, and the runs of zeros that it reads."""

    def __init__(self, location: str, io_timer: IoTimer) -> None:
        self._io_timer = io_timer
        self._position = 0
        self.is_remote = files.is_uri(location)
        self.is_plain_file = not self.is_remote and not tar_members.parse_spans(location)
        self.error: OSError | MemoryError | None = None
        self.zero_offsets: set[int] = set()  # at which `ZEROS` occurred
        with io_timer.measure_wait():
            self._file = files.open_file(location)
            self.size: int = self._file.size()

    def read_range(self, offset: int, size: int) -> bytes:
        if offset >= self.size:
            return b""
        with self._io_timer.measure_wait():
            content = self._file.read_at(min(size, self.size - offset), offset)
        if ZEROS in content:
            self.zero_offsets |= {offset + content.find(ZEROS), offset + content.rfind(ZEROS)}
        return content

    def read(self, size: int) -> bytes:
        if self.error:
            return b""
        try:
            content = self.read_range(self._position, size)
        except (OSError, MemoryError) as error:
            self.error = error
            return b""
        self._position += len(content)
        return content

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self.size)[whence])
        return self._position

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        self._file.close()
