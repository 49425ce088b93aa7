"""Finding the verdict column of a table of pairs, which says whether a row is true, and parsing its words."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import polars as pl

from pipeline.errors import InputError, format_truncated_list
from pipeline.readers.tables import headers, table_io
from pipeline.readers.tables.table_spec import TableSpec, to_table_spec

RELEVANT = 1
IRRELEVANT = 0
UNJUDGED = -1
_RELEVANT_WORDS = "1 right true t yes y correct relevant present positive pos match ok good keep accept accepted + ✓ ✔"
_IRRELEVANT_WORDS = "0 wrong false f no n incorrect irrelevant absent negative neg bad drop reject rejected ✗ ✘"
_UNJUDGED_WORDS = "-1 unjudged unknown unsure maybe skip ? na n/a nan null"
_VERDICT_BY_WORD = (
    dict.fromkeys(_RELEVANT_WORDS.split(), RELEVANT)
    | dict.fromkeys(_IRRELEVANT_WORDS.split(), IRRELEVANT)
    | dict.fromkeys(("not relevant", "non relevant", "nonrelevant", "not present", "no match"), IRRELEVANT)
    | dict.fromkeys(_UNJUDGED_WORDS.split(), UNJUDGED)
)
_GRADED_HEADERS = ("relevance", "relevant", "rel")  # here 2 to 9 are grades; elsewhere they may be class indices
_VERDICT_HEADERS = (
    *("verdict", "judgement", "judgment", "correct", "right", "present", "presence", "positive", "true"),
    *("keep", "kept", "match", *_GRADED_HEADERS),
)
# Such a column holds either a verdict or a concept's name.
_AMBIGUOUS_HEADERS = ("label", "value", "target", "truth", "ground_truth", "gt", "y", "answer")
_ROW_INDEX_HEADER = re.compile(r"|index|unnamed:_0|_index_level_0_")  # as pandas and R write them
_MAX_WORD_COUNT = 50  # that are collected of a column


@dataclass(frozen=True)
class PairTable:
    """A table of pairs, whose layout has the field `verdict` if any column says whether a row is true."""

    table: table_io.OpenTable
    verdict_by_word: dict[str, int]
    used_words: set[str]

    def read_batches(self) -> Iterator[pl.DataFrame]:
        """Yield id, concept, the optional fields and, if the table has one, `verdict` as a number."""
        for batch in self.table.read_batches():
            if "verdict" in batch:
                words = _normalize_words(batch["verdict"]).fill_null("unjudged")
                batch = batch.with_columns(verdict=words.replace_strict(self.verdict_by_word, return_dtype=pl.Int8))
            yield batch

    def choose_words(self) -> dict[int, str]:
        """Return the word to write for each verdict, preferring those that the table already uses."""
        is_numeric = self.used_words & {"0", "1"}
        words = {RELEVANT: "1", IRRELEVANT: "0"} if is_numeric else {RELEVANT: "right", IRRELEVANT: "wrong"}
        table_words = {self.verdict_by_word[word]: word for word in sorted(self.used_words, reverse=True)}
        return words | {UNJUDGED: "unjudged"} | table_words


def open_pairs(table: TableSpec | str, optional: Sequence[str], needs_verdict: bool = False) -> PairTable:
    """Choose the columns of a table of pairs. One with further columns is read once, to see which values they hold."""
    table = to_table_spec(table)
    is_mapped = "verdict" in table.column_map
    open_table = table_io.open_table(table, ["id", "concept"], [*optional, *["verdict"] * is_mapped, headers.WILDCARD])
    layout = open_table.layout
    columns = {name: indices for name, indices in layout.columns.items() if not name.startswith(headers.WILDCARD)}
    words_by_column = {}
    if "verdict" in columns:
        words_by_column = _collect_words(open_table, ["verdict"])
        verdict = "verdict"
    elif is_mapped and not table.column_map["verdict"]:
        verdict = None
    else:
        others = [name for name in layout.columns if name not in columns]
        words_by_column = _collect_words(open_table, ["concept", *others]) if others else {"concept": set()}
        concept, verdict = _find_verdict_column(table.location, words_by_column)
        columns |= {"concept": layout.columns[concept]} if layout.header else {}
    verdict_by_word = {}
    if verdict:
        columns["verdict"] = layout.columns[verdict]
        name = headers.to_snake_case(layout.get_header(verdict))
        verdict_by_word = _build_verdict_map(table.location, name, words_by_column[verdict])
    open_table = dataclasses.replace(open_table, layout=dataclasses.replace(layout, columns=columns))
    if needs_verdict and not verdict and any(map(len, open_table.read_batches())):
        raise InputError(
            f"{table.location}: it needs a header with id and concept and verdict, which is right or wrong."
        )
    return PairTable(open_table, verdict_by_word, words_by_column[verdict] if verdict else set())


def _normalize_words(cells: pl.Series) -> pl.Series:
    """Return one spelling for `TRUE` and `true`, `1.0` and `+1`, or `not_relevant` and `not relevant`."""
    words = cells.str.to_lowercase().str.replace("−", "-").str.replace(r"^\+?(-?\d+)(?:[.,]0+)?(?:e\+0+)?$", "$1")
    return words.str.replace(r"^(not?|non)[_-]", "$1 ")


def _collect_words(table: table_io.OpenTable, fields: list[str]) -> dict[str, set[str]]:
    """Return a sample of the distinct words of each of `fields`."""
    words_by_field: dict[str, set[str]] = {name: set() for name in fields}
    for batch in table.read_batches():
        for name, words in words_by_field.items():
            if len(words) < _MAX_WORD_COUNT:
                words.update(_normalize_words(batch[name].drop_nulls().unique()).unique().sort().head(_MAX_WORD_COUNT))
    return words_by_field


def _get_header(column: str) -> str:
    return column.removeprefix(headers.WILDCARD)


def _are_verdict_words(words: set[str]) -> bool:
    return words <= _VERDICT_BY_WORD.keys() and any(_VERDICT_BY_WORD[word] != UNJUDGED for word in words)


def _is_verdict_column(column: str, words: set[str]) -> bool:
    name = re.sub(r"^is_?|\?$", "", _get_header(column))
    if name in _AMBIGUOUS_HEADERS:
        return any(word in _VERDICT_BY_WORD or re.fullmatch(r"[\d.,]+", word) for word in words)
    return name in _VERDICT_HEADERS


def _has_other_meaning(name: str) -> bool:
    """Return whether the column's name explains values such as 0 and 1."""
    is_field = any(
        headers.find_named_columns([name], field) for field in ("id", "start", "end", "duration", "uploader")
    )
    return is_field or bool(_ROW_INDEX_HEADER.fullmatch(name))


