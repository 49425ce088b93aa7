"""The training loop of one worker, which is either a Ray Train worker or this process."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from pipeline.data.feature_store.training_reader import ShardDataLoader
from pipeline.evaluation.chance import compute_chance_ap
from pipeline.models.model import Branch, Classifier, Model
from pipeline.models.stored import ZERO_SHOT_DIRECTORY, store_model
from pipeline.runtime.session import WorkerSession
from pipeline.stages.train.incremental import StateFiles
from pipeline.storage import files
from pipeline.training.checkpointing import Callbacks, IntervalTimer
from pipeline.training.cotraining.update import Increment, update_model
from pipeline.training.cotraining.voters import MIN_LABELS
from pipeline.training.data import TrainingData, TrainingResult
from pipeline.training.distributed import DistributedContext
from pipeline.training.fit import fit_model
from pipeline.training.settings import TrainSettings

_PROGRESS_INTERVAL_SECONDS = 1


@dataclass(frozen=True)
class TrainingTask:
    settings: TrainSettings
    data: TrainingData
    concepts: list[str]
    video_ids: pl.Series  # of the pairs
    model_directory: str
    metadata: dict[str, Any]  # for the model's manifest
    check_lease: Callable[[], None]
    state_files: StateFiles | None = None  # None if no later run will update the model
    increment: Increment | None = None  # None for a full fit

    def _build_selection_table(self, result: TrainingResult) -> pl.DataFrame:
        pairs = self.data.pairs
        selection = result.selection
        votes = [pl.Series(f"vote.{name}", vote, pl.Float32).fill_nan(None) for name, vote in selection.votes.items()]
        columns = {"id": self.video_ids, "concept": pairs.concept.astype(np.int32), "confidence": pairs.confidence}
        return pl.DataFrame(columns | {"matched": pairs.is_matched, "mark": pairs.annotation}).with_columns(
            *votes,
            weight=selection.weight,
            kept=selection.is_kept,
            score=selection.score,
            easiness=selection.easiness,
            history=selection.history,
        )

    def _compute_concept_stats(self, result: TrainingResult) -> dict[str, np.ndarray]:
        data = self.data
        example_counts = data.sum_by_concept(np.ones(len(data.pairs)))
        match_counts = data.sum_by_concept(data.pairs.is_matched)
        # Co-training's score is the probability of being true. The published methods keep a fixed fraction.
        noise = np.full(data.concept_count, np.nan)
        if self.settings.uses_cotraining:
            true_counts = data.sum_by_concept(result.selection.score)
            noise = 1 - np.divide(true_counts, example_counts, out=noise, where=example_counts > 0)
        return result.concept_stats | {
            "examples": example_counts,
            "kept": data.sum_by_concept(result.selection.is_kept),
            "noise": noise,
            "agreement": np.where(match_counts >= MIN_LABELS, result.concept_stats["agreement"], np.nan),
            "agreement_chance": compute_chance_ap(match_counts, data.video_count),
        }

    def _save_result(self, result: TrainingResult) -> None:
        def build_model(classifier: Classifier, name_weight: np.ndarray | None = None) -> Model:
            branch = Branch(result.normalizer, classifier, np.arange(len(self.concepts)), name_weight)
            return Model(self.concepts, (branch,), pooling=result.pooling)

        if result.zero_shot_classifier:
            self.check_lease()
            build_model(result.zero_shot_classifier).save(files.join(self.model_directory, ZERO_SHOT_DIRECTORY))
        metadata = self.metadata | {
            "method": self.settings.method,
            "videos": self.data.video_count,
            "stages": result.selection.stage_count,
            "curve": result.curve,
            "chosen": result.fitted_values,
            "settings": self.settings.dump_for_key(),
        }
        selection = self._build_selection_table(result)
        model = build_model(result.classifier, result.name_weight)
        concept_stats = self._compute_concept_stats(result)
        store_model(self.model_directory, model, selection, concept_stats, metadata, self.check_lease)
        if self.state_files and result.update_state:
            self.state_files.save_state(result.update_state, self.check_lease)

    def run_worker(self, session: WorkerSession) -> None:
        """Resume from the session's checkpoint, and leave the model in `model_directory`."""
        context = DistributedContext(session.rank, session.world_size, session.device)
        source = ShardDataLoader(session.read_batches, self.data.seed, session.use_cache)
        checkpoint_timer = IntervalTimer(self.settings.checkpoint_seconds, context)
        progress_timer = IntervalTimer(_PROGRESS_INTERVAL_SECONDS, context)

        def save_checkpoint(state: dict[str, Any]) -> None:
            if checkpoint_timer.restart_if_expired():
                session.save_checkpoint(state)

        def report_progress(completed: int, planned: int) -> None:
            if completed == planned or progress_timer.restart_if_expired():
                session.report_progress(completed / planned)

        if self.state_files and self.increment:
            state = self.state_files.load_state(session.device)
            result = update_model(self.data, source, self.settings, context, self.increment, state)
            report_progress(1, 1)
        else:
            callbacks = Callbacks(report_progress, save_checkpoint)
            result = fit_model(self.data, source, self.settings, context, callbacks, session.restored_state)
        if session.rank == 0:
            self._save_result(result)
