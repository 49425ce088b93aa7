"""Whisper's encoder, over windows of any length up to its 30 seconds."""

import torch
from torch import nn

from pipeline.encoders import blocks
from pipeline.encoders.encoder import Encoder, load_model_weights
from pipeline.encoders.hub import download_snapshot
from pipeline.encoders.settings import EncoderSettings
from pipeline.media.sampling import Sound

REPOSITORY = "openai/whisper-tiny"
_NAME_REPLACEMENTS = {
    "model.encoder.": "encoder.",
    "embed_positions.weight": "positions",
    "self_attn_layer_norm": "layer_norm1",
    "final_layer_norm": "layer_norm2",
    ".fc": ".mlp.fc",
}


class WhisperEncoder(nn.Module):
    """Runs on the unpadded input, whereas transformers requires padding to 30 seconds."""

    def __init__(
        self, width: int = 384, bands: int = 80, depth: int = 4, steps: int = 1500, pool_layers: bool = False
    ) -> None:
        super().__init__()
        self.pool_layers = pool_layers
        self.conv1 = nn.Conv1d(bands, width, 3, padding=1)
        self.conv2 = nn.Conv1d(width, width, 3, stride=2, padding=1)
        self.positions = nn.Parameter(torch.zeros(steps, width))
        self.layers = nn.Sequential(*(blocks.Block(width) for _ in range(depth)))
        self.layer_norm = nn.LayerNorm(width)

    def forward(self, spectra: torch.Tensor) -> torch.Tensor:
        gelu = nn.functional.gelu
        x = gelu(self.conv2(gelu(self.conv1(spectra)))).transpose(1, 2)
        x = (x + self.positions[: x.shape[1]]).contiguous()
        layer_means = []
        for layer in self.layers:
            layer_means.append(x.mean(1))
            x = layer(x)
        output = self.layer_norm(x).mean(1)
        if not self.pool_layers:
            return output
        # The last layer is specialized for speech. Earlier layers retain more information about other sounds.
        return nn.functional.normalize(torch.stack([*layer_means[1:], output], dim=1), dim=2).flatten(1)


def load_all_layers(settings: EncoderSettings) -> Encoder:
    """Return the encoder whose features are the concatenated means of every layer's output."""
    return load(settings, pool_layers=True)


def load(settings: EncoderSettings, pool_layers: bool = False) -> Encoder:
    source = settings.weights or REPOSITORY
    snapshot = download_snapshot(source, settings.revision, "config", "weights", bundle=settings.bundle_directory)
    tensors = blocks.read_tower_weights(snapshot.directory, _NAME_REPLACEMENTS, "encoder.")
    width, bands, _ = tensors["conv1.weight"].shape
    shape = (width, bands, blocks.count_layers(tensors), len(tensors["positions"]))
    network = load_model_weights(lambda: WhisperEncoder(*shape, pool_layers), tensors, source)
    sampling = Sound(settings.windows, settings.seconds, "whisper", argument=str(bands))
    return Encoder(network, sampling, revision=snapshot.commit)
