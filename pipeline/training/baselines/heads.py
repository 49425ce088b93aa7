"""The classifiers of the published recipe, with explicit gradients.

Autograd would hold dense labels, weights and losses of size videos x concepts. The gradient of equation 4 with
respect to the logits is V * (sigmoid - y), and y is sparse, so it is computed in place from the logits.
"""

import math

import torch

from pipeline.training.linalg import matmul_transposed


class Head:
    """A linear classifier, after a hidden layer if `hidden_dim` is not 0. Logits are (concepts, videos)."""

    def __init__(self, feature_dim: int, hidden_dim: int, prevalence: torch.Tensor, generator: torch.Generator) -> None:
        self.parameters = [prevalence.new_zeros(len(prevalence), hidden_dim or feature_dim), prevalence.logit(1e-7)]
        if hidden_dim:
            hidden_weight = torch.randn(hidden_dim, feature_dim, generator=generator) / math.sqrt(feature_dim)
            self.parameters += [hidden_weight.to(prevalence.device), prevalence.new_zeros(hidden_dim)]

    def compute_features(self, x: torch.Tensor) -> torch.Tensor:
        """Return the input of the output layer."""
        if not self.parameters[2:]:
            return x
        weight, bias = self.parameters[2:]
        return matmul_transposed(x, weight).add_(bias).relu_()

    def compute_logits(self, features: torch.Tensor) -> torch.Tensor:
        return matmul_transposed(self.parameters[0], features).add_(self.parameters[1][:, None])

    def compute_pair_logits(self, x: torch.Tensor, row: torch.Tensor, concept: torch.Tensor) -> torch.Tensor:
        return (self.compute_features(x)[row] * self.parameters[0][concept]).sum(1) + self.parameters[1][concept]

    def set_gradients(self, x: torch.Tensor, features: torch.Tensor, error: torch.Tensor, scale: float) -> None:
        """`error` is the gradient with respect to the logits; `scale` multiplies it."""
        gradients = [matmul_transposed(error, features.T * scale), error.sum(1) * scale]
        if self.parameters[2:]:
            hidden_error = matmul_transposed(self.parameters[0].T, error.T).mul_((features.T > 0) * scale)
            gradients += [matmul_transposed(hidden_error, x.T), hidden_error.sum(1)]
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient
