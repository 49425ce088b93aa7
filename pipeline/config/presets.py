"""The default settings of each preset. An output saves the feature defaults that it was created with."""

from typing import Any

from pipeline.encoders.settings import EncoderSettings, TextSettings
from pipeline.training.settings import TEXT

type FeatureDefaults = dict[str, dict[str, dict[str, Any]]]  # by preset, modality and setting

PRESETS: dict[str, dict[str, Any]] = {
    "default": {"decoder": "pyav", "train": {"method": "auto"}},
    "paper": {"decoder": "decord", "train": {"method": "mmco", "recipe": "paper"}},
}
_FEATURES: FeatureDefaults = {
    "default": {
        "rgb": {"encoder": "siglip2", "frames": None},
        "motion": {"encoder": "xclip", "clips": None},
        "audio": {"encoder": "whisper-layers"},
        TEXT: {"encoder": "sentence"},
    },
    "paper": {
        "rgb": {"encoder": "vgg16"},
        "motion": {"encoder": "p3d199"},
        "audio": {"encoder": "vggish"},
        TEXT: {"widths": 8, "filters": 512, "hidden": 4096, "epochs": 5},
    },
}


def expand_defaults(defaults: FeatureDefaults) -> FeatureDefaults:
    """Return `defaults` with an explicit value for every setting."""
    return {
        preset: {
            name: (TextSettings if name == TEXT else EncoderSettings)(**settings).model_dump()
            for name, settings in modalities.items()
        }
        for preset, modalities in defaults.items()
    }


def get_latest_defaults() -> FeatureDefaults:
    return expand_defaults(_FEATURES)
