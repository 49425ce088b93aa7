"""An output directory. Any process may read it, and only the holder of its lease may write it."""

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any

from pipeline.storage import files, marker
from pipeline.storage.artifact import Artifact, CorruptFileError, ManifestEntry
from pipeline.storage.checksums import ChecksumCache
from pipeline.storage.journal import Journal
from pipeline.storage.lease import Lease


class Output:
    """Opens the artifacts of an output directory, and caches their manifests."""

    def __init__(self, location: str, has_lease: bool = False) -> None:
        self.location = location
        self._artifacts: dict[str, Artifact[Any]] = {}  # by directory, relative to the output
        self.checksum = ChecksumCache(location)
        self.journal = Journal(location, has_lease)

    def get_path(self, *parts: str) -> str:
        return files.join(self.location, *parts)

    def open_artifact[Entry: ManifestEntry](self, directory: str, entry_type: type[Entry]) -> Artifact[Entry]:
        if directory not in self._artifacts:
            self._artifacts[directory] = Artifact(self.get_path(directory), entry_type)
        return self._artifacts[directory]

    def invalidate_artifact(self, directory: str) -> None:
        """Drop a cached manifest that another process has rewritten."""
        self._artifacts.pop(directory, None)


class Writer:
    """Commits manifests and deletes files while its lease is held."""

    def __init__(self, output: str, lease: Lease) -> None:
        self._output = output
        self._lease = lease
        self.check_lease = lease.check_held  # picklable, for files that are written outside `commit_artifact`

    def commit_artifact(self, artifact: Artifact[Any], is_throttled: bool = False) -> None:
        """Save the artifact's manifest. With `is_throttled`, skip that if the last save was recent."""
        self._lease.renew_if_needed()
        if not (is_throttled and artifact.was_saved_recently):
            artifact.save()

    def commit_all(self, output: Output) -> None:
        """Save every manifest of `output` that has changed in memory, and its cached checksums."""
        for artifact in output._artifacts.values():
            self.commit_artifact(artifact)
        output.checksum.save()

    def delete_corrupt_files(self, error: BaseException) -> bool:
        """Delete the files that `error` reports as corrupt, so that the next attempt rebuilds them.

        Return whether it reports any corrupt or missing file. Ray wraps a worker's error in several types of its own,
        so the file names are parsed from the traceback.
        """
        names = set(CorruptFileError.FILE_NAME_PATTERN.findall("".join(traceback.format_exception(error))))
        for path in files.list_files(self._output) if names else ():
            location = files.join(self._output, path)
            if (name := files.get_name(path)) in names and files.compute_checksum(location) not in name:
                self.check_lease()
                files.delete_file(location)
        return bool(names)


@contextlib.contextmanager
def open_writer(location: str) -> Iterator[Writer]:
    marker.read_marker(location)  # raises for a file or a newer format
    with Lease(location).hold_lease() as lease:
        yield Writer(location, lease)
