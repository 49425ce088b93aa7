"""Explains one score of the job's model."""

from typing import Any

from pipeline.apps.commands.reading import open_run_results
from pipeline.apps.explanation.explainer import DEFAULT_NEIGHBOR_COUNT, Explainer
from pipeline.config.document import JobLike
from pipeline.config.loading import load_job
from pipeline.data.catalog.lookup import find_row_id
from pipeline.data.feature_store.annotation_reader import read_annotations
from pipeline.errors import InputError
from pipeline.names import is_override


def explain(
    job: JobLike, id: str, concept: str | None = None, *overrides: str, neighbors: int = DEFAULT_NEIGHBOR_COUNT
) -> dict[str, Any]:
    """Return a video's `score` for `concept`, the `contributions` that sum to it, its best `moment` and `neighbors`.

    `id` may also be the video's file name or path. Without `concept`, the top concept is explained.
    """
    if neighbors < 0:
        raise InputError(f"Invalid number of neighbors {neighbors}: expected 0 or more.")
    if concept and is_override(concept):
        overrides = (concept, *overrides)
        concept = None
    with open_run_results(load_job(job, overrides), until="train", check_source=False) as run:
        row_id = find_row_id(run.catalog, str(id))
        explainer = Explainer(run)
        column = explainer.find_column(concept) if concept else None
        annotations = read_annotations(run.pair_files).select_concepts(run.model_concepts)
        return explainer.explain_score(row_id, column, annotations, neighbors)
