"""SigLIP 2's vision and text towers."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pipeline.encoders import blocks, kernels
from pipeline.encoders.encoder import Encoder, load_model_weights
from pipeline.encoders.hub import Part, Snapshot, download_snapshot, load_tokenizer
from pipeline.encoders.settings import EncoderSettings
from pipeline.errors import InputError
from pipeline.media.sampling import Pictures
from pipeline.runtime.device import get_device

REPOSITORY = "google/siglip2-base-patch16-224"
_EPSILON = 1e-6
_TEXT_BATCH_SIZE = 16
_NAME_REPLACEMENTS = {"encoder.": "", "embeddings.": "", "attention.": "", "position_embedding.weight": "positions"}


def _build_layers(width: int, depth: int) -> nn.Sequential:
    # Training used the tanh approximation of GELU, which is slower in PyTorch and differs by less than 0.001.
    return nn.Sequential(*(blocks.Block(width, eps=_EPSILON) for _ in range(depth)))


class _AttentionPool(nn.Module):
    """One learned query attends to every token."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.zeros(1, 1, width))
        self.kv = nn.Linear(width, 2 * width)
        self.out_proj = nn.Linear(width, width)
        self.layernorm = nn.LayerNorm(width, _EPSILON)
        self.mlp = blocks.Mlp(width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.out_proj(blocks.compute_attention(self.query.expand(len(x), -1, -1), *self.kv(x).chunk(2, dim=2)))
        return (x + self.mlp(self.layernorm(x)))[:, 0]


class VisionTower(nn.Module):
    def __init__(self, width: int = 768, depth: int = 12, patch_size: int = 16, token_count: int = 196) -> None:
        super().__init__()
        self.patch_embedding = nn.Conv2d(3, width, patch_size, patch_size)
        self.positions = nn.Parameter(torch.zeros(token_count, width))
        self.layers = _build_layers(width, depth)
        self.post_layernorm = nn.LayerNorm(width, _EPSILON)
        self.head = _AttentionPool(width)

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        x = self.patch_embedding(frames).flatten(2).transpose(1, 2) + self.positions
        return self.head(self.post_layernorm(self.layers(x)))


class _TextTower(nn.Module):
    def __init__(self, width: int, depth: int, token_count: int) -> None:
        super().__init__()
        self.positions = nn.Parameter(torch.zeros(token_count, width))
        self.layers = _build_layers(width, depth)
        self.final_layer_norm = nn.LayerNorm(width, _EPSILON)
        self.head = nn.Linear(width, width)

    def forward(self, embeddings: torch.Tensor) -> torch.Tensor:
        x = self.layers(embeddings + self.positions)
        return self.head(self.final_layer_norm(x[:, -1]))


def _read_tower(settings: EncoderSettings, prefix: str, *parts: Part) -> tuple[Snapshot, dict[str, torch.Tensor]]:
    source = settings.weights or REPOSITORY
    snapshot = download_snapshot(
        source, settings.revision, "config", "weights", *parts, bundle=settings.bundle_directory
    )
    tensors = blocks.read_tower_weights(snapshot.directory, _NAME_REPLACEMENTS, prefix)
    if "positions" not in tensors:
        raise InputError(f"{snapshot.directory} does not hold a SigLIP model of a fixed resolution.")
    return snapshot, tensors


def _read_pad_token(directory: Path) -> str | None:
    """Return the configured pad token: `<pad>` for SigLIP 2, but `</s>` for SigLIP 1."""
    for path in (directory / "tokenizer_config.json", directory / "special_tokens_map.json"):
        if path.is_file() and (token := json.loads(path.read_bytes()).get("pad_token")):
            return token["content"] if isinstance(token, dict) else token
    return None


def _load_tokenizer(directory: Path, length: int) -> Callable[[list[str]], list[list[int]]]:
    """Return a function from texts to `length` token ids each. It avoids the slow import of transformers if it can."""
    from tokenizers import Tokenizer

    pad_token = _read_pad_token(directory)
    if not pad_token or not (directory / "tokenizer.json").is_file():
        tokenize = load_tokenizer(str(directory), None)
        options: dict[str, Any] = {"padding": "max_length", "padding_side": "right", "truncation": True}
        return lambda texts: tokenize(texts, max_length=length, **options)["input_ids"]
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(length=length, pad_id=tokenizer.token_to_id(pad_token), pad_token=pad_token)
    return lambda texts: [encoding.ids for encoding in tokenizer.encode_batch(texts)]


def load_text_tower(settings: EncoderSettings) -> Callable[[list[str]], torch.Tensor]:
    """Return a function from texts to their vectors. Texts are lower-cased and fully padded, as in training."""
    snapshot, tensors = _read_tower(settings, "text_model.", "tokenizer")
    token_count, width = tensors["positions"].shape
    device = get_device()
    # A text tower runs too briefly to repay quantization and its checks.
    dtype = torch.bfloat16 if device.type == "cpu" and kernels.has_bfloat16() else torch.float32
    build = functools.partial(_TextTower, width, blocks.count_layers(tensors), token_count)
    tower = load_model_weights(build, tensors, str(snapshot.directory)).to(device, dtype)
    tokenize = _load_tokenizer(snapshot.directory, token_count)
    token_table = tensors["token_embedding.weight"]

    @torch.inference_mode()
    def embed_texts(texts: list[str]) -> torch.Tensor:
        batches = torch.tensor(tokenize([text.lower() for text in texts])).split(_TEXT_BATCH_SIZE)
        return torch.cat([tower(token_table[batch].to(device, dtype)).float().cpu() for batch in batches])

    return embed_texts


def load(settings: EncoderSettings) -> Encoder:
    snapshot, tensors = _read_tower(settings, "vision_model.")
    token_count, width = tensors["positions"].shape
    weight = tensors["head.in_proj_weight"]
    bias = tensors["head.in_proj_bias"]
    tensors["head.query"] = nn.functional.linear(tensors["head.probe"], weight[:width], bias[:width])
    tensors |= {"head.kv.weight": weight[width:], "head.kv.bias": bias[width:]}
    patch_size = tensors["patch_embedding.weight"].shape[-1]
    build = functools.partial(VisionTower, width, blocks.count_layers(tensors), patch_size, token_count)
    tower = load_model_weights(build, tensors, str(snapshot.directory))
    size = round(token_count**0.5) * patch_size
    sampling = Pictures(settings.frames, size, size, resize=(size, size))
    get_text_tower = functools.cache(lambda: load_text_tower(settings))
    return Encoder(tower, sampling, (0.5,) * 3, (0.5,) * 3, snapshot.commit, lambda texts: get_text_tower()(texts))
