"""Matrix products and ridge regression on tensors that fit in memory."""

from collections.abc import Sequence

import torch

from pipeline import torch_private

_HAS_ONEDNN = torch.backends.mkldnn.is_available()


def matmul_transposed(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Return a @ b.T in float32, outside autograd.

    On a CPU it goes through oneDNN: PyTorch's default, MKL, leaves AVX-512 unused on AMD and runs at a third of the
    speed. oneDNN builds a kernel for each new shape, which costs more than it saves on small products.
    """
    if _HAS_ONEDNN and a.is_cpu and a.numel() * len(b) > 1 << 25:
        return torch_private.compute_linear(a.contiguous(), b.contiguous())
    return a @ b.T


def solve_ridge(gram: torch.Tensor, cross: torch.Tensor, penalty: float) -> torch.Tensor:
    """Return (concepts, feature_dim) weights, from X'X and from Y'X of the same shape as the weights."""
    feature_dim = len(gram)
    factor = torch.linalg.cholesky(gram + penalty * torch.eye(feature_dim, device=gram.device))
    if len(cross) > feature_dim:  # inverting once is then cheaper than solving for each concept
        return matmul_transposed(cross, torch.cholesky_inverse(factor))
    return torch.cholesky_solve(cross.T, factor).T


class CrossValidation:
    """Ridge fits that each hold out one fold. X'X is computed once, and their part is subtracted from it."""

    def __init__(self, x: torch.Tensor) -> None:
        self._x = x  # (videos, feature_dim)
        self._gram = matmul_transposed(x.T, x.T)

    def fit_without(
        self, held_out: torch.Tensor, targets: torch.Tensor, penalties: Sequence[float]
    ) -> list[torch.Tensor]:
        """Return (concepts, feature_dim) weights per penalty. `targets` is (concepts, videos not held out)."""
        excluded = self._x[held_out].T
        gram = self._gram - matmul_transposed(excluded, excluded)
        cross = matmul_transposed(targets, self._x[~held_out].T)
        return [solve_ridge(gram, cross, penalty) for penalty in penalties]
