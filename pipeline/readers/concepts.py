"""Reading a concepts file: a plain list of names, a table, or a YouTube-8M vocabulary."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.errors import InputError
from pipeline.names import normalize_name
from pipeline.readers.list_markers import strip_list_markers
from pipeline.readers.tables import delimited, headers, table_io
from pipeline.readers.tables.json_records import format_cell
from pipeline.readers.tables.table_spec import TableSpec, to_table_spec
from pipeline.readers.tables.text_files import get_format, get_suffix, read_lines
from pipeline.storage import files

MAX_CONCEPT_COUNT = 50_000
MAX_NAME_LENGTH = 300
_MAX_MARKER_CHARACTERS = 20  # of the index and quotation marks around a name
_MAX_TOTAL_CHARACTERS = 20_000_000  # of all cells that are used
_LIST_HEADERS = ("concept", "concepts", "name")  # skipped as the first line of a plain list
LIST_COMMENT = re.compile(r"#(\s|#|$)|sep=.?\s*$|```\w*\s*$")  # includes Excel's `sep=` line and Markdown fences
_TABLE_SUFFIXES = ("csv", "tsv")
COLUMNS = ("concept", "synonyms", "exclude", "index", "description", "group", "former_names")


@dataclass(frozen=True)
class Concept:
    name: str
    synonyms: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()  # phrases that prevent a match
    indices: tuple[int, ...] = ()  # in a vocabulary, or else its row indices in the file
    description: str = ""  # of its appearance; not used for matching
    group: str = ""  # concepts of one group are mutually exclusive
    former_names: tuple[str, ...] = ()  # under which tables and earlier models may have it; not used for matching

    def __repr__(self) -> str:
        # This text is hashed into cache keys, so it must stay the same if the class or a field is renamed.
        return (
            f"Concept(name={self.name!r}, synonyms={self.synonyms!r}, exclude={self.exclude!r}, "
            f"indices={self.indices!r}, description={self.description!r}, group={self.group!r})"
        )


_EMPTY_CONCEPT = Concept("")


def split_phrases(cell: str | None, column: str) -> tuple[str, ...]:
    """Return the items of a cell of `column`. A former name may contain a comma, as any name may."""
    if not cell:
        return ()
    separators = r"[|\n]" if column == "former_names" else r"[|;,\n]"
    return tuple(phrase.strip() for phrase in re.split(separators, cell) if phrase.strip())


def index_concept_names(concepts: Sequence[Concept]) -> dict[str, int]:
    """Return the index of each normalized name and former name. A current name takes precedence."""
    indices = {normalize_name(name): index for index, concept in enumerate(concepts) for name in concept.former_names}
    return indices | {normalize_name(concept.name): index for index, concept in enumerate(concepts)}


def list_known_names(concepts: Iterable[Concept]) -> list[str]:
    """Return every name by which a table may refer to one of `concepts`."""
    return [name for concept in concepts for name in (concept.name, *concept.former_names)]


def list_model_names(concepts: Sequence[Concept], model_concepts: Iterable[str]) -> list[str]:
    """Return each concept's name, or the former name under which a model with `model_concepts` has it."""
    names = [concept.name for concept in concepts]
    if any(concept.former_names for concept in concepts):
        indices = index_concept_names(concepts)
        for name in model_concepts:
            index = indices.get(normalize_name(name))
            if index is not None and normalize_name(name) != normalize_name(concepts[index].name):
                names[index] = name
    return names


def get_former_name_identity(concepts: Iterable[Concept]) -> list[object]:
    """Return what former names add to the key of a result that reads a table of pairs: nothing if there are none."""
    return [(concept.name, concept.former_names) for concept in concepts if concept.former_names]


def has_header(table: TableSpec) -> bool:
    """Return whether a line names the columns. A line such as "class" below other names is a concept."""
    if get_format(table.location) != "csv":
        return True
    head = delimited.read_head(table.location)
    header_line = delimited.match_header_line(head, COLUMNS[:1], COLUMNS, table.column_map)
    if not header_line:
        return False
    line_index, separator = header_line
    line = head[line_index]
    is_mapped = headers.find_mapped_columns(delimited.split_line(line, separator), "concept", table.column_map)
    if get_suffix(table.location) not in _TABLE_SUFFIXES and separator not in line and not is_mapped:
        return False
    preamble = [[] if LIST_COMMENT.match(text) else _list_nonempty_cells(text, separator) for text in head[:line_index]]
    header = _list_nonempty_cells(line, separator)
    if not any(preamble) or len(headers.locate_columns(header, COLUMNS, table.column_map)) > 1:
        return True
    return _is_title(preamble, header)


def _list_nonempty_cells(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in delimited.split_line(line, separator) if cell.strip()]


def _is_title(preamble: list[list[str]], header: list[str]) -> bool:
    """Return whether the rows above a possible header are a title. A list of names may meet any one criterion."""
    rows = [row for row in preamble if row]
    if len(rows) > 1 and not any(" " in row[0] for row in rows):
        return False
    criteria = [
        not preamble[-1],  # a blank line precedes the header
        len(rows) == 1 and " " in rows[0][0],
        any(re.search(r":|\d{4}|( \S+){3}", row[0]) for row in rows),  # a date or a sentence
        all(len(row) < len(header) for row in rows),
        any(normalize_name(cell).startswith("concept") for cell in header),
    ]
    return sum(criteria) >= 2