def _find_verdict_column(location: str, words_by_column: dict[str, set[str]]) -> tuple[str, str | None]:
    """Return the keys of `words_by_column` that hold the concept and the verdict."""
    others = {column: words for column, words in words_by_column.items() if column != "concept"}
    second_concept = headers.locate_columns([_get_header(column) for column in others], ["concept"])
    if second_concept and _are_verdict_words(words_by_column["concept"]):  # as in `id,class,label`
        return list(others)[second_concept["concept"]], "concept"

    verdicts = [column for column in others if _get_header(column) == "verdict"]
    verdicts = verdicts or [column for column, words in others.items() if _is_verdict_column(column, words)]
    if len(verdicts) > 1:
        raise InputError(
            f"{location}: each of {format_truncated_list(map(_get_header, verdicts))} may say whether a row is true. "
            "Choose one with `columns: {verdict: HEADER}`."
        )
    if verdicts:
        return "concept", verdicts[0]

    for column, words in others.items():
        header = _get_header(column)
        if _are_verdict_words(words) and not _has_other_meaning(header):
            raise InputError(
                f"{location}: the column '{header}' holds only {format_truncated_list(sorted(words))}. If it says "
                f"whether a row is true, set `columns: {{verdict: {header}}}`, and otherwise "
                "`columns: {verdict: false}`."
            )
    return "concept", None


def _build_verdict_map(location: str, name: str, words: set[str]) -> dict[str, int]:
    verdict_by_word = dict(_VERDICT_BY_WORD)
    if name in _GRADED_HEADERS:
        verdict_by_word |= dict.fromkeys("23456789", RELEVANT)
    if unknown := words - verdict_by_word.keys():
        raise InputError(
            f"{location}: {name} must be right, wrong or unjudged (or 1 and 0, or yes and no), "
            f"not {format_truncated_list(sorted(unknown))}. If the column holds a score, name it 'confidence'; "
            "if it has another meaning, rename it."
        )
    # In a column of 1, 0 and -1, -1 means unjudged. In a column of only 1 and -1, it is the negative class.
    if name != "verdict" and IRRELEVANT not in map(verdict_by_word.get, words):
        verdict_by_word["-1"] = IRRELEVANT
    return verdict_by_word
