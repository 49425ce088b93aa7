"""The `Encoder` interface, and loading an encoder from its settings."""

import functools
import io
import pickle
import pkgutil
import runpy
from collections.abc import Callable
from dataclasses import dataclass, replace

import safetensors.torch
import torch

from pipeline.encoders.hub import UnavailableModelError
from pipeline.encoders.settings import BUILT_IN, EncoderSettings
from pipeline.errors import InputError, format_suggestion
from pipeline.media.sampling import Sampling
from pipeline.storage import files

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Encoder:
    """A network that returns one vector per frame, clip or audio window, and the input that it requires."""

    # Maps frames (items, 3, height, width), clips (items, frames, 3, height, width), or the output of the audio front
    # end to (items, feature_dim).
    network: torch.nn.Module
    sampling: Sampling
    mean: tuple[float, ...] = IMAGENET_MEAN  # of pixels scaled to [0, 1]
    std: tuple[float, ...] = IMAGENET_STD
    revision: str | None = None  # the hub commit that was loaded
    # The text tower, if the model has one. It maps texts to (texts, feature_dim) directions in the feature space.
    prompts: Callable[[list[str]], torch.Tensor] | None = None


def load_encoder(settings: EncoderSettings) -> Encoder:
    settings.check_weights()
    loader = settings.traits.loader
    try:
        script, _, function = loader.rpartition(":")
        build = runpy.run_path(script)[function] if script.endswith(".py") else pkgutil.resolve_name(loader)
        encoder = build(settings)
    except (ImportError, AttributeError, KeyError, OSError, ValueError, UnavailableModelError) as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        hint = format_suggestion(settings.encoder, BUILT_IN) if settings.encoder not in BUILT_IN else ""
        raise InputError(f"The encoder '{settings.encoder}' could not be loaded: {cause}{hint}") from error
    encoder.network.eval().requires_grad_(False)
    return replace(encoder, sampling=replace(encoder.sampling, every=settings.every)) if settings.every else encoder


@functools.lru_cache(2)
def load_text_tower(settings: EncoderSettings) -> Callable[[list[str]], torch.Tensor]:
    """Return the encoder's `prompts`. Its other tower is not loaded if it has a `text_tower_loader`."""
    if settings.traits.text_tower_loader:
        return pkgutil.resolve_name(settings.traits.text_tower_loader)(settings)
    prompts = load_encoder(settings).prompts
    if prompts is None:
        raise InputError(f"The encoder '{settings.encoder}' has no text tower.")
    return prompts


def read_checkpoint(location: str) -> dict[str, torch.Tensor]:
    """Return the tensors of a safetensors or PyTorch file, without running any code in it."""
    try:
        if files.get_name(location).endswith(".safetensors"):
            return safetensors.torch.load(files.read(location))
        content = torch.load(io.BytesIO(files.read(location)), map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, safetensors.SafetensorError) as error:
        raise InputError(f"{location} is not a checkpoint of plain tensors, or is damaged.") from error
    return {name.removeprefix("module."): value for name, value in content.get("state_dict", content).items()}


def load_model_weights[Network: torch.nn.Module](
    build: Callable[[], Network], tensors: dict[str, torch.Tensor], source: str
) -> Network:
    """Return `build()` with all its weights from `tensors`. A missing tensor is an error; extra ones are ignored."""
    with torch.device("meta"):
        network = build()
    state = {}
    for name, expected in network.state_dict().items():
        tensor = torch.zeros((), dtype=torch.long) if name.endswith("num_batches_tracked") else tensors.get(name)
        if tensor is None or tensor.shape != expected.shape:
            actual = "is missing" if tensor is None else f"has shape {tuple(tensor.shape)}"
            raise InputError(f"{source} does not fit the encoder: {name} {actual}, expected {tuple(expected.shape)}.")
        state[name] = tensor.to(expected.dtype)
    network.load_state_dict(state, assign=True)
    return network
