"""The file that holds a job's concepts, and the changes of files that make up an edit of them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.config.concept_list import edit_listed_concepts, read_listed_concepts
from pipeline.config.settings import Job
from pipeline.errors import InputError
from pipeline.readers.concept_editing import ConceptChange, edit_concept_file
from pipeline.readers.concepts import Concept, read_concepts
from pipeline.storage import files, updates, uris


@dataclass(frozen=True)
class FileChange:
    location: str
    old_content: bytes
    new_content: bytes


def is_writable(location: str) -> bool:
    """Return whether a file can be replaced, which also takes the permission to write its directory."""
    path = uris.get_local_path(location)
    if not path:
        return uris.is_object(location)
    paths = (path, os.path.dirname(os.path.realpath(path)))
    return all(os.access(item, os.W_OK) and not updates.is_read_only(item) for item in paths)


@dataclass(frozen=True)
class ConceptSource:
    """A concepts file, or the job file if it lists the concepts."""

    job: Job
    overrides: Sequence[str]

    @property
    def location(self) -> str | None:
        """None if no file of the job holds the concepts."""
        if self.job.concepts:
            return self.job.concepts
        is_overridden = any(override.startswith("concepts=") for override in self.overrides)
        return self.job.job_file if self.job.listed and not is_overridden else None

    def explain_read_only(self) -> str | None:
        """Return why the concepts cannot be edited, or None if they can."""
        if self.job.model:
            return (
                "This job scores with the model in `model:` and trains nothing, so its concepts cannot be edited. "
                "Edit them in the job that trained the model."
            )
        if not self.location:
            return (
                "The concepts are a list in the override concepts= on the command line, so there is no file to edit. "
                "Move the list to the job file, and start `webly review` without the override."
            )
        if not is_writable(self.location):
            return (
                f"{files.redact_credentials(self.location)} or its directory is read-only, so the concepts cannot be "
                "edited. Make both writable, or set `concepts` to a copy of the list."
            )
        return None

    def read_concepts(self) -> tuple[bytes, list[Concept]]:
        """Return the file's content and its concepts."""
        assert self.location
        content = files.read(self.location)
        if self.job.concepts:
            return content, read_concepts(self.job.get_table("concepts"))
        return content, read_listed_concepts(self.location, content)

    def edit_content(self, content: bytes, change: ConceptChange) -> FileChange:
        """Return the change of the file, without writing it."""
        assert self.location
        if self.job.concepts:
            new_content = edit_concept_file(self.job.get_table("concepts"), content, change)
        else:
            new_content = edit_listed_concepts(self.location, content, change)
        return FileChange(self.location, content, new_content)


def _write_file(change: FileChange, conflict_advice: str) -> None:
    with updates.lock_file(change.location):
        if updates.read_or_empty(change.location) != change.old_content:
            raise InputError(f"{files.get_name(change.location)} {conflict_advice}")
        if change.new_content != change.old_content:
            updates.update_file(change.location, change.old_content, change.new_content)


def invert_changes(changes: Sequence[FileChange]) -> list[FileChange]:
    return [FileChange(change.location, change.new_content, change.old_content) for change in reversed(changes)]


def write_changes(changes: Sequence[FileChange], conflict_advice: str) -> None:
    """Write all of `changes` or none. If a file has other content, its name and `conflict_advice` are the error."""
    for index, change in enumerate(changes):
        try:
            _write_file(change, conflict_advice)
        except Exception:
            write_changes(invert_changes(changes[:index]), conflict_advice)
            raise
