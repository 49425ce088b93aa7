"""VGG-16 up to its second fully connected layer."""

import safetensors.torch
import torch
from torch import nn

from pipeline.encoders.encoder import Encoder, load_model_weights, read_checkpoint
from pipeline.encoders.hub import download_snapshot
from pipeline.encoders.int8 import ConvStack
from pipeline.encoders.settings import EncoderSettings
from pipeline.media.sampling import Pictures

REPOSITORY = "timm/vgg16.tv_in1k"
# The names of each dense layer in timm and in torchvision.
_LAYER_ALIASES = {
    "fc1": ("pre_logits.fc1", "classifier.0"),
    "fc2": ("pre_logits.fc2", "classifier.3"),
    "head": ("head.fc", "classifier.6"),
}


def build_convolutions(channels: int, *groups: tuple[int, ...]) -> ConvStack:
    """Return 3 x 3 convolutions with ReLU, and a max-pool after each group of output channel counts."""
    layers: list[nn.Module] = []
    for group in groups:
        for output_channels in group:
            layers += [nn.Conv2d(channels, output_channels, 3, padding=1), nn.ReLU(inplace=True)]
            channels = output_channels
        layers.append(nn.MaxPool2d(2))
    return ConvStack(*layers)


class Vgg16(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = build_convolutions(3, (64,) * 2, (128,) * 2, (256,) * 3, (512,) * 3, (512,) * 3)
        self.fc1 = nn.Linear(512 * 7 * 7, 4096)
        self.fc2 = nn.Linear(4096, 4096)

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        return self.fc2(self.fc1(self.features(frames).flatten(1)).relu()).relu()


def read_state_dict(settings: EncoderSettings) -> tuple[dict[str, torch.Tensor], str | None]:
    """Return the tensors of a timm or torchvision checkpoint under the names of `Vgg16`, and its hub commit."""
    commit = None
    if settings.weights:
        tensors = read_checkpoint(settings.weights)
    else:
        snapshot = download_snapshot(REPOSITORY, settings.revision, "weights", bundle=settings.bundle_directory)
        tensors = safetensors.torch.load_file(snapshot.directory / "model.safetensors")
        commit = snapshot.commit
    for name, aliases in _LAYER_ALIASES.items():
        for alias in aliases:
            if f"{alias}.weight" in tensors:
                tensors[f"{name}.weight"] = tensors[f"{alias}.weight"].flatten(1)
                tensors[f"{name}.bias"] = tensors[f"{alias}.bias"]
    return tensors, commit


def load(settings: EncoderSettings) -> Encoder:
    tensors, commit = read_state_dict(settings)
    network = load_model_weights(Vgg16, tensors, settings.weights or REPOSITORY)
    return Encoder(network, Pictures(settings.frames, 224, 224, resize=256), revision=commit)
