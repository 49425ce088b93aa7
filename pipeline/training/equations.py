"""Equations 3 to 6 of the MMCo paper."""

import torch

from pipeline.training.settings import Voting


def compute_self_paced_weight(loss: torch.Tensor, age: torch.Tensor) -> torch.Tensor:
    """Equation 3: v = 1 - l / λ for a loss l below the age λ, else 0."""
    return torch.where(loss < age, 1 - loss / age, 0.0)


def compute_weighted_loss(weight: torch.Tensor, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Equation 4: the sum over videos n and concepts c of V[n, c] L(y[n, c], g(x[n], w, c)), L being cross entropy."""
    return torch.nn.functional.binary_cross_entropy_with_logits(logits, labels, weight, reduction="sum")


def compute_positive_loss(confidence: torch.Tensor) -> torch.Tensor:
    """Return L(s, y) for y = 1."""
    return -confidence.clamp(min=1e-30).log()


def compute_cotraining_weight(confidence: torch.Tensor, age: torch.Tensor) -> torch.Tensor:
    """Equation 5: v = max(0, 1 - L(s, y) / λ) for a pseudo positive whose voted confidence is s."""
    return compute_self_paced_weight(compute_positive_loss(confidence), age)


def vote_confidences(confidences: torch.Tensor, voting: Voting) -> torch.Tensor:
    """Equation 6: s = h(g¹, ..., gᴹ), from (heads, examples). A head that abstains gives NaN.

    So that a missing modality has no effect, the product is the geometric mean of the votes to the power M.
    """
    if voting == "max":
        return confidences.nan_to_num(0.0).amax(0)
    if voting == "average":
        return confidences.nanmean(0).nan_to_num(0.0)
    return (confidences.log().nanmean(0) * len(confidences)).exp().nan_to_num(0.0)
