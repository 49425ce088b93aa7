"""Describes what a change of the concepts does apart from changing matches, and refuses one that breaks the job."""

from collections.abc import Iterator

from pipeline.apps.review.service import ReviewService
from pipeline.config.settings import RECORDS
from pipeline.errors import InputError, format_count, format_truncated_list
from pipeline.names import normalize_name
from pipeline.readers.annotations import pairs
from pipeline.readers.concept_editing import ConceptChange
from pipeline.readers.concepts import Concept
from pipeline.storage import files


def _list_pair_tables(service: ReviewService) -> list[str]:
    """Return those of the job keys `labels` and `truth` that name a file."""
    return [setting for setting in ("labels", "truth") if getattr(service.run.job, setting) not in (None, "", RECORDS)]


def check_job_inputs(service: ReviewService, change: ConceptChange) -> None:
    """Raise InputError if the next run could not read the job's labels or ground truth after `change`."""
    job = service.run.job
    is_removal = None in change.replaced.values()
    if (is_removal or change.added) and job.fcvid and job.fcvid.labels and not job.truth:
        raise InputError(
            "`fcvid.labels` has one column for each concept, so no concept can be added or removed. "
            "Remove that key from the job, or give the ground truth as `truth`."
        )
    concepts = change.list_new_concepts()
    for setting in _list_pair_tables(service) if is_removal else ():
        table = service.run.pair_files.get_table(setting)
        batches = pairs.read_labels(table) if setting == "labels" else pairs.read_judgments(table)
        if not any(pairs.find_job_concepts(batch["concept"], concepts).count() for batch in batches):
            raise InputError(
                f"{files.get_name(table.location)} names no other concept of the job, so the next run would fail. "
                f"Remove `{setting}` from the job first."
            )


def _describe_rename(service: ReviewService, old: Concept, new: Concept, annotation_count: int) -> Iterator[str]:
    if annotation_count:
        yield f"Its {format_count(annotation_count, 'annotation[s] get[s|]')} the new name."
    if normalize_name(new.name) != normalize_name(old.name):
        tables = [files.get_name(getattr(service.run.job, setting)) for setting in _list_pair_tables(service)]
        users = ", ".join([*tables, "the current model"])
        yield f"“{old.name}” is recorded as a former name, so {users} and any saved precision target still apply."
    for synonym in set(new.synonyms) - set(old.synonyms):
        yield f"“{synonym}” becomes a synonym."


def _describe_removal(service: ReviewService, annotation_count: int) -> Iterator[str]:
    if annotation_count:
        file_name = files.get_name(service.run.job.reviewed or "")
        subject = format_count(annotation_count, "annotation[s] stay[s|]")
        yield f"Its {subject} in {file_name}, for when a concept of this name is added again."
    yield "The next model will have no classifier for it."


def _describe_groups(change: ConceptChange, group: str) -> str:
    names = [concept.name for concept in change.list_new_concepts() if concept.group == group]
    if not group:
        return f"{format_count(len(change.replaced), 'concept[s]')} will no longer exclude the others of a group."
    if len(names) == 1:
        return f"The group “{group}” has no other concept, so it has no effect yet."
    return f"Training will assume that a video shows at most one of {format_truncated_list(names, 12, quote='')}."


def describe_effects(service: ReviewService, change: ConceptChange) -> list[str]:
    """Return sentences on the effects of `change`, whose concepts are those of `service`."""
    if change.added:
        return ["It gets a classifier at the next training, from its matches, its annotations or its name."]
    index, new = next(iter(change.replaced.items()))
    old = change.concepts[index]
    annotation_count = len(service.store.read_verdicts()[index])
    if new is None:
        return list(_describe_removal(service, annotation_count))
    if new.name != old.name:
        return list(_describe_rename(service, old, new, annotation_count))
    if new.group != old.group:
        return [_describe_groups(change, new.group)]
    if new.description != old.description:
        return [
            f"Before: {old.description or 'no description'}",
            f"After: {new.description or 'no description'}",
            "A description is a prompt for the encoders that read text. It changes no match.",
        ]
    if new.former_names != old.former_names:
        return ["Labels, ground truth, annotations and models that use this name will no longer apply to the concept."]
    return []
