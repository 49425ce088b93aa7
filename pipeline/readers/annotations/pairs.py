"""Reading tables of (video, concept) pairs: labels, ground truth and annotations."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from pipeline.errors import InputError, format_count, format_truncated_list
from pipeline.names import normalize_name
from pipeline.readers.annotations.verdicts import IRRELEVANT as IRRELEVANT
from pipeline.readers.annotations.verdicts import RELEVANT as RELEVANT
from pipeline.readers.annotations.verdicts import UNJUDGED as UNJUDGED
from pipeline.readers.annotations.verdicts import PairTable, open_pairs
from pipeline.readers.concepts import Concept, index_concept_names, list_model_names
from pipeline.readers.metadata import read_fcvid_split
from pipeline.readers.tables.table_spec import TableSpec, to_table_spec
from pipeline.readers.tables.text_files import read_lines
from pipeline.readers.timestamps import parse_time_column

_CONFIDENCE_FIELDS = ("confidence", "rank")
_QUOTED_ITEM = re.compile("\"([^\"]*)\"|'([^']*)'")


def _split_concept_list(cell: str, known_names: set[str]) -> list[str]:
    """Return the names in a cell such as `a|b`, `a; b` or `['a', 'b']`. A known name is never split."""
    if normalize_name(cell) in known_names:
        return [cell]
    is_bracketed = cell.startswith("[") and cell.endswith("]")
    if is_bracketed and (quoted_items := _QUOTED_ITEM.findall(cell)):
        return ["".join(item) for item in quoted_items]
    separator = next((character for character in "|;" if character in cell), ",")
    items = [item.strip() for item in (cell[1:-1] if is_bracketed else cell).split(separator) if item.strip()]
    # A comma may be part of the name of a concept that the job does not have.
    return items if is_bracketed or separator != "," or known_names.issuperset(map(normalize_name, items)) else [cell]


def _read_pairs(pairs: PairTable, with_row_index: bool = False) -> Iterator[pl.DataFrame]:
    """Yield the table's batches, with one row for each concept of a cell that lists several."""
    known_names = set(map(normalize_name, pairs.table.spec.concept_names))
    row_count = 0
    for batch in pairs.read_batches():
        if with_row_index:
            batch = batch.with_row_index("row_index", row_count)
            row_count += len(batch)
        is_list = batch["concept"].str.contains(r"[|;,\[]")
        cells = batch["concept"].filter(is_list).unique()
        if len(cells):
            # A name that fills a cell is a concept, even if the job no longer has it.
            known_names.update(map(normalize_name, batch["concept"].filter(~is_list).unique()))
            lists = pl.Series([_split_concept_list(cell, known_names) for cell in cells], dtype=pl.List(pl.String))
            items = pl.DataFrame({"concept": cells, "items": lists})
            batch = batch.join(items, on="concept", how="left", maintain_order="left")
            batch = batch.with_columns(concept=pl.coalesce("items", pl.concat_list("concept")))
            batch = batch.drop("items").explode("concept")
        yield batch


def _parse_numbers(cells: pl.Series, location: str) -> pl.Series:
    """Return the values of the column `confidence` or `rank`, which may have decimal commas and percent signs."""
    text = cells.str.replace_all(r"\s", "").str.replace("−", "-")
    if cells.name == "rank":
        text = text.str.replace(r"^(\d{1,3})[,.](\d{3})$", "$1$2")
    elif len(ambiguous := text.filter(text.str.contains(r"^[1-9]\d{0,2},\d{3}$"))):
        raise InputError(
            f"{location}: the comma in the {cells.name} '{ambiguous[0]}' is ambiguous. Use a decimal point."
        )
    values = text.str.strip_suffix("%").str.replace(",", ".").cast(pl.Float64, strict=False)
    values = values / (1 + 99 * text.str.ends_with("%").cast(pl.Float64))
    if len(invalid := cells.filter(text.is_not_null() & ~(values.is_finite() & (values >= 0)).fill_null(False))):
        invalid_values = format_truncated_list(invalid.unique(maintain_order=True))
        raise InputError(f"{location}: {cells.name} must be a number of 0 or more, not {invalid_values}.")
    return values


def read_labels(table: TableSpec | str, notes: list[str] | None = None) -> Iterator[pl.DataFrame]:
    """Yield id, concept and value, the confidence, and append the notes on the table's columns to `notes`.

    A rank r gives the confidence 1 / log2(2 + r). Rows with a confidence of 0 are dropped.
    """
    location = to_table_spec(table).location
    pairs = open_pairs(table, _CONFIDENCE_FIELDS)
    if notes is not None:
        notes += pairs.table.format_notes()
    for batch in _read_pairs(pairs):
        if "verdict" in batch:
            batch = batch.filter(pl.col("verdict") == RELEVANT)
        value = pl.Series([None] * len(batch), dtype=pl.Float64)
        if "rank" in batch:
            value = 1 / (2 + _parse_numbers(batch["rank"], location)).log(2)
        if "confidence" in batch:
            value = _parse_numbers(batch["confidence"], location).fill_null(value)
        yield batch.select("id", "concept", value=value.fill_null(1.0).cast(pl.Float32)).filter(pl.col("value") > 0)


