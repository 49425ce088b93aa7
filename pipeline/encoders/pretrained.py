"""Any image, video or audio model that transformers can load, with that model's preprocessing."""

import functools
import itertools
from typing import Any

import torch
import transformers
from torch import nn

from pipeline.encoders.encoder import Encoder, load_encoder
from pipeline.encoders.hub import download_snapshot, load_pretrained, load_tokenizer
from pipeline.encoders.settings import EncoderSettings
from pipeline.encoders.spectra import load_feature_extractor
from pipeline.errors import InputError
from pipeline.media.sampling import Pictures, Sound

_PILLOW_BICUBIC = 3
_TEXT_BATCH_SIZE = 32
_DEFAULT_STEP_SECONDS = 0.15


class PooledModel(nn.Module):
    """Returns one vector per item: the model's embedding if it has one, or else the mean of its last hidden state."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        methods = [f"get_{modality}_features" for modality in ("video", "image", "audio")]
        self.model = model
        self.method = next((name for name in methods if hasattr(model, name)), "__call__")
        if hasattr(model, "text_model"):
            del model.text_model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        output = getattr(self.model, self.method)(x)
        if isinstance(output, torch.Tensor):
            return output
        if getattr(output, "pooler_output", None) is not None:
            return output.pooler_output.flatten(1)
        hidden = output.last_hidden_state
        return hidden.mean(1) if hidden.ndim == 3 else hidden.flatten(2).mean(2)


def _get_geometry(processor: Any) -> tuple[int, int, int | tuple[int, int]]:
    """Return the `height`, `width` and `resize` of `Pictures`."""
    size = dict(processor.size)
    side = size.get("shortest_edge")
    resize = side or (size["height"], size["width"])
    if side and getattr(processor, "crop_pct", None):  # ConvNeXt's processor, which ResNets also use
        return side, side, int(side / processor.crop_pct) if side < 384 else (side, side)
    if getattr(processor, "do_center_crop", False):
        crop = dict(processor.crop_size)
        return crop["height"], crop["width"], resize
    return (side, side, side) if side else (size["height"], size["width"], resize)


def _get_normalization(processor: Any) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the `mean` and `std` of `Encoder`. The processor computes (pixel * factor - offset - mean) / std."""
    factor = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    offset = float(getattr(processor, "offset", False))
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else ((0,) * 3, (1,) * 3)
    return tuple((value + offset) / factor for value in mean), tuple(value / factor for value in std)


@functools.lru_cache(1)
def _load_text_model(source: str, revision: str | None, bundle: str | None) -> tuple[Any, Any]:
    tokenizer = load_tokenizer(source, revision, bundle)
    tokenizer.padding_side = "right"
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return load_pretrained(transformers.AutoModel, source, revision, bundle), tokenizer


def _tokenize_texts(tokenizer: Any, text_config: Any, texts: list[str]) -> dict[str, torch.Tensor]:
    """Return the text tower's inputs, padded and masked as in its training."""
    max_length = text_config.max_position_embeddings
    if text_config.model_type.startswith("siglip"):  # pools the last position of unmasked, lower-case text
        texts = [text.lower() for text in texts]
        options = {"padding": "max_length", "return_attention_mask": False}
    else:
        max_length = min(max_length, tokenizer.model_max_length)  # RoBERTa reserves two positions.
        options = {"padding": "longest", "return_attention_mask": True}
    return tokenizer(
        texts, max_length=max_length, truncation=True, return_token_type_ids=False, return_tensors="pt", **options
    )


@torch.inference_mode()
def _embed_texts(source: str, revision: str | None, texts: list[str], bundle: str | None = None) -> torch.Tensor:
    """Return the (len(texts), feature_dim) embeddings of a dual encoder's text tower."""
    model, tokenizer = _load_text_model(source, revision, bundle)
    outputs = [
        model.get_text_features(**_tokenize_texts(tokenizer, model.config.text_config, list(batch)))
        for batch in itertools.batched(texts, _TEXT_BATCH_SIZE, strict=False)
    ]
    return torch.cat([getattr(output, "pooler_output", output) for output in outputs])


def load(settings: EncoderSettings) -> Encoder:
    source = settings.weights or settings.encoder
    bundle = settings.bundle_directory
    snapshot = download_snapshot(source, settings.revision, "config", bundle=bundle)
    revision = snapshot.commit
    config = transformers.AutoConfig.from_pretrained(snapshot.directory, trust_remote_code=False)
    if config.model_type in ("whisper", "xclip"):
        return load_encoder(settings.model_copy(update={"encoder": config.model_type, "weights": source}))
    model = load_pretrained(transformers.AutoModel, source, revision, bundle)
    if model.main_input_name in ("input_values", "input_features") or hasattr(model, "get_audio_features"):
        argument = f"{source}@{revision or ''}"
        sample_rate = load_feature_extractor(argument, bundle).sampling_rate
        sound = Sound(settings.windows, settings.seconds, "pretrained", sample_rate, argument)
        return Encoder(PooledModel(model), sound, revision=revision)
    if not model.main_input_name.startswith("pixel_values") and not hasattr(model, "get_image_features"):
        raise InputError(f"The input of {source} is {model.main_input_name}: expected an image, video or audio model.")
    directory = download_snapshot(source, revision, "config", "processor", bundle=bundle).directory
    processor = transformers.AutoImageProcessor.from_pretrained(directory, trust_remote_code=False)
    length = getattr(config, "num_frames", None) or getattr(config, "frames_per_clip", 1)
    step = (_DEFAULT_STEP_SECONDS if settings.step is None else settings.step) if length > 1 else 0.0
    count = settings.clips if length > 1 else settings.frames
    is_bicubic = int(processor.resample) == _PILLOW_BICUBIC
    pictures = Pictures(count, *_get_geometry(processor), length, step, is_bicubic)
    has_text_tower = hasattr(model, "get_text_features")
    prompts = functools.partial(_embed_texts, source, revision, bundle=bundle) if has_text_tower else None
    return Encoder(PooledModel(model), pictures, *_get_normalization(processor), revision, prompts)
