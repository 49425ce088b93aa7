"""Ranks the corpus with the job's model."""

import dataclasses
from typing import Any

from pipeline.apps.commands.reading import load_search_model
from pipeline.config.document import JobLike
from pipeline.config.loading import load_job
from pipeline.data.feature_store.annotation_reader import read_annotations
from pipeline.data.feature_store.provenance import describe_encoders
from pipeline.errors import InputError
from pipeline.features.search.searcher import Searcher
from pipeline.features.search.stored_index import open_index
from pipeline.models.thresholds import read_thresholds
from pipeline.readers.concepts import list_model_names


def searcher(job: JobLike, *overrides: str, exact: bool = False) -> Searcher:
    """Load the job's model and index once, for repeated searches. With `exact`, no index is used."""
    settings = load_job(job, overrides)
    context, stored = load_search_model(settings)
    model = stored.load()
    store = context.feature_store.select_modalities(model.feature_dims)
    encoders = describe_encoders(settings, store, model.feature_dims)
    for modality in encoders.keys() & settings.features.keys():
        encoders[modality]["settings"]["bundle_directory"] = settings.features[modality].bundle_directory
    model = dataclasses.replace(model, encoders=encoders, thresholds=read_thresholds(stored.directory))
    index = None if exact else open_index(settings, context.catalog, stored, model)
    new_names = dict(zip(list_model_names(context.concepts, model.concepts), context.concept_names, strict=True))
    return Searcher(model, store, index, read_annotations(context.open_pair_files()), settings.resources, new_names)


def search(
    job: JobLike,
    query: str | None,
    *overrides: str,
    like: str | None = None,
    top: int = 20,
    exact: bool = False,
    moments: bool = False,
) -> list[dict[str, Any]]:
    """Return id, title, path and score of the best videos, and with `moments` their start and end.

    The score is the probability that the video matches `query`, or for `like` the cosine similarity.
    """
    if bool(query) == bool(like):
        raise InputError("Expected either a query text or --like VIDEO.")
    if like and moments:
        raise InputError("--like compares whole videos, so it cannot be combined with --moments.")
    job_searcher = searcher(job, *overrides, exact=exact)
    return job_searcher.search(query, top, moments) if query else job_searcher.like(like or "", top)