def _parse_intervals(batch: pl.DataFrame, location: str) -> pl.DataFrame:
    """Return each row's start and end in seconds."""
    nulls = pl.Series([None] * len(batch), dtype=pl.Float64)
    start, end = (parse_time_column(batch[name], location) if name in batch else nulls for name in ("start", "end"))
    if "duration" in batch:
        end = end.fill_null(start + parse_time_column(batch["duration"], location))
    is_invalid = (start.is_null() != end.is_null()) | (end < start).fill_null(False)
    if is_invalid.any():
        raise InputError(
            f"{location}: a row must have both a start and a later end, or neither. "
            f"Check the rows of {format_truncated_list(batch['id'].filter(is_invalid))}."
        )
    return pl.DataFrame({"start": start, "end": end}).cast(pl.Float32)


def open_judgments(table: TableSpec | str, required: bool = False) -> PairTable:
    return open_pairs(table, (*_CONFIDENCE_FIELDS, "start", "end", "duration"), needs_verdict=required)


def format_judgment_notes(table: TableSpec) -> list[str]:
    """Return the notes on the columns of `truth` or `reviewed`."""
    return open_judgments(table).table.format_notes()


def read_judgments(table: TableSpec | str, required: bool = False) -> Iterator[pl.DataFrame]:
    """Yield id, concept, value (RELEVANT, IRRELEVANT or UNJUDGED), and start and end (null for the entire video).

    With `required`, the table must have a verdict column. Without one, a confidence of 0 means IRRELEVANT.
    """
    yield from parse_judgments(open_judgments(table, required))


def parse_judgments(pairs: PairTable, with_row_index: bool = False) -> Iterator[pl.DataFrame]:
    """Yield the batches of `read_judgments`, optionally with `row_index`, which counts the table's nonempty rows."""
    location = pairs.table.spec.location
    keys = ["id", "concept", *["row_index"] * with_row_index]
    for batch in _read_pairs(pairs, with_row_index):
        value = pl.lit(RELEVANT)
        if "verdict" in batch:
            value = pl.col("verdict")
        elif "confidence" in batch:
            is_zero = _parse_numbers(batch["confidence"], location) == 0
            value = pl.when(is_zero).then(IRRELEVANT).otherwise(RELEVANT)
        yield batch.select(*keys, value=value.cast(pl.Int8)).hstack(_parse_intervals(batch, location))


def build_pairs_from_indices(ids: pl.Series, indices: pl.Series, vocabulary: list[Concept]) -> pl.DataFrame:
    """Return the RELEVANT pairs, given each video's list of indices into `vocabulary`."""
    names = [(index, concept.name) for concept in vocabulary for index in concept.indices]
    table = pl.DataFrame(names, schema={"index": pl.Int32, "concept": pl.String}, orient="row")
    pairs = pl.DataFrame({"id": ids, "index": indices.cast(pl.List(pl.Int32))}).explode("index").join(table, on="index")
    return pairs.select("id", "concept", value=pl.lit(RELEVANT, pl.Int8))


def read_fcvid_ground_truth(split: str, labels: str, concepts: list[Concept]) -> pl.DataFrame:
    """Return the pairs in the file `labels`, a matrix with a row per line of `split` and a column per concept."""
    ids = read_fcvid_split(split)["id"]
    column_count = sum(len(concept.indices) for concept in concepts)
    rows = []
    for line in filter(str.strip, read_lines(labels)):
        try:
            rows.append(np.flatnonzero(np.array(line.split(), float).reshape(column_count) > 0).tolist())
        except ValueError:
            raise InputError(f"{labels}: row {len(rows) + 1} is not {column_count} numbers, one per concept.") from None
    if len(rows) != len(ids):
        raise InputError(f"{labels} has {format_count(len(rows), 'row[s]')}, but {split} names {len(ids):,}.")
    return build_pairs_from_indices(ids, pl.Series(rows, dtype=pl.List(pl.Int32)), concepts)


def get_concept_indices(names: pl.Series, concepts: list[str]) -> pl.Series:
    """Return the index of each name in `concepts`, compared after normalization, or null for an unknown name."""
    return _look_up_names(names, {normalize_name(name): index for index, name in enumerate(concepts)})


def find_job_concepts(names: pl.Series, concepts: Sequence[Concept]) -> pl.Series:
    """Return the index of the concept that has each of `names` as its name or as a former name, or null."""
    return _look_up_names(names, index_concept_names(concepts))


def find_model_columns(concepts: Sequence[Concept], model_concepts: list[str]) -> pl.Series:
    """Return the index in `model_concepts` of each of a job's concepts, or null if the model lacks it."""
    return get_concept_indices(pl.Series(list_model_names(concepts, model_concepts), dtype=pl.String), model_concepts)


def _look_up_names(names: pl.Series, known_indices: dict[str, int]) -> pl.Series:
    indices = {name: known_indices.get(normalize_name(name)) for name in names.drop_nulls().unique()}
    return names.replace_strict(indices, default=None, return_dtype=pl.Int32).cast(pl.Int32)
