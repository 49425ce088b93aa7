"""The results of a finished run, as the review app, the report and the dataset export read them."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

import polars as pl

from pipeline.config.settings import Job
from pipeline.data.catalog.catalog import Catalog
from pipeline.data.catalog.pair_files import PairFiles
from pipeline.data.catalog.sharded_artifact import ShardedArtifact
from pipeline.data.feature_store.scoring import Scanner
from pipeline.data.feature_store.store import FeatureStore
from pipeline.evaluation.statistics import ScoreStatistics
from pipeline.models.stored import StoredModel
from pipeline.readers.annotations.pairs import find_model_columns
from pipeline.readers.concepts import Concept
from pipeline.stages.gate import LABEL_SAMPLE_FILE
from pipeline.storage import files
from pipeline.storage.metadata import EvaluationMetadata


@dataclass(frozen=True)
class RunResults:
    job: Job
    pair_files: PairFiles  # has the job's current concepts; the model's may be older
    labels: ShardedArtifact | None
    scanner: Scanner
    model: StoredModel
    evaluation: EvaluationMetadata
    notes: list[str]
    is_current: bool  # False if annotations or concepts have changed since the model was trained
    load_statistics: Callable[[], ScoreStatistics]

    def replace_concepts(self, concepts: list[Concept], is_current: bool) -> RunResults:
        """Return the same model's results for a job with other concepts. What was already loaded is shared."""
        job = self.job.model_copy(update={"listed": concepts}) if self.job.listed else self.job
        pair_files = PairFiles(job, self.pair_files.catalog, concepts, self.pair_files.duplicates)
        run = dataclasses.replace(self, job=job, pair_files=pair_files, is_current=is_current)
        shared_names = vars(self).keys() - vars(run).keys() - {"model_columns", "is_untrained"}
        vars(run).update({name: vars(self)[name] for name in shared_names})
        return run

    @functools.cached_property
    def statistics(self) -> ScoreStatistics:
        return self.load_statistics()

    @property
    def catalog(self) -> Catalog:
        return self.scanner.feature_store.catalog

    @functools.cached_property
    def model_features(self) -> FeatureStore:
        """The stored features of the modalities that the model reads."""
        return self.scanner.feature_store.select_modalities(self.model.description["modalities"])

    @functools.cached_property
    def model_concepts(self) -> list[str]:
        """The names of the model's concepts. The `concept` column of a table of pairs indexes this list."""
        return self.model.description["concepts"]

    @functools.cached_property
    def model_columns(self) -> pl.Series:
        """The index in `model_concepts` of each of the job's concepts, or null if the model lacks it."""
        return find_model_columns(self.pair_files.concepts, self.model_concepts)

    @functools.cached_property
    def _trained_concepts(self) -> list[str]:
        """The job's concepts when the model was trained, including those that got no classifier."""
        document = files.read_json(files.join(self.model.directory, LABEL_SAMPLE_FILE))
        return document["concepts"] if document else self.model_concepts

    @functools.cached_property
    def is_untrained(self) -> list[bool]:
        """Whether each of the job's concepts was added after the model was trained."""
        return find_model_columns(self.pair_files.concepts, self._trained_concepts).is_null().to_list()

    @functools.cached_property
    def selection(self) -> pl.DataFrame:
        """The training pairs, with the columns place, concept, matched, mark, weight and kept."""
        pairs = self.model.read_selection()
        pairs = pairs.hstack(self.catalog.resolve_ids(pairs["id"])).filter("live")
        return pairs.select("place", "concept", "matched", "mark", pl.col("weight").cast(pl.Float32), "kept")
