"""OUTPUT/webly.json: the format version, the output's saved defaults, and all settings of its last run."""

from typing import Any

from pipeline.errors import InputError
from pipeline.storage import files
from pipeline.storage.migrations import FORMAT_1_DEFAULTS

FORMAT = 3
_MARKER_PATH = "webly.json"
_BACKUP_PATH = "catalog/_defaults.json"  # losing the defaults would invalidate every feature, so they are stored twice


def read_marker(output: str) -> dict[str, Any]:
    """Return the marker, which is empty if it is absent or corrupt. Raise InputError for a newer format."""
    if files.stat(output):
        raise InputError(f"The output {output} is a file. Expected a directory.")
    marker = files.read_json(files.join(output, _MARKER_PATH))
    if not isinstance(marker, dict) or not isinstance(marker.get("format"), int):
        return {}
    if marker["format"] > FORMAT:
        raise InputError(f"{output} was written by a newer webly (format {marker['format']}). Upgrade webly to use it.")
    return marker


def read_saved_defaults(output: str) -> dict[str, Any] | None:
    """Return the output's default settings by preset and modality, or None for a new output."""
    if defaults := read_marker(output).get("defaults") or files.read_json(files.join(output, _BACKUP_PATH)):
        return defaults
    return FORMAT_1_DEFAULTS if files.list_files(files.join(output, "catalog"), recursive=False) else None


def upgrade_marker(output: str) -> None:
    """Rewrite the marker in the current format, for a command that writes to `output` without running the job."""
    write_marker(output, read_saved_defaults(output) or {}, read_marker(output).get("settings", {}))


def write_marker(output: str, defaults: dict[str, Any], settings: dict[str, Any]) -> None:
    documents = {_MARKER_PATH: {"format": FORMAT, "defaults": defaults, "settings": settings}, _BACKUP_PATH: defaults}
    for path, document in documents.items():
        if files.read_json(files.join(output, path)) != document:
            files.write_json(files.join(output, path), document)
