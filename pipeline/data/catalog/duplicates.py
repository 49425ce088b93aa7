"""Groups of duplicate videos, and their effect on the training and test sets."""

import functools
from dataclasses import dataclass

import polars as pl

from pipeline.data.catalog.catalog import Catalog
from pipeline.data.catalog.rows import get_shard_name, split_by_shard
from pipeline.storage.hashing import combine_hashes, compute_digest, hash_strings

NO_GROUPS = pl.DataFrame(schema={"id": pl.String, "group": pl.String, "test": pl.Boolean})


def _hash_groups(videos: pl.DataFrame) -> list[int]:
    """Return a digest of `videos`, or nothing if it is empty, so that a corpus without duplicates adds to no key."""
    if not len(videos):
        return []
    return [compute_digest(combine_hashes(hash_strings(videos["id"]), hash_strings(videos["group"])))]


@dataclass(frozen=True)
class Duplicates:
    """Each table has id, group and test for the videos that have a duplicate, and is None until it is computed.

    `group` is the id of the group's representative: its first training video by id, or else its first video. The
    tables use ids, because `clean` changes row ids.
    """

    catalog: Catalog
    training_groups: pl.DataFrame | None  # among the training videos alone, so that no test video affects a model
    all_groups: pl.DataFrame | None
    is_holdout: bool = False  # webly made the split, and so may change it
    has_annotations: bool = False

    @classmethod
    def create_empty(cls, catalog: Catalog) -> Duplicates:
        return cls(catalog, NO_GROUPS, NO_GROUPS)

    @functools.cached_property
    def dropped(self) -> pl.DataFrame:
        """The training videos that are not their group's representative."""
        if self.training_groups is None:
            return NO_GROUPS
        return self.training_groups.filter(pl.col("id") != pl.col("group"))

    @functools.cached_property
    def cross_split(self) -> pl.DataFrame:
        """The test videos that are duplicates of a training video."""
        if self.all_groups is None:
            return NO_GROUPS
        return self.all_groups.filter("test", ~pl.col("test").all().over("group"))

    @property
    def moved(self) -> pl.DataFrame:
        """The test videos that move to the training set, where their representative replaces them."""
        return self.cross_split if self.is_holdout else NO_GROUPS

    @property
    def represented(self) -> pl.DataFrame:
        """The videos that are in neither set, because their representative replaces them."""
        return pl.concat([self.dropped, self.moved])

    def compute_identity(self, part: str) -> list[int] | None:
        """Return what the duplicates add to a key of the train or test `part`; None until they are computed."""
        if part == "test":
            return None if self.all_groups is None else _hash_groups(self.moved)
        if self.training_groups is None:
            return None
        if self.is_holdout and self.has_annotations:  # an annotation of a moved video affects training
            return None if self.all_groups is None else _hash_groups(self.represented)
        return _hash_groups(self.dropped)

    def resolve_row_ids(self, videos: pl.DataFrame) -> pl.DataFrame:
        """Return place, test and `representative`, which is a row id too, for rows of these tables."""
        row_ids = pl.DataFrame(schema={"id": pl.String, "place": pl.Int64})
        if len(videos):
            row_ids = self.catalog.retained_ids.filter("live").select("id", "place")
            row_ids = row_ids.filter(pl.col("id").is_in(pl.concat([videos["id"], videos["group"]]).implode()))
        videos = videos.join(row_ids, on="id").join(row_ids.select(group="id", representative="place"), on="group")
        return videos.select("place", "test", "representative").sort("place")

    @functools.cached_property
    def group_rows(self) -> pl.DataFrame:
        """The result of `resolve_row_ids` for `all_groups`. It is empty until those are computed."""
        return self.resolve_row_ids(NO_GROUPS if self.all_groups is None else self.all_groups)

    @functools.cached_property
    def _represented_by_shard(self) -> dict[str, pl.DataFrame]:
        return {get_shard_name(rows): rows for rows in split_by_shard(self.resolve_row_ids(self.represented))}

    def get_excluded_row_ids(self, shard: str, part: str) -> tuple[int, ...]:
        """Return the row ids of `shard` that the catalog assigns to `part`, and that a representative replaces."""
        if part == "all" or shard not in self._represented_by_shard:
            return ()
        return tuple(self._represented_by_shard[shard].filter(pl.col("test") == (part == "test"))["place"])

    def map_to_representatives(self, pairs: pl.DataFrame, videos: pl.DataFrame) -> pl.DataFrame:
        """Return `pairs`, with the row id of each of `videos` replaced by that of its representative."""
        row_ids = self.resolve_row_ids(videos)
        return pairs.with_columns(pl.col("place").replace(row_ids["place"], row_ids["representative"]))

    def expand_to_represented(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return `rows`, followed by a copy of each representative's rows for every video that it represents."""
        members = self.represented.select(id="group", duplicate_id="id")
        repeated = rows.join(members, on="id", maintain_order="left_right").with_columns(id="duplicate_id")
        return pl.concat([rows, repeated.select(rows.columns)])
