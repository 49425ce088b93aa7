"""The lease that limits an output to one writer.

Object stores have no locks, but their listings are strongly consistent. Each contender writes a file and then lists
the others, so of two concurrent contenders at least one sees the other.
"""

import contextlib
import os
import random
import socket
import threading
import time
import uuid
from collections.abc import Iterator

import psutil

from pipeline.errors import WeblyError
from pipeline.storage import files

TTL_SECONDS = 60.0


def _get_machine_id() -> str:
    """Return the host name and the PID namespace. Containers may share the first, but not the second."""
    namespace = os.readlink("/proc/self/ns/pid") if os.path.exists("/proc/self/ns/pid") else ""
    return f"{socket.gethostname()} {namespace}".strip()


def _is_dead(holder: dict) -> bool:
    if holder["machine"] != _get_machine_id():
        return False
    try:
        process = psutil.Process(holder["pid"])
        return process.status() == psutil.STATUS_ZOMBIE or abs(process.create_time() - holder["started"]) > 5
    except psutil.NoSuchProcess:
        return True


class Lease:
    """An exclusive lease, or with `is_shared` one of any number that readers hold to keep `clean` from running."""

    def __init__(self, output: str, is_shared: bool = False) -> None:
        self._output = output
        self._is_shared = is_shared
        self._directory = files.join(output, "readers" if is_shared else "leases")
        self._file_name = f"{uuid.uuid4().hex}.json"
        self._location = files.join(self._directory, self._file_name)
        self._renewal_time = 0.0

    def _write_holder(self) -> None:
        holder = {"machine": _get_machine_id(), "pid": os.getpid(), "started": psutil.Process().create_time()}
        files.write_json(self._location, holder)
        self._renewal_time = time.time()

    def find_other_holder(self) -> dict | None:
        """Return the machine and pid of a running holder of the same kind of lease. Expired leases are deleted."""
        stats = files.list_files(self._directory)
        # The storage's clock sets the mtimes, and may differ from the local one.
        now = stats.pop(self._file_name).mtime if self._file_name in stats else time.time_ns()
        for name, stat in stats.items():
            location = files.join(self._directory, name)
            holder = None if name.startswith(files.TEMP_FILE_PREFIX) else files.read_json(location)
            if now - stat.mtime > TTL_SECONDS * 1e9 or (holder and _is_dead(holder)):
                files.delete_file(location)
            elif holder:
                return holder
        return None

    def _acquire_lease(self) -> None:
        for _ in range(3):
            self._write_holder()
            holder = None if self._is_shared else self.find_other_holder()
            if holder is None:
                return
            files.delete_file(self._location)
            time.sleep(random.uniform(0.02, 0.3))
        assert holder
        raise WeblyError(
            f"Another run is using {self._output} (process {holder['pid']} on {holder['machine'].split()[0]}). "
            f"If it has died, its lease expires within {TTL_SECONDS:g} seconds."
        )

    def check_held(self) -> None:
        """Raise WeblyError if another run has taken over. A pickled copy in a worker process may call this."""
        if files.stat(self._location) is None:
            raise WeblyError(f"This run's lease on {self._output} expired, and another run took over.")

    def renew_if_needed(self) -> None:
        """Check and renew the lease unless it was renewed recently. A suspended run may have lost it."""
        if time.time() - self._renewal_time > TTL_SECONDS / 6:
            if not self._is_shared:
                self.check_held()
            self._write_holder()

    @contextlib.contextmanager
    def hold_lease(self) -> Iterator[Lease]:
        self._acquire_lease()
        released = threading.Event()

        def renew_until_released() -> None:
            while not released.wait(TTL_SECONDS / 12):
                with contextlib.suppress(OSError, WeblyError):
                    self.renew_if_needed()

        thread = threading.Thread(target=renew_until_released, daemon=True)
        thread.start()
        try:
            yield self
        finally:
            released.set()
            thread.join()
            with contextlib.suppress(OSError):
                files.delete_file(self._location)
