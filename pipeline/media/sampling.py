"""The requests that the decoder accepts, and its results.

The field names of `Pictures` and `Sound` are public, and are stored in manifests and models.
"""

from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Pictures:
    """Requests `count` evenly spaced clips of `length` frames, as uint8 RGB: (count, length, height, width, 3)."""

    count: int | None  # None derives it from the duration: see `media.sample_counts`.
    height: int
    width: int
    resize: int | tuple[int, int]  # the short side, or the (height, width), before the center crop
    length: int = 1
    step: float = 0.0  # seconds between a clip's frames; 0 selects consecutive frames
    bicubic: bool = False
    every: float | None = None  # seconds between clips; overrides `count`
    keyframes_first: bool = False  # see `media.keyframe_sampling`; absent from older stored specs
    min_kept_frames: int = 4  # without `count`, of a short video; absent from older stored specs


@dataclass(frozen=True)
class Sound:
    """Requests up to `count` evenly spaced windows of mono audio."""

    count: int
    seconds: float
    front_end: str  # a name in `encoders.spectra`, or module:function; maps (windows, samples) to the network's input
    rate: int = 16_000
    argument: str | None = None  # passed to the front end
    every: float | None = None  # seconds between windows; overrides `count`

    def __post_init__(self) -> None:
        """Reduce the import path of a built-in front end to its name, which is the stored form."""
        object.__setattr__(self, "front_end", self.front_end.removeprefix("pipeline.encoders.spectra:"))


Sampling = Pictures | Sound


@dataclass
class DecodedVideo:
    samples: dict[str, np.ndarray] = field(default_factory=dict)  # by modality, without those that the video lacks
    times: dict[str, np.ndarray] = field(default_factory=dict)  # (samples, 2): the interval that each represents
    part_count: int = 1  # With `every`, a long video is decoded in several parts, and this object holds one.
    sample_rate: int = 0  # of the decoded audio
    note: str = ""  # "truncated: ..." or "damaged: ...", for a file that is still usable


class InvalidVideoError(Exception):
    """The file's content is invalid, so a retry would fail too."""


@dataclass(frozen=True)
class Excerpt:
    """Requests an interval of a video as an MP4 that browsers can play, or as a JPEG strip of frames."""

    location: str
    start: float | None  # seconds; None for the entire video
    end: float | None
    max_side: int  # pixels
    still_count: int = 0  # frames in the strip; 0 requests an MP4
    audio_location: str | None = None  # if the audio is a separate file
    is_preview: bool = True  # favors speed over quality
    stream_copy: bool = False  # copies all packets without encoding, and ignores the other options
