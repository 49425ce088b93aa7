"""The `features` section of a job file."""

import os
from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from pipeline.errors import InputError
from pipeline.settings import Settings


@dataclass(frozen=True)
class EncoderTraits:
    """The properties of an encoder that are known without loading it."""

    loader: str  # module:function
    missing_weights_message: str | None = None  # says where to get weights that cannot be downloaded
    has_imagenet_head: bool = False  # Its checkpoint includes a classifier for ImageNet's classes.
    may_read_text: bool = False  # `Encoder.prompts` of the loaded encoder is definitive.
    text_tower_loader: str | None = None  # module:function that loads only the text tower


TRANSFORMERS_LOADER = "pipeline.encoders.pretrained:load"
_P3D = EncoderTraits(
    "pipeline.encoders.p3d:load",
    "The P3D checkpoint cannot be downloaded automatically. Get p3d_rgb_199.checkpoint.pth.tar through the README of "
    "https://github.com/qijiezhao/pseudo-3d-pytorch and set features.motion.weights to its path.",
)
# A new encoder is one module and one line here. Any other name is an import path or a transformers model.
BUILT_IN = {
    "siglip2": EncoderTraits(
        "pipeline.encoders.siglip:load",
        may_read_text=True,
        text_tower_loader="pipeline.encoders.siglip:load_text_tower",
    ),
    "vgg16": EncoderTraits("pipeline.encoders.vgg:load", has_imagenet_head=True),
    "xclip": EncoderTraits("pipeline.encoders.xclip:load", may_read_text=True),
    "whisper": EncoderTraits("pipeline.encoders.whisper:load"),
    "whisper-layers": EncoderTraits("pipeline.encoders.whisper:load_all_layers"),
    "vggish": EncoderTraits("pipeline.encoders.vggish:load"),
    "p3d63": _P3D,
    "p3d131": _P3D,
    "p3d199": _P3D,
}


class EncoderSettings(Settings):
    encoder: str = Field(description="A built-in name, a transformers model, or `module:function`.")
    weights: str | None = Field(None, description="A path or URI that replaces the published weights.")
    revision: str | None = Field(None, description="The branch, tag or commit of a Hub model.")
    frames: int | None = Field(16, ge=1, le=512, description="Frames per video, for an image encoder.")
    clips: int | None = Field(2, ge=1, le=64, description="Clips per video, for a video encoder.")
    every: float | None = Field(None, ge=0.1, le=3600, description="Seconds between samples; overrides any count.")
    step: float | None = Field(None, ge=0, le=10, description="Seconds between a clip's frames.")
    windows: int = Field(3, ge=1, le=64, description="The maximum number of audio windows per video.")
    seconds: float = Field(10, ge=1, le=30, description="The length of an audio window.")
    pixels: Literal["imagenet", "caffe"] = Field("imagenet", description="The normalization of P3D's input.")
    precision: Literal["auto", "float32"] = Field("auto", description="`auto` is the lowest that agrees with float32.")
    # Not a job key: the published weights of the bundle that these settings came from. It is never stored or hashed.
    bundle_directory: str | None = Field(None, exclude=True, repr=False)

    @classmethod
    def list_job_keys(cls) -> list[str]:
        return [name for name, field in cls.model_fields.items() if not field.exclude]

    @property
    def traits(self) -> EncoderTraits:
        if self.encoder in BUILT_IN:
            return BUILT_IN[self.encoder]
        is_code = ":" in self.encoder and not os.path.isdir(self.encoder)
        return EncoderTraits(self.encoder if is_code else TRANSFORMERS_LOADER, may_read_text=True)

    def check_weights(self) -> None:
        if self.traits.missing_weights_message and not self.weights:
            raise InputError(self.traits.missing_weights_message)


class TextSettings(Settings):
    encoder: Literal["sentence", "textcnn"] = Field("textcnn", description="The preset overrides this default.")
    embeddings: str = Field(
        "sentence-transformers/all-MiniLM-L6-v2",
        description="The sentence model. The TextCNN uses its token embeddings.",
    )
    widths: int = Field(2, ge=1, le=16, description="The TextCNN has convolutions of width 1 to this.")
    filters: int = Field(96, ge=1, description="The TextCNN's filters per width.")
    hidden: int = Field(128, ge=1, description="The TextCNN's feature dimension.")
    tokens: int = Field(40, ge=1, le=512, description="The maximum number of tokens that the TextCNN reads.")
    epochs: int = Field(4, ge=1, description="The TextCNN's training epochs.")
