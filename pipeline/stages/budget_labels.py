"""The labels by which a `budget` chooses videos, before any is downloaded or decoded."""

import dataclasses
from collections.abc import Iterator

import polars as pl

from pipeline.data.catalog.catalog import get_alias_table, read_aliases
from pipeline.readers import ids
from pipeline.readers.annotations.pairs import find_job_concepts, read_labels
from pipeline.readers.concepts import list_known_names
from pipeline.readers.metadata import BASIC_TEXT_FIELDS, add_missing_columns
from pipeline.stages.stage import Context


def find_budget_labels(context: Context, text_batches: Iterator[pl.DataFrame]) -> pl.DataFrame:
    """Return the (id, concept) pairs that a budget samples by. It always matches words, which needs no model."""
    job = context.job
    if job.labels:
        video_ids = pl.concat(batch["id"] for batch in text_batches)
        video_index = ids.VideoIndex(lambda: video_ids, job.source.location if job.source else ())
        table = dataclasses.replace(
            job.get_table("labels", list_known_names(context.concepts)), video_index=video_index
        )
        labels = pl.concat(read_labels(table))
        aliases = read_aliases(get_alias_table(job))
        indices = ids.resolve_ids(labels["id"], video_ids, aliases, video_index.source_location)
        concepts = find_job_concepts(labels["concept"], context.concepts)
        return pl.DataFrame({"id": video_ids.gather(indices), "concept": concepts}).drop_nulls()
    from pipeline.labeling.exact import WordMatcher

    matcher = WordMatcher(context.concepts)
    pairs = []
    for batch in text_batches:
        matches = matcher(add_missing_columns(batch).select(*BASIC_TEXT_FIELDS, "language"))
        matches = matches.filter(pl.col("confidence") > 0)
        pairs.append(matches.select(batch["id"].gather(matches["row"]), "concept"))
    return pl.concat(pairs)
