"""The entry point of training, which every worker calls."""

import dataclasses
from typing import Any

import torch

from pipeline.models.normalizer import Normalizer
from pipeline.training.baselines.self_paced import fit_self_paced
from pipeline.training.checkpointing import Callbacks, PassRunner
from pipeline.training.cotraining.learner import estimate_pass_count, fit_cotraining
from pipeline.training.cotraining.online import DEFAULT_EPOCHS
from pipeline.training.data import BlockSource, TrainingData, TrainingResult
from pipeline.training.distributed import DistributedContext
from pipeline.training.loader import DataLoader, draw_sample
from pipeline.training.preprocessing import fit_preprocessor
from pipeline.training.settings import TrainSettings

_SINGLE_PROCESS = DistributedContext()
_NO_CALLBACKS = Callbacks()


@torch.no_grad()
def fit_model(
    data: TrainingData,
    source: BlockSource,
    settings: TrainSettings,
    context: DistributedContext = _SINGLE_PROCESS,
    callbacks: Callbacks = _NO_CALLBACKS,
    state: dict[str, Any] | None = None,
) -> TrainingResult:
    """Return the trained model. `state` is what `callbacks.on_checkpoint` last received, to resume from."""
    if settings.uses_cotraining:
        fit_method = fit_cotraining
        pass_count = estimate_pass_count(settings)
    else:
        fit_method = fit_self_paced
        pass_count = 2 + (settings.epochs or DEFAULT_EPOCHS)
    passes = PassRunner(state or {}, callbacks, pass_count)
    sample, local_video_count = draw_sample(data, source, context)
    arguments = (sample, data, context, "tuning" not in settings.without)
    preprocessor = passes.run_once("preprocessor", context.broadcast_from_rank_zero, fit_preprocessor, *arguments)
    loader = DataLoader(data, source, context, Normalizer.from_dict(preprocessor["scalings"]), local_video_count)
    result = fit_method(loader, sample, settings, preprocessor["penalty"], passes)
    callbacks.on_progress(pass_count, pass_count)
    modality_weights = {name: scaling.norm for name, scaling in result.normalizer.scalings.items()}
    return dataclasses.replace(result, fitted_values=result.fitted_values | {"modality_weights": modality_weights})
