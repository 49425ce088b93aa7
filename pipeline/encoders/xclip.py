"""X-CLIP's video tower: a ViT with cross-frame attention, followed by one transformer layer over the frames."""

import functools
import itertools

import torch
from torch import nn

from pipeline.encoders import blocks
from pipeline.encoders.encoder import Encoder, load_model_weights
from pipeline.encoders.hub import download_snapshot, load_pretrained, load_tokenizer
from pipeline.encoders.settings import EncoderSettings
from pipeline.media.sampling import Pictures

REPOSITORY = "microsoft/xclip-base-patch32"
_STEP_SECONDS = 0.2
_NAME_REPLACEMENTS = {
    "encoder.": "",
    "embeddings.": "",
    "mit.position_embedding": "vision_model.times",
    "mit.layers": "vision_model.across",
    "visual_projection": "vision_model.projection",
    "position_embedding.weight": "positions",
}


def _quick_gelu(x: torch.Tensor) -> torch.Tensor:
    return (1.702 * x).sigmoid_().mul_(x)


class _FrameBlock(blocks.Block):
    def __init__(self, width: int) -> None:
        super().__init__(width, _quick_gelu)
        self.message_fc = nn.Linear(width, width)
        self.message_ln = nn.LayerNorm(width)
        self.message_attn = blocks.SelfAttention(width)

    def forward(self, x: torch.Tensor, output_tokens: int | None = None) -> torch.Tensor:
        """Return each frame's first `output_tokens` tokens, or all of them. `x` is (clips, frames, tokens, width)."""
        messages = self.message_fc(x[:, :, 0])
        messages = messages + self.message_attn(self.message_ln(messages))
        tokens = self.layer_norm1(torch.cat([x, messages[:, :, None]], dim=2))
        attended = self.self_attn(tokens.flatten(0, 1)).view_as(tokens)
        x = x[:, :, :output_tokens]
        x = x + attended[:, :, : x.shape[2]]
        return x + self.mlp(self.layer_norm2(x))


class VideoTower(nn.Module):
    def __init__(
        self, width: int = 768, depth: int = 12, patch: int = 32, tokens: int = 50, frames: int = 8, out_dim: int = 512
    ) -> None:
        super().__init__()
        self.patch_embedding = nn.Conv2d(3, width, patch, patch, bias=False)
        self.class_embedding = nn.Parameter(torch.zeros(width))
        self.positions = nn.Parameter(torch.zeros(tokens, width))
        self.pre_layernorm = nn.LayerNorm(width)
        self.layers = nn.ModuleList(_FrameBlock(width) for _ in range(depth))
        self.post_layernorm = nn.LayerNorm(width)
        self.projection = nn.Linear(width, out_dim, bias=False)
        self.times = nn.Parameter(torch.zeros(1, frames, out_dim))
        self.across = nn.Sequential(blocks.Block(out_dim, _quick_gelu))

    def forward(self, clips: torch.Tensor) -> torch.Tensor:
        x = self.patch_embedding(clips.flatten(0, 1)).flatten(2).transpose(1, 2)
        x = torch.cat([self.class_embedding.expand(len(x), 1, -1), x], dim=1) + self.positions
        x = self.pre_layernorm(x).unflatten(0, clips.shape[:2])
        for layer in self.layers:
            x = layer(x, output_tokens=1 if layer is self.layers[-1] else None)
        frames = self.projection(self.post_layernorm(x[:, :, 0]))
        return (frames + self.across(frames + self.times)).mean(1)


@torch.no_grad()
def _embed_texts(settings: EncoderSettings, texts: list[str]) -> torch.Tensor:
    from transformers import XCLIPModel

    source = settings.weights or REPOSITORY
    model = load_pretrained(XCLIPModel, source, settings.revision, settings.bundle_directory)
    tokenizer = load_tokenizer(source, settings.revision, settings.bundle_directory)
    batches = itertools.batched(texts, 256, strict=False)
    inputs = [tokenizer(list(batch), padding=True, truncation=True, return_tensors="pt") for batch in batches]
    return torch.cat([model.text_projection(model.text_model(**batch)[1]) for batch in inputs])


def load(settings: EncoderSettings) -> Encoder:
    source = settings.weights or REPOSITORY
    snapshot = download_snapshot(source, settings.revision, "config", "weights", bundle=settings.bundle_directory)
    tensors = blocks.read_tower_weights(snapshot.directory, _NAME_REPLACEMENTS, "vision_model.")
    tokens, width = tensors["positions"].shape
    _, frames, out_dim = tensors["times"].shape
    patch = tensors["patch_embedding.weight"].shape[-1]
    build = functools.partial(VideoTower, width, blocks.count_layers(tensors), patch, tokens, frames, out_dim)
    tower = load_model_weights(build, tensors, source)
    size = patch * round((tokens - 1) ** 0.5)
    step = _STEP_SECONDS if settings.step is None else settings.step
    sampling = Pictures(settings.clips, size, size, resize=size, length=frames, step=step)
    return Encoder(tower, sampling, revision=snapshot.commit, prompts=functools.partial(_embed_texts, settings))