def _check_first_line(location: str) -> None:
    """Raise InputError if a plain list starts with a sentence or a date, and a blank line. It may be a title."""
    lines = [line.strip().rstrip(",;") for line in delimited.read_head(location)[:4]]
    first, *rest = lines or [""]
    is_separated = list(map(bool, rest)) == [False, True, True]
    is_title = re.search(r"(?i):|\d{4}|( \S+){3}| concepts|^concepts? ", first) and not LIST_COMMENT.match(first)
    if is_separated and is_title:
        raise InputError(
            f"{location}: is '{first[:80]}' a title? If so, start its line with '# '. "
            "If it is a concept, remove the blank line below it."
        )


def _check_limits(location: str, row_index: int, name: str) -> None:
    if len(name) > MAX_NAME_LENGTH or row_index >= MAX_CONCEPT_COUNT:
        raise InputError(f"{location}: the limits are {MAX_CONCEPT_COUNT:,} concepts of {MAX_NAME_LENGTH} characters.")


def read_list_lines(location: str) -> list[str]:
    """Return the lines of a plain list, without its comments and its header."""
    _check_first_line(location)
    lines: list[str] = []
    for line in map(str.strip, read_lines(location)):
        entry = line.rstrip(",;").strip()
        if entry and not LIST_COMMENT.match(line):
            _check_limits(location, len(lines) - 1, entry[:-_MAX_MARKER_CHARACTERS])
            lines.append(entry)
    return lines[1:] if lines and normalize_name(lines[0].strip('"')) in _LIST_HEADERS else lines


def read_list_names(location: str) -> list[str]:
    """Return the unquoted names in a plain list. Raises InputError for a CSV or TSV file with several columns."""
    names = []
    comma_line_count = 0
    for name in strip_list_markers(read_list_lines(location)):
        if re.fullmatch(r'".*"', name):
            name = name[1:-1].replace('""', '"')
        elif "," in name:
            comma_line_count += 1
        names.append(name)
    # A comma in a few lines is part of a name. In most lines, it separates columns.
    has_columns = comma_line_count > max(1, len(names) / 2) or any(re.search(r"[;\t]", name) for name in names)
    if has_columns and get_suffix(location) in _TABLE_SUFFIXES:
        raise InputError(
            f"{location}: a table of concepts needs a header with a column named 'concept'. "
            "Map another name with `columns: {concept: HEADER}`."
        )
    return names


def _read_rows(table: TableSpec) -> Iterator[Mapping[str, str | None]]:
    if not has_header(table):
        return ({"concept": name} for name in read_list_names(table.location))
    batches = table_io.open_table(table, COLUMNS[:1], COLUMNS[1:]).read_batches()
    return (row for batch in batches for row in batch.iter_rows(named=True))


def _build_concepts(rows: Iterator[Mapping[str, str | None]], location: str) -> list[Concept]:
    """Return one concept per distinct non-empty name, with the phrases of all its rows."""
    concepts: dict[str, Concept] = {}
    character_count = 0
    for row_index, row in enumerate(rows):
        character_count += sum(map(len, filter(None, row.values())))
        if character_count > _MAX_TOTAL_CHARACTERS:
            raise InputError(f"{location}: the limit is {_MAX_TOTAL_CHARACTERS:,} characters for all concepts.")
        name = " ".join((row["concept"] or "").split())
        index = row.get("index") or ""
        _check_limits(location, row_index, name)
        if name.strip("`"):
            key = normalize_name(name)
            previous = concepts.get(key, _EMPTY_CONCEPT)
            # A row without an index in a vocabulary must not get the label that has its row's index.
            indices = (int(index),) if index.isdecimal() else () if "index" in row and not index else (row_index,)
            concepts[key] = Concept(
                previous.name or name,
                previous.synonyms + split_phrases(row.get("synonyms"), "synonyms"),
                previous.exclude + split_phrases(row.get("exclude"), "exclude"),
                previous.indices + indices,
                previous.description or " ".join((row.get("description") or "").split()),
                previous.group or normalize_name(row.get("group") or ""),
                previous.former_names + split_phrases(row.get("former_names"), "former_names"),
            )
    if not concepts:
        raise InputError(f"{location} names no concept: expected one name per line.")
    return list(concepts.values())


def read_concepts(table: TableSpec | str) -> list[Concept]:
    table = to_table_spec(table)
    return _build_concepts(_read_rows(table), table.location)


def parse_inline_concepts(items: list[Any]) -> list[Concept]:
    """Return the concepts in a job's list, whose items are names or mappings with a table's columns."""
    rows = [item if isinstance(item, dict) else {"concept": item} for item in items]
    for row in rows:
        if not isinstance(row.get("concept"), str) or row.keys() - COLUMNS:
            raise InputError(
                "concepts: each item must be a name in quotes, or a mapping with `concept` and any of "
                f"{', '.join(COLUMNS[1:])}, not {row}."
            )
    return _build_concepts(({name: format_cell(value) for name, value in row.items()} for row in rows), "concepts")


def is_vocabulary(table: TableSpec | str) -> bool:
    """Return whether the file gives its concepts indices, as YouTube-8M's vocabulary does."""
    return "index" in next(_read_rows(to_table_spec(table)))


def format_concept_notes(table: TableSpec) -> list[str]:
    """Return the notes on the file's columns, or on the numbers and bullets that are dropped from a plain list."""
    if has_header(table):
        return table_io.open_table(table, COLUMNS[:1], COLUMNS[1:]).format_notes()
    lines = read_list_lines(table.location)
    for line, name in zip(lines, strip_list_markers(lines), strict=True):
        if line != name:
            file_name = files.get_name(table.location)
            return [f"{file_name}: ignored the numbers or bullets of the list, so '{line}' is '{name}'."]
    return []
