"""Online WELL with multimodal co-training as published, and its baselines: one loop of Adam steps."""

from typing import Any

import numpy as np
import torch

from pipeline.models.linear import LinearClassifier
from pipeline.training import equations, ridge
from pipeline.training.baselines.heads import Head
from pipeline.training.baselines.rules import SELECTION_RULES, STAGE_COUNT
from pipeline.training.checkpointing import PassRunner
from pipeline.training.cotraining.calibration import CalibrationEvidence, HeldOutScorer, calibrate_scores
from pipeline.training.cotraining.online import DEFAULT_EPOCHS, choose_batch_size
from pipeline.training.data import Selection, TrainingResult, VideoBlock
from pipeline.training.loader import Batch, DataLoader
from pipeline.training.loss_queues import LossQueues
from pipeline.training.settings import CONCAT, TrainSettings


class SelfPacedLearner:
    def __init__(self, loader: DataLoader, settings: TrainSettings) -> None:
        self.loader = loader
        self.settings = settings
        self.rule = SELECTION_RULES[settings.method]
        data = loader.data
        pairs = data.pairs
        context = loader.context
        self.epoch_count = settings.epochs or DEFAULT_EPOCHS
        self.stage_count = min(STAGE_COUNT, self.epoch_count)
        self.batch_size = settings.batch_size or choose_batch_size(data.video_count)
        self.voters = settings.voters or (list(loader.columns) if self.rule.co_training else [CONCAT])
        positives = np.bincount(pairs.concept)
        self.prevalence = context.to_device((positives / data.video_count).astype(np.float32))
        self.generator = torch.Generator().manual_seed(data.seed)
        self.columns = {name: loader.columns[name] for name in dict.fromkeys([CONCAT, *self.voters])}
        self.heads = {}
        self.gains = {}
        for name, columns in self.columns.items():
            feature_dim = columns.stop - columns.start
            self.heads[name] = Head(
                feature_dim, settings.hidden if name == "audio" else 0, self.prevalence, self.generator
            )
            # Adam's published rate suits columns of about unit variance.
            self.gains[name] = feature_dim**0.5 / (1.0 if name == CONCAT else loader.normalizer.scalings[name].norm)
        self.parameters = [parameter for head in self.heads.values() for parameter in head.parameters]
        groups: list[dict[str, Any]] = [
            {"params": self.parameters[::2]},
            {"params": self.parameters[1::2], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(
            groups, settings.learning_rate, weight_decay=settings.weight_decay, fused=True
        )
        self.queues = LossQueues.create_empty(data, settings.queue, self.batch_size, context)
        self.weight = context.to_device(pairs.apply_annotations(self._compute_initial_weights()))  # each pair's latest
        self.annotation = context.to_device(pairs.annotation)
        self.history = np.zeros(len(pairs), np.uint8)

    def _compute_initial_weights(self) -> np.ndarray:
        data = self.loader.data
        pairs = data.pairs
        if self.rule.start == "equal":
            return np.ones(len(pairs))
        if self.rule.start == "seeds":
            return pairs.compute_rank_fractions(pairs.confidence, data.seed) < self.settings.keep_start
        max_confidence = np.zeros(data.concept_count)
        np.maximum.at(max_confidence, pairs.concept, pairs.confidence)
        return pairs.confidence / max_confidence[pairs.concept]

    def get_state(self) -> dict[str, Any]:
        arrays = {"weight": self.weight, "history": torch.from_numpy(self.history)}
        arrays |= self.queues.get_state()
        return {"parameters": self.parameters, "optimizer": self.optimizer.state_dict(), "arrays": arrays}

    def load_state(self, state: dict[str, Any]) -> None:
        for parameter, saved in zip(self.parameters, state["parameters"], strict=True):
            parameter.copy_(saved)
        self.optimizer.load_state_dict(state["optimizer"])
        for name, array in self.get_state()["arrays"].items():
            array.copy_(torch.as_tensor(state["arrays"][name]))

    def get_keep_rate(self, stage: int) -> float:
        """Return p in the paper."""
        start = self.settings.keep_start
        end = self.rule.keep_end or self.settings.keep_end
        return start + (end - start) * stage / (self.stage_count - 1) if self.stage_count > 1 else end

    def split_inputs(self, batch: Batch) -> dict[str, torch.Tensor]:
        return {name: batch.x[:, columns] * self.gains[name] for name, columns in self.columns.items()}

    def _compute_weights(self, confidence: torch.Tensor, age: torch.Tensor) -> torch.Tensor:
        weight = equations.compute_cotraining_weight(confidence, age)
        return (weight > 0).float() if self.rule.binary or self.settings.weights == "binary" else weight

    def update_weights(self, batch: Batch, votes: torch.Tensor, keep_rate: float | None) -> None:
        """Queue every worker's losses and, unless `keep_rate` is None, reweight this batch's positives."""
        confidence = equations.vote_confidences(votes, self.settings.voting)
        self.queues.push_losses(batch.entry_concept, equations.compute_positive_loss(confidence))
        if keep_rate is not None:
            weight = self._compute_weights(
                confidence, self.queues.compute_ages(self.loader.data.pairs.concept[batch.pair_index], keep_rate)
            )
            index = self.loader.context.to_device(batch.pair_index)
            self.weight[index] = torch.where(self.annotation[index] == 0, weight, self.weight[index])

    def _draw_uniform(self, shape: torch.Size) -> torch.Tensor:
        return self.loader.context.to_device(torch.rand(shape, generator=self.generator).numpy())

    def _subsample_negatives(self, error: torch.Tensor, mines_negatives: bool) -> None:
        """Zero the error of the negatives that this step skips."""
        if self.rule.hard_negatives:
            error *= (self._draw_uniform(error.shape[1:]) < 0.1) | (
                (error > self.prevalence[:, None]) & mines_negatives
            )
        if self.settings.negative_dropout:
            error *= self._draw_uniform(error.shape[1:]) >= self.settings.negative_dropout

    def take_step(self, batch: Batch, keep_rate: float | None) -> torch.Tensor:
        """Take one Adam step on equation 4 for every head, and return the concatenated head's positive loss."""
        context = self.loader.context
        index = context.to_device(batch.pair_index)
        entries = (batch.entry_concept, batch.entry_row)
        inputs = self.split_inputs(batch)
        present = {name: x.any(dim=1) for name, x in inputs.items()}
        features = {name: head.compute_features(inputs[name]) for name, head in self.heads.items()}
        errors = {name: head.compute_logits(features[name]) for name, head in self.heads.items()}
        logits = errors[CONCAT][entries]
        # The clamp keeps denormal numbers, which are slow, out of the products.
        probabilities = {name: error.clamp_(min=-40).sigmoid_()[entries] for name, error in errors.items()}
        if self.rule.pacing == "online":
            votes = [
                probabilities[name].masked_fill(~present[name][batch.entry_row], torch.nan) for name in self.voters
            ]
            self.update_weights(batch, torch.stack(votes), keep_rate)
        weight = self.weight[index]
        if self.settings.dropout:
            weight = weight * (self._draw_uniform(weight.shape) >= self.settings.dropout)
        is_wrong = self.annotation[index] < 0
        for name, head in self.heads.items():
            error = errors[name]
            self._subsample_negatives(error, mines_negatives=keep_rate is not None)
            error[entries] = torch.where(is_wrong, probabilities[name], weight * (probabilities[name] - 1))
            if not error.is_cpu or not present[name].all():  # the check would synchronize a GPU
                error *= present[name]
            head.set_gradients(inputs[name], features[name], error, 1 / self.batch_size)
        context.all_reduce_coalesced([parameter.grad for parameter in self.parameters if parameter.grad is not None])
        self.optimizer.step()
        return equations.compute_weighted_loss(weight, logits, torch.ones_like(logits))

    def compute_votes(self) -> np.ndarray:
        """Return the (voters, pairs) confidences of the current model, in one pass."""
        votes = np.zeros((len(self.voters), len(self.weight)), np.float32)
        for _, batch in self.loader.iterate_folds(labeled_only=True):
            inputs = self.split_inputs(batch)
            for head_votes, name in zip(votes, self.voters, strict=True):
                logits = self.heads[name].compute_pair_logits(inputs[name], batch.entry_row, batch.entry_concept)
                absent = ~inputs[name].any(dim=1)[batch.entry_row]
                head_votes[batch.pair_index] = logits.sigmoid().masked_fill(absent, torch.nan).cpu().numpy()
        return self.loader.context.all_reduce_array(votes)

    def _update_all_weights(self, keep_rate: float) -> None:
        """Batch WELL's step 4: with the model fixed, reweight every positive against the exact percentile."""
        pairs = self.loader.data.pairs
        confidence = equations.vote_confidences(torch.from_numpy(self.compute_votes()), self.settings.voting)
        loss = equations.compute_positive_loss(confidence).numpy()
        age = np.full(self.loader.data.concept_count, np.inf, np.float32)
        previous_weight = self.weight.cpu().numpy()
        is_selected = self.rule.is_permanent & (previous_weight > 0)  # these use up part of the keep rate
        is_excluded = ~is_selected & (pairs.compute_rank_fractions(np.where(is_selected, 1, -loss)) >= keep_rate)
        np.minimum.at(age, pairs.concept[is_excluded], loss[is_excluded])
        weight = self._compute_weights(confidence, torch.from_numpy(age[pairs.concept])).numpy()
        weight = pairs.apply_annotations(np.maximum(weight, previous_weight) if self.rule.is_permanent else weight)
        self.weight = self.loader.context.to_device(weight)

    def run_epoch(self, epoch: int) -> dict[str, float]:
        """Train for one pass, and return its point of the training curve."""
        context = self.loader.context
        stage = epoch * self.stage_count // self.epoch_count
        warmup_epochs = max(1, self.epoch_count // 12)
        keep_rate = self.get_keep_rate(stage) if epoch >= warmup_epochs else None
        starts_stage = stage > 0 and self.stage_count * (epoch - 1) < stage * self.epoch_count
        if keep_rate and self.rule.pacing == "alternating" and starts_stage:
            self._update_all_weights(keep_rate)
        self.generator.manual_seed(hash((self.loader.data.seed, epoch, context.rank)))
        loss = torch.zeros((), device=context.device)
        is_local = np.zeros(len(self.weight), bool)
        for batch in self.loader.iterate_steps(epoch, self.batch_size):
            loss += self.take_step(batch, keep_rate)
            is_local[batch.pair_index] = True
        self.weight = context.all_reduce_sum(self.weight * context.to_device(is_local))
        weight = self.weight.cpu().numpy()
        kept = weight > 0
        self.history &= ~np.uint8(1 << stage)
        self.history |= kept.astype(np.uint8) << stage
        mean_loss = float(context.all_reduce_sum(loss)) / max(float(weight.sum()), 1e-9)
        return {"epoch": epoch + 1, "stage": stage, "kept": float(kept.mean()), "loss": mean_loss}


def _compute_diagnostics(loader: DataLoader, penalty: float) -> dict[str, np.ndarray]:
    """Return each pair's `easiness`, and each concept's `agreement` of a held-out ridge head with its labels."""
    gram = ridge.accumulate_gram(loader)
    columns = loader.columns[CONCAT]
    cross = ridge.accumulate_cross(loader, (loader.data.pairs.annotation >= 0).astype(np.float32))
    calibration = calibrate_scores(
        loader, HeldOutScorer(ridge.solve_heads(gram, cross, columns, penalty)), CalibrationEvidence()
    )
    return {"agreement": calibration["agreement"], "easiness": ridge.score_easiness(loader, gram, columns, penalty)}


def fit_self_paced(
    loader: DataLoader, sample: VideoBlock, settings: TrainSettings, penalty: float, passes: PassRunner
) -> TrainingResult:
    learner = SelfPacedLearner(loader, settings)
    if "learner" in passes.state:
        learner.load_state(passes.state["learner"])

    def run_epoch(epoch: int) -> dict[str, float]:
        point = learner.run_epoch(epoch)
        passes.state["learner"] = learner.get_state()
        return point

    curve = [passes.run_once(f"epoch {epoch}", run_epoch, epoch) for epoch in range(learner.epoch_count)]
    diagnostics = passes.run_once("diagnostics", _compute_diagnostics, loader.reduce_dimension(sample), penalty)
    votes = learner.compute_votes()
    selection = Selection(
        weight=learner.weight.cpu().numpy(),
        history=learner.history,
        stage_count=learner.stage_count,
        score=equations.vote_confidences(torch.from_numpy(votes), settings.voting).numpy(),
        easiness=diagnostics["easiness"],
        votes=dict(zip(learner.voters, votes, strict=True)),
    )
    weight, bias = (parameter.cpu().numpy() for parameter in learner.heads[CONCAT].parameters)
    classifier = LinearClassifier(weight * np.float32(learner.gains[CONCAT]), bias)
    fitted_values = {"epochs": learner.epoch_count, "batch_size": learner.batch_size}
    concept_stats = {"agreement": diagnostics["agreement"]}
    return TrainingResult(loader.content_normalizer, classifier, selection, curve, concept_stats, fitted_values)
