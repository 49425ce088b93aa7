"""The transformer layers that the SigLIP, X-CLIP and Whisper encoders share.

These towers replace transformers' model classes for speed. After importing PyTorch, every worker imports and loads all
three in 2.3 CPU seconds, against 7.0 with transformers 5.27, of which 5.5 are imports. They also fuse the attention
projections, and Whisper's runs on unpadded audio.
"""

from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from pipeline.encoders.encoder import read_checkpoint
from pipeline.encoders.hub import list_weight_files

_HEAD_DIM = 64
Activation = Callable[[torch.Tensor], torch.Tensor]


def compute_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """Return multi-head attention over inputs of shape (batch, tokens, width)."""
    q, k, v = (x.unflatten(2, (-1, _HEAD_DIM)).transpose(1, 2) for x in (q, k, v))
    return nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


class SelfAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.out_proj = nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.out_proj(compute_attention(*self.qkv(x).chunk(3, dim=2)))


class Mlp(nn.Module):
    def __init__(self, width: int, activation: Activation = nn.functional.gelu) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, 4 * width)
        self.fc2 = nn.Linear(4 * width, width)
        self.activation = activation

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.fc2(self.activation(self.fc1(x)))


class Block(nn.Module):
    def __init__(self, width: int, activation: Activation = nn.functional.gelu, eps: float = 1e-5) -> None:
        super().__init__()
        self.layer_norm1 = nn.LayerNorm(width, eps)
        self.self_attn = SelfAttention(width)
        self.layer_norm2 = nn.LayerNorm(width, eps)
        self.mlp = Mlp(width, activation)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.self_attn(self.layer_norm1(x))
        return x + self.mlp(self.layer_norm2(x))


def read_tower_weights(directory: Path, replacements: dict[str, str], prefix: str) -> dict[str, torch.Tensor]:
    """Return the tensors of a transformers model whose names start with `prefix` after the `replacements`.

    The prefix is removed, and each attention layer's three projections are fused. Safetensors files are memory-mapped.
    """
    tensors: dict[str, torch.Tensor] = {}
    for path in list_weight_files(directory):
        tensors |= safetensors.torch.load_file(path) if path.suffix == ".safetensors" else read_checkpoint(str(path))
    for old, new in replacements.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    tensors = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    for stem in [name.removesuffix("q_proj.weight") for name in tensors if name.endswith("q_proj.weight")]:
        # Some models omit the key bias, which cancels in the softmax.
        tensors.setdefault(f"{stem}k_proj.bias", torch.zeros_like(tensors[f"{stem}q_proj.bias"]))
        for suffix in ("weight", "bias"):
            tensors[f"{stem}qkv.{suffix}"] = torch.cat([tensors.pop(f"{stem}{role}_proj.{suffix}") for role in "qkv"])
    return tensors


def count_layers(tensors: dict[str, torch.Tensor]) -> int:
    return sum(name.startswith("layers.") and name.endswith(".self_attn.qkv.weight") for name in tensors)
