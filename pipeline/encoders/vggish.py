"""VGGish, in the layout of its PyTorch release: with the final ReLU, and without PCA."""

from pathlib import Path

import torch
from torch import nn

from pipeline.encoders.encoder import Encoder, load_model_weights, read_checkpoint
from pipeline.encoders.hub import record_loaded_path
from pipeline.encoders.settings import EncoderSettings
from pipeline.encoders.vgg import build_convolutions
from pipeline.errors import InputError
from pipeline.media.sampling import Sound

# PyTorch checks the download against the SHA-256 prefix in its name.
RELEASE = "https://github.com/harritaylor/torchvggish/releases/download/v0.1/vggish-10086976.pth"


class Vggish(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = build_convolutions(1, (64,), (128,), (256, 256), (512, 512))
        sizes = ((512 * 6 * 4, 4096), (4096, 4096), (4096, 128))
        self.embeddings = nn.Sequential(*(layer for size in sizes for layer in (nn.Linear(*size), nn.ReLU())))

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        return self.embeddings(self.features(patches[:, None]).permute(0, 2, 3, 1).flatten(1))


def download_weights(url: str, bundle: str | None = None) -> dict[str, torch.Tensor]:
    name = url.rpartition("/")[2]
    path = Path(torch.hub.get_dir(), "checkpoints", name)
    if bundle and Path(bundle, name).exists():
        path = Path(bundle, name)
    record_loaded_path(name, path)
    try:
        return torch.hub.load_state_dict_from_url(
            url, str(path.parent), "cpu", progress=False, check_hash=True, weights_only=True
        )
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"The VGGish weights could not be downloaded from {url}: {error}. "
            "Get the file another way and set features.audio.weights to its path."
        ) from error


def load(settings: EncoderSettings) -> Encoder:
    bundle = settings.bundle_directory
    tensors = read_checkpoint(settings.weights) if settings.weights else download_weights(RELEASE, bundle)
    sampling = Sound(settings.windows, settings.seconds, "vggish")
    return Encoder(load_model_weights(Vggish, tensors, settings.weights or RELEASE), sampling)
