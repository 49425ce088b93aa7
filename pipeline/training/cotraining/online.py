"""Online WELL as the solver of the concatenated head: self-paced Adam steps on the noise model's soft labels."""

from typing import Any

import numpy as np
import torch

from pipeline.training import equations, ridge
from pipeline.training.checkpointing import PassRunner
from pipeline.training.linalg import matmul_transposed
from pipeline.training.loader import Batch, DataLoader
from pipeline.training.loss_queues import LossQueues
from pipeline.training.settings import CONCAT, TrainSettings

DEFAULT_EPOCHS = 35
_LEARNING_RATE_FACTOR = 5  # over the published rate, which underfits in the few steps that a small corpus gives
_L2_COEFFICIENT = 10.0  # of the whitened weights, per unit of a concept's prevalence


def choose_batch_size(video_count: int) -> int:
    """Large batches would leave a small corpus too few steps to learn in."""
    return int(np.clip(video_count // 10, 8, np.clip(video_count // 100, 256, 1024)))


def compute_whitening(covariance: torch.Tensor, shrinkage: float) -> torch.Tensor:
    """Return the symmetric matrix (covariance + shrinkage * I) ** -0.5."""
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance)
    return (eigenvectors * (eigenvalues.clamp(min=0) + shrinkage).rsqrt()) @ eigenvectors.T


class OnlineSolver:
    """The loader's pairs are the soft labels, with their probability as `confidence`.

    Steps are taken on whitened features, since an L2 penalty on correlated columns favors their shared directions.
    """

    def __init__(
        self,
        loader: DataLoader,
        settings: TrainSettings,
        gram: torch.Tensor,
        penalty: float,
        attention: ridge.FoldHeads,
    ) -> None:
        data = loader.data
        labels = data.pairs
        to_device = loader.context.to_device
        self.loader = loader
        self.settings = settings
        self.attention = attention
        self.columns = loader.columns[CONCAT]
        self.epoch_count = settings.epochs or DEFAULT_EPOCHS
        self.batch_size = settings.batch_size or choose_batch_size(data.video_count)
        self.mean, covariance = ridge.compute_mean_covariance(gram.sum(0), self.columns)
        self.whitening = compute_whitening(covariance, penalty / float(gram[:, -1, -1].sum()))
        probabilities = labels.apply_annotations(labels.confidence)
        self.probabilities = to_device(probabilities)
        annotation_weight = settings.hyperparameters.annotation_weight
        self.pair_weights = to_device(np.where(labels.annotation == 0, 1, annotation_weight).astype(np.float32))
        self.is_annotated = to_device(labels.annotation != 0)
        prevalence = (data.sum_by_concept(probabilities) + 0.5) / ((data.segment_count or data.video_count) + 1)
        self.prevalence = to_device(prevalence.astype(np.float32))
        self.bias = self.prevalence.logit()
        self.weight = self.bias.new_zeros(data.concept_count, self.columns.stop)
        groups: list[dict[str, Any]] = [{"params": [self.weight]}, {"params": [self.bias], "weight_decay": 0.0}]
        self.optimizer = torch.optim.AdamW(groups, weight_decay=settings.weight_decay, fused=True)
        self.queues = LossQueues.create_empty(data, settings.queue, self.batch_size, loader.context)

    def get_state(self) -> dict[str, Any]:
        tensors = {"weight": self.weight, "bias": self.bias} | self.queues.get_state()
        return {"tensors": tensors, "optimizer": self.optimizer.state_dict()}

    def load_state(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        for name, tensor in self.get_state()["tensors"].items():
            tensor.copy_(state["tensors"][name])

    def _select_pairs(self, batch: Batch, pair_logits: torch.Tensor, keep_rate: float) -> torch.Tensor:
        """Return each pair's self-paced weight. The held-out voters and the head being trained vote on it."""
        to_device = self.loader.context.to_device
        index = to_device(batch.pair_index)
        concept = self.loader.data.pairs.concept[batch.pair_index]
        votes = torch.stack([self.probabilities[index], pair_logits.sigmoid()])
        confidence = equations.vote_confidences(votes, self.settings.voting)
        self.queues.push_losses(to_device(concept), equations.compute_positive_loss(confidence))
        if keep_rate >= 1:
            return self.pair_weights[index]
        weights = equations.compute_cotraining_weight(confidence, self.queues.compute_ages(concept, keep_rate))
        return torch.where(self.is_annotated[index], self.pair_weights[index], weights)

    def take_step(self, batch: Batch, keep_rate: float) -> torch.Tensor:
        """Take one Adam step on equation 4, and return the loss on the batch's positives."""
        context = self.loader.context
        x = matmul_transposed(batch.x[:, self.columns] - self.mean, self.whitening)
        entries = (batch.entry_concept, batch.entry_row)
        logits = matmul_transposed(self.weight, x).add_(self.bias[:, None])
        entry_logits = logits[entries]
        pair_logits = batch.pool_pairs(entry_logits)
        pair_weights = self._select_pairs(batch, pair_logits, keep_rate)
        probabilities = self.probabilities[context.to_device(batch.pair_index)]
        attention = (
            self.attention.score_entries(ridge.ALL_FOLDS, batch) * ridge.LOGIT_SCALE if batch.pair_bags else None
        )
        targets = ridge.spread_targets(batch, probabilities, attention)
        entry_weights = pair_weights[batch.pair_bags.index] if batch.pair_bags else pair_weights
        # The clamp keeps denormal numbers, which are slow, out of the products.
        errors = logits.clamp_(min=-40).sigmoid_()
        errors[entries] = (errors[entries] - targets) * entry_weights
        errors *= batch.expand_videos(self.loader.compute_video_weights(batch.block)) / self.batch_size
        gradients = [matmul_transposed(errors, x.T), errors.sum(1)]
        context.all_reduce_coalesced(gradients)
        self.weight.grad = gradients[0].addcmul_(self.weight, self.prevalence[:, None], value=_L2_COEFFICIENT)
        self.bias.grad = gradients[1]
        self.optimizer.step()
        return equations.compute_weighted_loss(pair_weights, pair_logits, probabilities)

    def _run_epoch(self, epoch: int) -> float:
        """Train for one pass. The soft labels already discount the noise, so p grows to 1, halfway through."""
        progress = epoch / self.epoch_count
        keep_rate = float(np.interp(progress, [0, 0.5], [self.settings.keep_start, 1])) if epoch else 1.0
        for group in self.optimizer.param_groups:
            group["lr"] = _LEARNING_RATE_FACTOR * self.settings.learning_rate * min(2 * (1 - progress), 1)
        loss = torch.zeros((), device=self.weight.device)
        for batch in self.loader.iterate_steps(epoch, self.batch_size):
            loss += self.take_step(batch, keep_rate)
        return float(self.loader.context.all_reduce_sum(loss)) / max(len(self.pair_weights), 1)

    def run_epochs(self, passes: PassRunner) -> list[float]:
        """Fit `weight`, resuming from the state in `passes`, and return the mean loss of each epoch."""
        if "solver" in passes.state:
            self.load_state(passes.state["solver"])

        def run_epoch(epoch: int) -> float:
            loss = self._run_epoch(epoch)
            passes.state["solver"] = self.get_state()
            return loss

        return [passes.run_once(f"epoch {epoch}", run_epoch, epoch) for epoch in range(self.epoch_count)]
