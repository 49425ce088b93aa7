"""Everything needed to reproduce one modality's features on any node. Manifests and models store it."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pipeline.encoders.settings import EncoderSettings
from pipeline.media.sampling import Pictures, Sampling, Sound
from pipeline.storage import migrations
from pipeline.storage.checksums import ChecksumCache
from pipeline.storage.hashing import hash_to_key

_KEY_VERSION = 1
# A key omits the settings that have these values, so adding a setting invalidates nothing. Unlike the defaults, these
# values must never change.
_OMITTED = {"revision": None, "frames": 16, "clips": 2, "step": None, "windows": 3, "seconds": 10, "pixels": "imagenet"}
_OMITTED |= {"every": None}


def compute_encoder_key(checksum: ChecksumCache, modality: str, settings: EncoderSettings) -> str:
    """Return the cache key. It hashes files by content, and omits the precision, which must agree with float32."""
    settings.check_weights()
    fields = {name: value for name, value in settings.model_dump().items() if (name, value) not in _OMITTED.items()}
    del fields["precision"]
    fields["weights"] = checksum(settings.weights, f"features.{modality}.weights")
    if os.path.isabs(settings.encoder):
        path, _, function = settings.encoder.partition(".py:")
        fields["encoder"] = checksum(f"{path}.py" if function else path, f"features.{modality}.encoder"), function
    return hash_to_key(_KEY_VERSION, fields)


@dataclass(frozen=True)
class EncoderSpec:
    settings: EncoderSettings  # with `revision` resolved to a commit
    sampling: Sampling
    feature_dim: int
    calibration: dict[str, Any] | None
    reads_text: bool = False  # whether the encoder has a text tower

    def dump_metadata(self) -> dict[str, Any]:
        """Return the stored JSON form. It omits the settings, which come from the job."""
        return {
            "revision": self.settings.revision,
            "width": self.feature_dim,
            "calibration": self.calibration,
            "sampling": dataclasses.asdict(self.sampling),
            "reads_text": self.reads_text,
        }

    @classmethod
    def from_metadata(cls, settings: EncoderSettings, metadata: Mapping[str, Any]) -> EncoderSpec:
        metadata = migrations.migrate_encoder_metadata(settings.encoder, metadata)
        sampling_class = Sound if "front_end" in metadata["sampling"] else Pictures
        sampling = sampling_class(**metadata["sampling"])
        settings = settings.model_copy(update={"revision": metadata["revision"]})
        return cls(settings, sampling, metadata["width"], metadata["calibration"], metadata["reads_text"])

    def create_runner(self) -> Any:
        from pipeline.encoders.encoder import load_encoder
        from pipeline.encoders.runner import EncoderRunner
        from pipeline.runtime.device import get_device

        calibration = self.calibration if self.settings.precision == "auto" else None
        return EncoderRunner(load_encoder(self.settings), get_device(), calibration)
