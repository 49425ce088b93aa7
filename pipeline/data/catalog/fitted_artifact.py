"""An object that is fitted on the training videos' text and then reused, so that new videos invalidate no results."""

from collections.abc import Callable
from dataclasses import dataclass

import polars as pl

from pipeline.data.catalog.cache_policy import CachePolicy
from pipeline.data.catalog.catalog import Catalog
from pipeline.storage.artifact import Artifact, ManifestEntry, read_frame, write_bytes, write_frame
from pipeline.storage.hashing import hash_to_key, hash_to_uniform
from pipeline.storage.metadata import FittedMetadata
from pipeline.storage.output import Writer

_REVISION = 2  # revision 1 may have been fitted with an empty tokenizer
_OBJECT_ENTRY = "artefact"


@dataclass(frozen=True)
class FittedArtifact:
    catalog: Catalog
    artifact: Artifact[ManifestEntry, FittedMetadata]

    def get_stale_reason(self, stage: str, policy: CachePolicy) -> str:
        """Return why the object has to be fitted, or an empty string if it is up to date."""
        metadata = self.artifact.metadata
        totals = self.catalog.totals
        if policy.is_forced(stage):
            return "forced"
        if self.artifact.entries.keys() != {_OBJECT_ENTRY, "videos"}:
            return "nothing is fitted for these concepts and settings"
        if policy.is_outdated(metadata["revision"], _REVISION):
            return "it was fitted by an earlier release"
        if totals.training_text_count >= 2 * metadata["corpus"]:
            return "the corpus has doubled"
        if metadata["tests"] != totals.test_digest:
            fitted_id_hashes = read_frame(self.artifact.get_location("videos")).to_series()
            if self.catalog.get_all_rows().filter("live", "test")["id_hash"].is_in(fitted_id_hashes.implode()).any():
                return "a video that it was fitted on is now a test video"
            self.artifact.update_metadata(tests=totals.test_digest)
        return ""

    @property
    def location(self) -> str:
        return self.artifact.get_location(_OBJECT_ENTRY)

    @property
    def identity(self) -> str:
        return hash_to_key(self.artifact.entries[_OBJECT_ENTRY].file_name)

    def fit(self, sample_size: int, suffix: str, fitter: Callable[[pl.DataFrame], bytes], writer: Writer) -> None:
        """Store what `fitter` returns for the catalog rows of about `sample_size` training videos that have text."""
        artifact = self.artifact
        totals = self.catalog.totals
        rows = self.catalog.get_all_rows().filter("live", ~pl.col("test"), pl.col("text") != 0)
        rows = rows.filter(hash_to_uniform(rows["id_hash"].to_numpy(), "fitting") < sample_size / max(len(rows), 1))
        artifact.put_entry(_OBJECT_ENTRY, write_bytes(artifact.directory, _OBJECT_ENTRY, suffix, fitter(rows)))
        artifact.put_entry("videos", write_frame(artifact.directory, "videos", rows.select("id_hash")))
        corpus_size = max(totals.training_text_count, 1)
        artifact.update_metadata(corpus=corpus_size, tests=totals.test_digest, revision=_REVISION)
        writer.commit_artifact(artifact)
