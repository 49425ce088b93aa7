"""The request handlers of the concept editor. static/concepts.d.ts has the JSON schema."""

import secrets
import threading
from collections.abc import Sequence
from typing import Annotated

import polars as pl
from fastapi import Body

from pipeline.apps.review.concept_changes import ConceptEdit, compute_change
from pipeline.apps.review.concept_effects import check_job_inputs, describe_effects
from pipeline.apps.review.concept_source import ConceptSource, FileChange, invert_changes, is_writable, write_changes
from pipeline.apps.review.match_preview import MatchSample
from pipeline.apps.review.service import PageData, ReviewService, describe_definition
from pipeline.apps.review.session import ReviewSession
from pipeline.errors import InputError
from pipeline.readers.annotations.concept_renaming import rename_annotated_concept
from pipeline.readers.concept_editing import ConceptChange
from pipeline.readers.concepts import Concept, has_header
from pipeline.storage import files, updates

_PREVIEW_SIZE = 6
_MAX_UNDO_COUNT = 100


def _affects_matches(old: Concept | None, new: Concept | None) -> bool:
    return not old or not new or (old.name, old.synonyms, old.exclude) != (new.name, new.synonyms, new.exclude)


def _find_rename(change: ConceptChange) -> tuple[Concept, str] | None:
    """Return the concept that `change` renames, and its new name."""
    pairs = ((change.concepts[index], new) for index, new in change.replaced.items())
    return next(((old, new.name) for old, new in pairs if new and new.name != old.name), None)


