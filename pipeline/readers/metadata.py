"""The fields of a metadata table: text, uploaders and splits."""

from collections.abc import Iterator

import polars as pl

from pipeline.errors import InputError, format_truncated_list
from pipeline.readers.tables import table_io
from pipeline.readers.tables.layout import TEXT_FIELDS as TEXT_FIELDS
from pipeline.readers.tables.table_spec import TableSpec
from pipeline.readers.tables.text_files import read_lines
from pipeline.storage.hashing import hash_strings

BASIC_TEXT_FIELDS = ("title", "tags", "description")
EXTRA_TEXT_FIELDS = tuple(name for name in TEXT_FIELDS if name not in BASIC_TEXT_FIELDS)  # WELL-MM's other word bags
METADATA_FIELDS = (*TEXT_FIELDS, "uploader", "split", "language", "url")
STORED_COLUMNS = (*METADATA_FIELDS, "cues")  # shards of earlier releases lack the last three
MAX_TEXT_LENGTH = 100_000  # characters that are read of a field
# YouTube's two-part category names. The others, such as Music, are indistinguishable from an uploader's tags.
_CATEGORIES = (
    *("Autos & Vehicles", "Film & Animation", "Howto & Style", "News & Politics", "Nonprofits & Activism"),
    *("People & Blogs", "Pets & Animals", "Science & Technology", "Travel & Events"),
)
_CATEGORY_PATTERN = "(?i)" + "|".join(_CATEGORIES).replace("&", "(?:&|&amp;)")


def hash_cells(cells: pl.Series) -> pl.Series:
    """Return a uint64 hash of each cell, and 0 for null."""
    result = pl.zeros(len(cells), pl.UInt64, eager=True)
    if not cells.count():
        return result
    return result.scatter(cells.is_not_null().arg_true(), hash_strings(cells.drop_nulls().to_list()))


def hash_texts(rows: pl.DataFrame) -> pl.Series:
    """Return a hash of each row's text, or 0 for none. It covers any cues, and any language other than English."""
    is_english = pl.col("language").str.contains(r"(?i)^(en|eng|english)($|[-_])")
    fields = [pl.col(TEXT_FIELDS).fill_null(""), "cues", pl.when(~is_english).then("language")]
    joined = pl.concat_str(fields, separator="\x1f", ignore_nulls=True)
    has_text = pl.any_horizontal(pl.col(TEXT_FIELDS).is_not_null())
    return hash_cells(add_missing_columns(rows).select(pl.when(has_text).then(joined)).to_series())


def add_missing_columns(rows: pl.DataFrame) -> pl.DataFrame:
    """Return `rows` with a null column for each of STORED_COLUMNS that it lacks."""
    return rows.with_columns(pl.lit(None, pl.String).alias(name) for name in STORED_COLUMNS if name not in rows.columns)


def open_metadata(table: TableSpec | str) -> table_io.OpenTable:
    return table_io.open_table(table, ["id"], [*METADATA_FIELDS, "source_video"])


def read_metadata(table: TableSpec | str | table_io.OpenTable) -> Iterator[pl.DataFrame]:
    """Yield the table's rows. A YouTube category is removed from the tags, since it does not describe one video."""
    for batch in (table if isinstance(table, table_io.OpenTable) else open_metadata(table)).read_batches():
        if "tags" in batch:
            batch = batch.with_columns(pl.col("tags").str.replace_all(_CATEGORY_PATTERN, "").replace("", None))
        yield batch


def read_fcvid_split(location: str) -> pl.DataFrame:
    """Return id and split from a file whose lines each have a video's file name and `train` or `test`."""
    rows = [line.rsplit(None, 1) for line in read_lines(location) if line.strip()]
    if invalid := [row[0] for row in rows if len(row) < 2]:
        raise InputError(
            f"{location}: each line must have a video's name and train or test, not {format_truncated_list(invalid)}."
        )
    return pl.DataFrame(rows, schema={"id": pl.String, "split": pl.String}, orient="row")
