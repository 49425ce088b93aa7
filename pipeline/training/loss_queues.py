"""The age λ of each concept, from a FIFO queue of its positives' recent losses (section 2.2).

The queues are on the trainer's device, and no shape depends on their values, so a step needs no synchronization.
"""

from dataclasses import dataclass

import numpy as np
import torch

from pipeline.training.data import TrainingData
from pipeline.training.distributed import DistributedContext


@dataclass(frozen=True)
class LossQueues:
    context: DistributedContext
    # Each tensor has a row per concept, and a last one that receives padding.
    losses: torch.Tensor  # (concepts + 1, length) ring buffers, infinite where unfilled
    push_count: torch.Tensor
    capacity: torch.Tensor
    max_batch_pairs: int  # in one worker's batch

    @classmethod
    def create_empty(cls, data: TrainingData, length: int, batch_size: int, context: DistributedContext) -> LossQueues:
        """A queue is no longer than its concept has positives, so it never holds a loss more than an epoch old."""
        capacity = np.append(np.bincount(data.pairs.concept, minlength=data.concept_count).clip(1, length), 1)
        losses = torch.full((len(capacity), int(capacity.max())), torch.inf, device=context.device)
        pairs_per_video = np.sort(np.unique(data.pairs.row_id, return_counts=True)[1])
        max_batch_pairs = int(pairs_per_video[-batch_size - 1 :].sum())
        return cls(
            context, losses, context.to_device(np.zeros_like(capacity)), context.to_device(capacity), max_batch_pairs
        )

    def get_state(self) -> dict[str, torch.Tensor]:
        """Return views of the tensors that a checkpoint holds."""
        return {"losses": self.losses[:-1], "push_count": self.push_count[:-1]}

    def push_losses(self, concept: torch.Tensor, loss: torch.Tensor) -> None:
        """Append every worker's losses to their concepts' queues."""
        padding_row = len(self.capacity) - 1
        columns = torch.stack([concept.float(), loss])
        concept, loss = self.context.all_gather_columns(columns, self.max_batch_pairs, padding_row)
        concept, order = concept.long().sort(stable=True)
        position = torch.arange(len(concept), device=concept.device)
        capacity = self.capacity[concept]
        slot = (self.push_count[concept] + position - torch.searchsorted(concept, concept)) % capacity
        is_overwritten = torch.searchsorted(concept, concept, right=True) - position > capacity
        self.losses[concept.masked_fill(is_overwritten, padding_row), slot] = loss[order]
        self.push_count.index_add_(0, concept, torch.ones_like(concept))

    def compute_ages(self, concept: np.ndarray, keep_rate: float) -> torch.Tensor:
        """Return, for each given concept, the `keep_rate` quantile of its queue; infinite if that is empty."""
        unique_concepts, inverse = map(self.context.to_device, np.unique(concept, return_inverse=True))
        ordered = self.losses[unique_concepts]
        if ordered.is_cpu:
            ordered.numpy().sort(axis=1)  # many times as fast as PyTorch's
        else:
            ordered = ordered.sort(dim=1).values
        last = (torch.minimum(self.push_count, self.capacity)[unique_concepts, None] - 1).clamp_(min=0)
        position = keep_rate * last.double()
        lower = position.long()
        low = ordered.gather(1, lower)
        high = ordered.gather(1, torch.minimum(lower + 1, last))
        # A queue of one loss has no quantiles, so its example is always kept.
        return low.lerp(high, (position - lower).float()).masked_fill_(last == 0, torch.inf)[inverse, 0]
