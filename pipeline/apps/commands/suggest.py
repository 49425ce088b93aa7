"""Suggests concepts from the phrases in a corpus's titles."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Mapping
from typing import Any

import polars as pl

from pipeline.apps.commands.reading import NON_CONTENT_STAGES, READ_POLICY
from pipeline.apps.concept_mining.ranking import suggest_concepts
from pipeline.config.document import JobLike, append_job_setting
from pipeline.config.loading import load_job
from pipeline.data.catalog.cache_policy import CachePolicy
from pipeline.errors import InputError
from pipeline.readers.tables.table_io import write_table
from pipeline.stages import runner
from pipeline.storage import files

_MAX_SUGGESTIONS = 5000

_log = logging.getLogger(__name__)


def suggest(
    job: JobLike, *overrides: str, top: int = 20, write: str | os.PathLike | None = None, quiet: bool = False
) -> list[dict[str, Any]]:
    """Return the best phrases, each with concept, videos, uploaders, synonyms, picturable and coherence.

    `write` is a new concepts file to save them in. It is added to a job file that has no concepts.
    """
    if not 1 <= top <= _MAX_SUGGESTIONS:
        raise InputError(f"Invalid --top {top}: expected 1 to {_MAX_SUGGESTIONS:,}.")
    target = os.fspath(write or "")
    if target and not files.is_uri(target):
        target = os.path.abspath(target)
    if target and files.stat(target):
        raise InputError(f"{write} already exists. Choose a new file for the concepts.")
    settings = load_job(job, overrides)
    with contextlib.ExitStack() as lifetime:
        catalog_run = runner.run_job(settings, CachePolicy(), "catalog", quiet, lifetime)
        for note in () if quiet else catalog_run.notes:
            _log.warning(note)
        context = catalog_run.context
        if settings.source:
            context = dataclasses.replace(context, policy=READ_POLICY, until="features")
            context = runner.process_stages(context, skip=NON_CONTENT_STAGES, completed=catalog_run.plans).context
        store = context.feature_store
        complete = [name for name, rows in store.features.items() if rows.totals.ok_count and not rows.tasks]
        rows = suggest_concepts(store.select_modalities(complete), top, context.executor, context.timings)
    if target:
        concepts = [(row["concept"], "|".join(row["synonyms"])) for row in rows]
        write_table(target, [pl.DataFrame(concepts, ["concept", "synonyms"], orient="row")])
        if not settings.has_concepts and not isinstance(job, Mapping):
            append_job_setting(os.path.abspath(job), "concepts", target)
    return rows
