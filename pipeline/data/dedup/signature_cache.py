"""A cache of each shard's signatures and of their hashers, so that a later run hashes only new shards."""

import json
from dataclasses import dataclass

import numpy as np
import polars as pl

from pipeline.data.dedup.signatures import SimHasher
from pipeline.storage.artifact import (
    Artifact,
    ManifestEntry,
    attach_file,
    read_bytes,
    read_frame,
    write_bytes,
    write_frame,
)
from pipeline.storage.metadata import SignatureMetadata
from pipeline.storage.schema import stored_field

_HASHERS_ENTRY = "rulers"


@dataclass(frozen=True)
class SignaturesEntry(ManifestEntry):
    input_key: str = stored_field("inputs", "")  # a hash of the shard's rows and feature files


@dataclass(frozen=True)
class SignatureCache:
    artifact: Artifact[SignaturesEntry, SignatureMetadata]

    def load_hashers(self) -> dict[str, SimHasher] | None:
        if _HASHERS_ENTRY not in self.artifact.entries:
            return None
        stored = json.loads(read_bytes(self.artifact.get_location(_HASHERS_ENTRY)))
        return {name: SimHasher(np.array(center, np.float32), distance) for name, (center, distance) in stored.items()}

    def replace_hashers(self, hashers: dict[str, SimHasher], **metadata: object) -> None:
        """Store `hashers`, and drop the signatures of the earlier ones."""
        stored = {name: (hasher.center.tolist(), hasher.neighbor_distance) for name, hasher in hashers.items()}
        file = write_bytes(self.artifact.directory, _HASHERS_ENTRY, "json", json.dumps(stored).encode())
        self.artifact.drop_entries(list(self.artifact.entries))
        self.artifact.put_entry(_HASHERS_ENTRY, attach_file(SignaturesEntry(), file))
        self.artifact.update_metadata(**metadata)

    def load_shards(self, input_keys: dict[str, str]) -> dict[str, pl.DataFrame]:
        """Return the signatures of the shards whose input key is unchanged, and drop all others."""
        entries = self.artifact.entries
        stale_names = {name for name, entry in entries.items() if entry.input_key != input_keys.get(name)}
        self.artifact.drop_entries(stale_names - {_HASHERS_ENTRY})
        return {shard: read_frame(self.artifact.get_location(shard)) for shard in input_keys.keys() & entries.keys()}

    def save_shard(self, shard: str, input_key: str, signatures: pl.DataFrame) -> None:
        file = write_frame(self.artifact.directory, shard, signatures)
        self.artifact.put_entry(shard, attach_file(SignaturesEntry(input_key=input_key), file))
