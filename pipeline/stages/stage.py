"""The interface of a stage: the `Context` that it reads, and the `StagePlan` that it returns."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from pipeline.config.settings import RECORDS, Job
from pipeline.data.catalog.cache_policy import CachePolicy, StageStats
from pipeline.data.catalog.catalog import Catalog
from pipeline.data.catalog.duplicates import Duplicates
from pipeline.data.catalog.pair_files import PairFiles
from pipeline.data.catalog.shard_planning import ShardInputs, plan_rows
from pipeline.data.catalog.sharded_artifact import ShardedArtifact
from pipeline.data.feature_store.store import FeatureStore
from pipeline.evaluation.measurement import Measurement
from pipeline.models.publication import PublishedModel
from pipeline.models.stored import StoredModel
from pipeline.readers.annotations.pairs import format_judgment_notes, read_judgments
from pipeline.readers.concepts import Concept, format_concept_notes, get_former_name_identity, list_known_names
from pipeline.runtime.executor import Executor
from pipeline.stages.failure_rate import Attempts
from pipeline.storage.artifact import Artifact
from pipeline.storage.hashing import hash_to_key
from pipeline.storage.output import Output, Writer
from pipeline.storage.timings import Timings

MODEL_STAGES = ("scores", "adapt", "train", "fusion")  # the last of these that applies produces the job's model

type ModelPlan = StagePlan[StoredModel | None]
type FeaturePlan = StagePlan[dict[str, ShardedArtifact]]


@dataclass(frozen=True)
class StagePlan[Result, Work = None]:
    """What a stage has to compute, or, as the return value of `execute_stage`, what it has computed."""

    result: Result  # the input of the stages that need this one
    artifacts: Sequence[Artifact[Any]]  # all that the stage needs, caches included; `clean` deletes any others
    stats: dict[str, StageStats] = field(default_factory=dict)  # by the stage name that users see
    notes: list[str] = field(default_factory=list)
    measurement: Measurement = field(default_factory=Measurement)
    work: Work | None = None  # what `plan_stage` passes to `execute_stage`
    blocks_later_stages: bool = False  # they cannot be planned until this stage is executed
    attempts: Attempts = field(default_factory=Attempts)  # of `execute_stage`, for `max_failure_rate`

    @property
    def is_stale(self) -> bool:
        return any(stats.reason for stats in self.stats.values())


@dataclass(frozen=True)
class Context:
    """Everything that a stage may read. Committing an artifact also takes a `Writer`."""

    job: Job
    concepts: list[Concept]
    output: Output
    policy: CachePolicy
    executor: Executor
    timings: Timings
    until: str  # the last requested stage; empty for all stages
    process_other_job: Callable[[Job, bool], Context]  # plans another job up to its model, and runs it if given True
    inputs: Mapping[str, object] = field(default_factory=dict)  # the results of the needed stages, by stage name
    stale_inputs: frozenset[str] = frozenset()  # the needed stages that have, or had, something to compute

    def get_input[Result](self, stage: str, result_type: type[Result]) -> Result | None:
        """Return the result of `stage`, or None if it has none, does not apply or is not listed in `needs`."""
        result = self.inputs.get(stage)
        assert result is None or isinstance(result, result_type)
        return result

    @functools.cached_property
    def concept_names(self) -> list[str]:
        return [concept.name for concept in self.concepts]

    @property
    def catalog(self) -> Catalog:
        catalog = self.get_input("catalog", Catalog)
        assert catalog
        return catalog

    @property
    def labels(self) -> ShardedArtifact | None:
        return self.get_input("labels", ShardedArtifact)

    @property
    def duplicates(self) -> Duplicates:
        """The duplicate groups, which are empty for a stage that does not need `duplicates`."""
        return self.get_input("duplicates", Duplicates) or Duplicates.create_empty(self.catalog)

    @property
    def feature_store(self) -> FeatureStore:
        content = self.get_input("features", dict) or {}
        text = self.get_input("features.text", dict) or {}
        return FeatureStore(self.catalog, content | text, self.duplicates)

    @property
    def source_job(self) -> Context | None:
        """The context of the job that `adapt.source` names."""
        return self.get_input("source job", Context)

    @property
    def model(self) -> StoredModel | None:
        """The model to score with: the current one if the stage needs `publish`, and else `trained_model`."""
        published = self.get_input("publish", PublishedModel)
        return published.model if published else self.trained_model

    @property
    def trained_model(self) -> StoredModel | None:
        """The planned model. It is None while its key is unknown, because its inputs have yet to be computed."""
        stages = [stage for stage in MODEL_STAGES if stage in self.inputs]
        return self.get_input(stages[-1], StoredModel) if stages else None

    @functools.cached_property
    def annotation_key(self) -> str | None:
        """A hash of the job's annotations, or None if it has no `reviewed` file or that file has no rows."""
        checksum = self.output.checksum(self.job.reviewed, "reviewed")
        table = self.job.get_table("reviewed", list_known_names(self.concepts))
        if not checksum or not any(map(len, read_judgments(table, required=True))):
            return None
        settings = [*self.job.get_column_identity("reviewed"), *get_former_name_identity(self.concepts)]
        return hash_to_key(checksum, settings) if settings else checksum

    def open_pair_files(self) -> PairFiles:
        return PairFiles(self.job, self.catalog, self.concepts, self.duplicates)

    def describe_tables(self) -> list[str]:
        """Return the notes on the columns of the tables that no artifact describes. Readers get none."""
        if self.policy.read_only:
            return []
        notes = []
        for setting in ("concepts", "vocabulary"):
            if getattr(self.job, setting):
                notes += format_concept_notes(self.job.get_table(setting))
        for setting in ("truth", "reviewed"):
            if getattr(self.job, setting) not in (None, RECORDS):
                notes += format_judgment_notes(self.open_pair_files().get_table(setting))
        return notes

    def plan_rows(self, stage: str, key: str, inputs: ShardInputs) -> ShardedArtifact:
        return plan_rows(self.output, self.catalog, stage, key, inputs, self.policy)

    def plan_model(self, stage: str, key: str | None, revision: int, caches: Sequence[Artifact[Any]] = ()) -> ModelPlan:
        """Return the plan of a stage that stores a model under `key`, and needs `caches` as well."""
        if key is None:
            return StagePlan(None, caches, {stage: StageStats.for_single_result("its inputs change")})
        stored = StoredModel(self.output, key)
        reason = ""
        if self.policy.is_forced(stage):
            reason = "forced"
        elif not stored.exists:
            reason = "no model is stored for these inputs and settings"
        elif self.policy.is_outdated(stored.artifact.metadata["revision"], revision):
            reason = "the stored model is from an earlier release"
        return StagePlan(stored, [stored.artifact, *caches], {stage: StageStats.for_single_result(reason)})


class StageModule[Result, Work](Protocol):
    """The two functions that a stage's module defines."""

    def plan_stage(self, context: Context) -> StagePlan[Result, Work]:
        """Compare the stored artifacts with the stage's inputs and settings, and write nothing."""

    def execute_stage(self, context: Context, plan: StagePlan[Result, Work], writer: Writer) -> StagePlan[Result, Work]:
        """Compute what `plan` reports as stale. It is called even if nothing is."""


@dataclass(frozen=True)
class Stage:
    name: str
    module: StageModule[Any, Any]
    needs: tuple[str, ...]  # the stages whose results it reads; those that apply to the job run first
    directory: str | None = None  # a regular expression for the parent of its artifacts, relative to the output
    applies: Callable[[Job], object] = lambda job: True