class ConceptEditor:
    """A public method handles one route. Each reads the concepts file anew, since other programs may change it."""

    def __init__(self, session: ReviewSession) -> None:
        self._session = session
        self._sample_lock = threading.Lock()
        self._sample: tuple[object, MatchSample] | None = None  # with the identity of the texts that it holds
        self._parsed: tuple[bytes, Sequence[Concept]] | None = None  # the last known content, and its concepts
        self._last_plan: tuple[ConceptEdit, ConceptChange, FileChange] | None = None  # an edit follows its preview
        # By edit id, oldest first: the changes that undo the edit, and the concepts before it.
        self._undo_records: dict[str, tuple[list[FileChange], Sequence[Concept]]] = {}

    def _open_source(self) -> ConceptSource:
        return ConceptSource(self._session.service.run.job, self._session.run_args[1:])

    def _load_concepts(self) -> bytes:
        """Return the content of the concepts file, and make the session show its concepts. Needs the session's lock."""
        source = self._open_source()
        assert source.location
        if not self._parsed or self._parsed[0] != files.read(source.location):
            self._parsed = source.read_concepts()
        content, concepts = self._parsed
        self._session.replace_concepts(list(concepts))
        return content

    def _plan_edit(self, edit: ConceptEdit) -> tuple[ConceptChange, FileChange]:
        """Return the change of the concepts and of their file. Needs the session's lock."""
        source = self._open_source()
        if reason := source.explain_read_only():
            raise InputError(reason)
        content = self._load_concepts()
        if not self._last_plan or (self._last_plan[0], self._last_plan[2].old_content) != (edit, content):
            service = self._session.service
            change = compute_change(service.run.pair_files.concepts, edit)
            check_job_inputs(service, change)
            self._last_plan = edit, change, source.edit_content(content, change)
        _, change, file_change = self._last_plan
        if _find_rename(change):
            self._check_not_training()
        return change, file_change

    def _check_not_training(self) -> None:
        if self._session.status["isRunning"]:
            raise InputError(
                "The running training reads the annotations by name. Rename the concept when it has ended."
            )

    def _get_sample(self, service: ReviewService) -> MatchSample:
        run = service.run
        identity = run.catalog.totals.text_digest, run.catalog.totals.state_digest, run.job.matcher
        with self._sample_lock:
            if not self._sample or self._sample[0] != identity:
                self._sample = identity, MatchSample(run.catalog, run.job.matcher)
            return self._sample[1]

    def _preview_matches(self, service: ReviewService, change: ConceptChange) -> tuple[PageData | None, list[str]]:
        """Return `MatchChanges` if the change may affect matches, and notes on their meaning."""
        job = service.run.job
        index, new = next(iter(change.replaced.items()), (None, change.added))
        old = None if index is None else change.concepts[index]
        if not _affects_matches(old, new):
            return None, []
        if job.labels or job.noise is not None:
            setting = "labels" if job.labels else "noise"
            return None, [f"This job's labels come from `{setting}`, so no match of a title affects them."]
        sample = self._get_sample(service)
        before = sample.find_matches(old, change.concepts) if old else set()
        after = sample.find_matches(new, change.list_new_concepts()) if new else set()

        def describe_videos(row_ids: set[int]) -> PageData:
            rows = pl.Series("place", sorted(row_ids), pl.Int64)
            rows = rows.gather_every(max(len(rows) // _PREVIEW_SIZE, 1)).head(_PREVIEW_SIZE)
            return {"count": round(len(row_ids) * sample.scale), "examples": service.build_cards(rows.to_frame(), {})}

        matches = {"gained": describe_videos(after - before), "lost": describe_videos(before - after)}
        totals = {"beforeCount": round(len(before) * sample.scale), "afterCount": round(len(after) * sample.scale)}
        notes = []
        if job.matcher.method != "exact":
            notes.append(f"These are word matches. The job's `{job.matcher.method}` matcher may find more.")
        return matches | totals | {"isExact": sample.scale == 1}, notes

    def _describe_source(self, source: ConceptSource) -> PageData:
        file_name = source.location and files.get_name(source.location)
        return {"fileName": file_name, "readOnlyReason": source.explain_read_only()}

    def list_concepts(self) -> PageData:
        source = self._open_source()
        if source.location:
            with self._session.lock:
                self._load_concepts()
        concepts = self._session.service.run.pair_files.concepts
        return self._describe_source(source) | {"concepts": list(map(describe_definition, concepts))}

    def get_source(self) -> PageData:
        return self._describe_source(self._open_source())

    def prepare_previews(self) -> PageData:
        """Index the sample of texts while the user types, so that the first preview is as fast as later ones."""
        self._get_sample(self._session.service)
        return {}

    def preview_edit(self, edit: ConceptEdit) -> PageData:
        """Return what `edit` would change. It raises the errors that `apply_edit` would."""
        with self._session.lock:
            change, file_change = self._plan_edit(edit)
            service = self._session.service
        matches, notes = self._preview_matches(service, change)
        effects = [*describe_effects(service, change), *notes]
        job = service.run.job
        if job.concepts and not has_header(job.get_table("concepts")) and change.needs_columns:
            effects.append(f"{files.get_name(file_change.location)} becomes a table, with its comments in a column.")
        index, new = next(iter(change.replaced.items()), (None, change.added))
        old_phrases = () if index is None else getattr(change.concepts[index], edit.column)
        phrases = [phrase for phrase in getattr(new, edit.column, ()) if phrase not in old_phrases]
        return {"effects": effects, "matches": matches, "addedPhrases": phrases}

    def _plan_annotation_rename(self, change: ConceptChange) -> list[FileChange]:
        """Return the change of `reviewed`. A read-only file needs none, since its rows apply by the former name."""
        pair_files = self._session.service.run.pair_files
        location = pair_files.job.reviewed
        if not (rename := _find_rename(change)) or not location or not is_writable(location):
            return []
        content = updates.read_or_empty(location)
        if not content:
            return []
        return [
            FileChange(location, content, rename_annotated_concept(pair_files.get_table("reviewed"), content, *rename))
        ]

    def _show_concepts(self, content: bytes, concepts: Sequence[Concept]) -> None:
        self._parsed = content, concepts
        self._session.replace_concepts(list(concepts))

    def apply_edit(self, edit: ConceptEdit) -> PageData:
        """Write `edit`. Return the id with which to undo it, and the concept's name unless it was removed."""
        edit_id = secrets.token_hex(8)
        with self._session.lock:
            change, file_change = self._plan_edit(edit)
            changes = [file_change, *self._plan_annotation_rename(change)]
            write_changes(changes, "was changed during this edit, so nothing was saved. Try again.")
            self._undo_records[edit_id] = invert_changes(changes), change.concepts
            self._undo_records = dict(list(self._undo_records.items())[-_MAX_UNDO_COUNT:])
            self._show_concepts(file_change.new_content, change.list_new_concepts())
        concept = next(iter(change.replaced.values()), change.added)
        return {"editId": edit_id, "name": concept and concept.name}

    def undo_edit(self, edit_id: Annotated[str, Body(embed=True, alias="editId")]) -> PageData:
        """Restore the files that an edit changed, byte for byte."""
        with self._session.lock:
            if edit_id not in self._undo_records:
                raise InputError(
                    "This edit of the concepts is already undone, or was made before the app was restarted. "
                    "Make the opposite edit instead."
                )
            changes, concepts = self._undo_records[edit_id]
            if len(changes) > 1:
                self._check_not_training()
            advice = "was changed after this edit, and an undo would lose that change. Make the opposite edit instead."
            write_changes(changes, advice)
            del self._undo_records[edit_id]
            self._show_concepts(changes[-1].new_content, concepts)
        return {}
