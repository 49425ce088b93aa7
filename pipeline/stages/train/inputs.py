"""Builds the learner's inputs from a job's stored features, labels and annotations."""

import numpy as np
import polars as pl

from pipeline.data.catalog.pair_files import PairFiles
from pipeline.data.feature_store.store import FeatureStore
from pipeline.data.feature_store.training_reader import is_in_training_fraction
from pipeline.errors import InputError
from pipeline.readers.concepts import Concept
from pipeline.stages.stage import Context
from pipeline.stages.train import prompts
from pipeline.training.data import LabelPairs, TrainingData, count_uploader_sizes
from pipeline.training.settings import TEXT


def _index_concept_groups(concepts: list[Concept]) -> np.ndarray:
    groups = np.array([concept.group for concept in concepts])
    return np.where(groups == "", -1, np.unique(groups, return_inverse=True)[1])


def build_training_data(
    context: Context, store: FeatureStore, pair_files: PairFiles
) -> tuple[TrainingData, list[str], pl.Series]:
    """Return the training data, the names of its concepts, and the video id of each of its pairs."""
    settings = context.job.train
    assert context.labels
    videos = store.list_usable_videos("train")
    videos = videos.filter(is_in_training_fraction(videos["id_hash"].to_numpy(), settings.share))
    pairs = pair_files.build_examples(context.labels, videos)
    encoders = prompts.find_text_encoders(context, store)
    learnable = pairs.filter(pl.col("mark") >= 0)["concept"].unique().sort()
    if encoders.keys() - {TEXT}:
        learnable = pl.int_range(len(context.concepts), dtype=pl.Int32, eager=True)
    if not len(learnable) or not len(videos):
        raise InputError(
            "No concept has an example among the training videos that have features. Add synonyms, or give `labels`."
        )
    concepts = [context.concepts[index] for index in learnable]

    def renumber_concepts(table: pl.DataFrame) -> pl.DataFrame:
        table = table.filter(pl.col("concept").is_in(learnable.implode()))
        return table.with_columns(concept=learnable.search_sorted(table["concept"]).cast(pl.Int64))

    pairs = renumber_concepts(pairs)
    columns = ("place", "group", "concept", "confidence", "mark", "matched")
    uses_segments = store.has_times and settings.uses_cotraining and "moments" not in settings.without
    uploader_groups = videos["group"].clear() if "uploaders" in settings.without else videos["group"]
    data = TrainingData(
        video_count=len(videos),
        concept_count=len(concepts),
        pairs=LabelPairs(*(pairs[name].to_numpy(writable=True) for name in columns)),
        feature_dims=store.feature_dims,
        seed=context.job.seed,
        prompts={name: prompts.build_prompts(context, name, encoder, concepts) for name, encoder in encoders.items()},
        sampling_ratios=context.catalog.sampling_weights,
        uploader_sizes=count_uploader_sizes(uploader_groups.to_numpy()),
        concept_groups=_index_concept_groups(concepts),
        segment_count=store.segment_count * len(videos) // context.catalog.count_videos() if uses_segments else None,
        spans=renumber_concepts(pair_files.read_intervals(context.labels)) if uses_segments else None,
    )
    return data, [concept.name for concept in concepts], pairs["id"]
