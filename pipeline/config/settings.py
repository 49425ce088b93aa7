"""A job's settings, resolved and validated."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from pipeline.config.columns import parse_columns, select_column_map
from pipeline.encoders.settings import EncoderSettings, TextSettings
from pipeline.labeling.settings import MatcherSettings
from pipeline.readers.concepts import Concept, read_concepts
from pipeline.readers.registry import SOURCES, open_source
from pipeline.readers.source import Source
from pipeline.readers.tables.table_spec import TableSpec
from pipeline.readers.urls.settings import DownloadSettings
from pipeline.runtime.settings import Resources
from pipeline.settings import Settings
from pipeline.storage import files
from pipeline.storage.hashing import hash_to_key
from pipeline.training.adaptation.settings import AdaptSettings
from pipeline.training.settings import TrainSettings

RECORDS = "records"  # as `truth`: the labels in the source's own records
DECODE_TIMEOUT_SECONDS = 120.0  # per video
DERIVED_FIELDS = ("sources", "listed", "text", "dropped", "kept_defaults", "job_file")  # these are not job keys
# These do not affect any result.
_UNHASHED: Any = dict.fromkeys(("output", "resources", "trust_code", "defaults", "kept_defaults", "job_file"), True)
_UNHASHED["max_failure_rate"] = True
_UNHASHED |= {"allow_private_urls": True, "download": True}
_UNHASHED["train"] = {"workers", "checkpoint_seconds"}


class Fcvid(Settings):
    split: str = Field(description="The path of FCVID_VideoName_TrainTestSplit.txt.")
    labels: str | None = Field(None, description="FCVID_Label.txt: ground truth, with columns in concept order.")


class Job(Settings):
    sources: dict[str, str | list[str]] = {}  # by kind; written as `videos: clips/` and the like
    allow_private_urls: bool = Field(False, description="Let `urls` reach loopback and private addresses, and proxies.")
    download: DownloadSettings = Field(DownloadSettings(), description="The pace and the limits of `urls`.")
    metadata: str | None = Field(None, description="A table of the videos' text. By default, sidecars are read.")
    concepts: str | None = Field(None, description="A list of names, or a file that lists the concepts.")
    listed: list[Concept] = []  # written as a list under `concepts`
    labels: str | None = Field(None, description="A table of labels to use in place of text matching.")
    truth: str | None = Field(None, description="A ground truth table, or `records` for YouTube-8M's labels.")
    reviewed: str | None = Field(None, description="A table of annotations, which override labels and scores.")
    splits: str | None = Field(None, description="A table of `id` and `split`, if the metadata has no split.")
    vocabulary: str | None = Field(None, description="YouTube-8M's label names, if `concepts` is a subset.")
    youtube_ids: str | None = Field(None, description="A table that joins metadata to YouTube-8M's anonymized ids.")
    columns: dict[str, Any] = Field({}, description="The header of each field, such as `{title: videoTitle}`.")
    fcvid: Fcvid | None = Field(None, description="The files of the FCVID data set.")
    model: str | None = Field(None, description="An existing model to score with, in place of training.")
    trust_code: bool = Field(False, description="Allow `model` to run its custom encoders' code.")
    output: str = Field(description="The output directory. It defaults to `out`.")
    job_file: str | None = None  # its absolute path; None for a job that is given as a mapping
    preset: Literal["default", "paper"] = Field("default", description="The default encoders and learner.")
    defaults: Literal["kept", "latest"] = Field("kept", description="`latest` updates the output's saved defaults.")
    kept_defaults: dict[str, Any] = {}  # the feature defaults that apply, with every setting
    seed: int = Field(0, ge=0, description="The seed of random choices.")
    limit: int | None = Field(None, ge=1, description="Use a stable random subset of this many videos.")
    budget: int | None = Field(None, ge=1, description="Extract only this many videos, selected by their labels.")
    holdout: float = Field(0, ge=0, lt=1, description="The fraction of uploaders to test on, if there is no split.")
    noise: float | None = Field(None, ge=0, le=0.95, description="Simulate labels with this false fraction.")
    keep_missing: bool = Field(False, description="Keep the features of videos that have left the source.")
    shard_size: int | None = Field(
        None, ge=1, description="Videos per shard. By default 16 to 512 files, or about 100 MB of imported features."
    )
    decoder: Literal["pyav", "decord"] = Field("pyav", description="The library that decodes videos.")
    decode_timeout: float = Field(DECODE_TIMEOUT_SECONDS, gt=0, description="Seconds to decode one video.")
    max_failure_rate: float | None = Field(
        None,
        ge=0,
        le=1,
        description="A run exits with 1 if a larger share of the videos that it tries fail. "
        "By default 0.25, and a single failure is always accepted.",
    )
    features: dict[str, EncoderSettings] = Field({}, description="The encoder settings of each modality.")
    text: TextSettings | None = None  # written as features.text
    dropped: list[str] = []  # written as features.NAME: false
    matcher: MatcherSettings = Field(MatcherSettings(), description="How text is matched to concepts.")
    resources: Resources = Field(Resources(), description="Limits on CPUs and GPUs.")
    train: TrainSettings = Field(TrainSettings(), description="The learner's settings.")
    adapt: AdaptSettings | None = Field(None, description="Adapt another job's model to these videos.")
    fusion: Literal["bcrf"] | None = Field(None, description="Let each concept use related concepts' scores.")
    index: bool | None = Field(None, description="Whether to build a search index; by default, for large corpora.")

    @classmethod
    def list_job_keys(cls) -> list[str]:
        return [*SOURCES, *(name for name in cls.model_fields if name not in DERIVED_FIELDS)]

    @property
    def source(self) -> Source | None:
        source: Any = next((open_source(kind, location) for kind, location in self.sources.items()), None)
        if "urls" in self.sources:
            source = dataclasses.replace(source, output=self.output)
        for kind in self.sources.keys() & {"table", "urls"}:
            column_map = select_column_map(self.columns, kind)
            source = dataclasses.replace(source, column_map=column_map, infers_split=self._infers_split)
        return source

    @property
    def _infers_split(self) -> bool:
        """Whether the job asks for no other split than one that its metadata may have."""
        return not (self.holdout or self.splits or self.fcvid)

    def get_table(self, setting: str, concept_names: Sequence[str] = ()) -> TableSpec:
        """Return the table under the job key `setting`, which has to be set, with its part of `columns`."""
        column_map = select_column_map(self.columns, setting)
        infers_split = setting == "splits" or self._infers_split
        location = str(self.sources[setting]) if setting in SOURCES else getattr(self, setting)
        return TableSpec(location, column_map, concept_names, infers_split=infers_split)

    def read_concepts(self) -> list[Concept]:
        """Return the concepts of the job's file or list. Those of a `model` are not included."""
        return read_concepts(self.get_table("concepts")) if self.concepts else self.listed

    def get_column_identity(self, setting: str) -> list[object]:
        """Return what `columns` adds to the key of a result that reads that table: nothing if no entry applies."""
        column_map = select_column_map(self.columns, setting)
        return [column_map] if column_map and (getattr(self, setting, None) or setting in self.sources) else []

    @property
    def has_videos(self) -> bool:
        """Whether its features are extracted, rather than imported."""
        return bool(self.source and self.source.has_videos)

    @property
    def has_concepts(self) -> bool:
        return bool(self.concepts or self.listed or self.model)

    @field_validator("columns", mode="before")
    @classmethod
    def _parse_columns(cls, columns: Any) -> dict[str, Any]:
        return parse_columns(columns)

    @model_validator(mode="after")
    def _check_combinations(self) -> Job:
        if len(self.sources) > 1:
            raise ValueError(f"a job has one source, and this has {' and '.join(self.sources)}.")
        urls = self.sources.get("urls", "")
        if isinstance(urls, list) or urls.lower().startswith(("http://", "https://")):
            raise ValueError("urls takes the path of one text file or table. Write the URLs in a file, one per line.")
        for kind, location in self.sources.items():
            if isinstance(location, list) and not (location and self.has_videos):
                raise ValueError(f"{kind} takes one location. Only videos may be a non-empty list.")
        if not self.sources and not self.metadata:
            raise ValueError(f"the job has no source. Set one of {', '.join(SOURCES)}.")
        if self.budget and not self.has_concepts:
            raise ValueError("budget chooses videos by the concepts, and the job has none. Use limit.")
        if self.has_videos and not self.features:
            raise ValueError("rgb, motion and audio are all off, which leaves nothing to classify.")
        if self.truth == RECORDS and not (self.source and self.source.has_ground_truth):
            raise ValueError("truth: records needs a youtube8m source.")
        if self.noise is not None and not (self.truth or self.fcvid):
            raise ValueError("noise simulates labels from the truth, and the job has no truth.")
        if self.budget and (self.model or self.noise is not None):
            raise ValueError("budget selects videos by their labels, so it cannot be combined with model or noise.")
        if self.model and (self.adapt or self.fusion):
            raise ValueError("a job with model: only scores, so it takes neither adapt nor fusion.")
        if self.matcher.imagenet and not ("rgb" in self.features and self.features["rgb"].traits.has_imagenet_head):
            raise ValueError("matcher.imagenet needs videos with vgg16 as the rgb encoder.")
        return self

    def dump_portable(self, names: Iterable[str] | None = None, include_defaults: bool = False) -> dict[str, Any]:
        """Return the settings that affect results, or those of them in `names`, with paths relative to the output."""

        def make_relative(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: make_relative(item) for name, item in value.items()}
            if isinstance(value, list):
                return [make_relative(item) for item in value]
            if isinstance(value, str) and os.path.isabs(value) and not files.is_uri(self.output):
                return os.path.relpath(value, self.output)
            return value

        included = set(names) if names else None
        settings = self.model_dump(include=included, exclude=_UNHASHED, exclude_defaults=not include_defaults)
        return make_relative(settings)

    def compute_signature(self, names: Iterable[str] | None = None) -> str:
        """Return a hash of `dump_portable`, which does not change when the project's directory is moved."""
        return hash_to_key(self.dump_portable(names))
