"""Finds the annotation files that a job's reports saved, and the file into which they are merged."""

import functools
import logging
import os
from pathlib import Path

from pipeline.config.document import (
    JobLike,
    append_job_setting,
    get_job_directory,
    list_sibling_locations,
    read_document,
)
from pipeline.config.settings import Job
from pipeline.errors import InputError
from pipeline.readers.annotations import report_annotations
from pipeline.readers.annotations.report_annotations import JOB_COLUMN, REPORT_COLUMN, ReportAnnotation
from pipeline.storage import files, updates
from pipeline.storage.hashing import hash_to_key

_log = logging.getLogger(__name__)


@functools.cache
def _warn_once(message: str) -> None:
    """Log `message` once, although a command loads its job several times."""
    _log.warning(message)


def _is_reviewed_overridden(overrides: list[str]) -> bool:
    return any(override.startswith("reviewed=") for override in overrides)


def get_job_name(job: JobLike, settings: Job, overrides: list[str]) -> str:
    """Return the name by which a report identifies its job. An override of `reviewed` makes it another job."""
    name = files.get_name(settings.job_file) if settings.job_file else f"output={files.get_name(settings.output)}"
    reviewed = settings.reviewed
    if reviewed and _is_reviewed_overridden(overrides) and reviewed != read_document(job).get("reviewed"):
        return f"{name} reviewed={files.get_name(reviewed)}"
    return name


def get_directory_key(job: JobLike) -> str:
    return hash_to_key(os.path.realpath(get_job_directory(job)))


def _list_report_files(job: JobLike, settings: Job) -> list[str]:
    directories = [get_job_directory(job), *([] if files.is_uri(settings.output) else [settings.output])]
    paths = [str(path) for directory in directories for path in sorted(Path(directory).glob("*.csv")) if path.is_file()]
    report_paths = filter(report_annotations.is_report_file, paths)
    return [path for path in report_paths if not (settings.reviewed and files.is_same_file(path, settings.reviewed))]


def _is_of_project(directory_key: str, model_key: str, job: JobLike, settings: Job) -> bool:
    """Return whether a report was written in this job's directory, which may have moved with its output."""
    if directory_key in ("", get_directory_key(job)):
        return True
    return model_key.isalnum() and files.is_directory(files.join(settings.output, "models", model_key))


def find_saved_annotations(job: JobLike, settings: Job, overrides: list[str]) -> list[ReportAnnotation]:
    """Return the job's unmerged annotations from the report files beside the job file and in a local output."""
    paths = _list_report_files(job, settings)
    if not paths or (_is_reviewed_overridden(overrides) and not settings.reviewed):
        return []
    job_name = get_job_name(job, settings, overrides)
    is_of_project = functools.cache(functools.partial(_is_of_project, job=job, settings=settings))
    annotations = []
    for path in paths:
        saved = report_annotations.read_report_file(path)
        for annotation in report_annotations.select_pending(saved, settings.reviewed):
            if annotation.job_name != job_name:
                has_job_file = os.path.isfile(os.path.join(get_job_directory(job), annotation.job_name or ""))
                if annotation.job_name == files.get_name(settings.job_file or "") or not has_job_file:
                    _warn_once(
                        f"{path} is not used: it is for the job '{annotation.job_name}'. "
                        f"To use it here, put '{job_name}' in its column {JOB_COLUMN}."
                    )
            elif is_of_project(annotation.directory_key, annotation.model_key):
                annotations.append(annotation)
            else:
                _warn_once(
                    f"{path} is not used: it is for a {job_name} in another directory. "
                    f"To use it here, empty its column {REPORT_COLUMN}."
                )
    return annotations


def assign_annotation_file(settings: Job, file_name: str) -> str:
    """Return the annotation file for a job without `reviewed`: if possible beside the job file, which then names it."""
    if job_file := settings.job_file:
        directory = os.path.dirname(job_file)
        location = os.path.join(directory, file_name)
        is_writable = os.access(directory, os.W_OK) and not updates.is_read_only(directory)
        is_taken = location in list_sibling_locations(job_file, "reviewed")
        if is_writable and not is_taken and append_job_setting(job_file, "reviewed", location):
            return location
        if "reviewed" in read_document(job_file):
            raise InputError(f"A report saved annotations for {job_file}, whose `reviewed` is empty. Set it to a file.")
    return files.join(settings.output, file_name)


def warn_of_unused_file(settings: Job, overrides: list[str], file_name: str) -> None:
    """Warn if the job has no annotations although a file of the default name, which no job uses, is beside it."""
    if settings.reviewed or not settings.job_file or _is_reviewed_overridden(overrides):
        return
    location = os.path.join(os.path.dirname(settings.job_file), file_name)
    if os.path.isfile(location) and location not in list_sibling_locations(settings.job_file, "reviewed"):
        job_name = files.get_name(settings.job_file)
        _warn_once(f"{location} is not used. To use it, add `reviewed: {file_name}` to {job_name}.")
