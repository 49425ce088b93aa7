"""Reading a list of URLs: a text file with one per line, or a table with a `url` column and any metadata."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from pipeline.errors import InputError, format_count, format_truncated_list
from pipeline.readers.metadata import METADATA_FIELDS, TEXT_FIELDS, read_metadata
from pipeline.readers.tables import cell_types, delimited, headers, table_io
from pipeline.readers.tables.limits import MAX_BATCH_ROWS
from pipeline.readers.tables.table_spec import TableSpec
from pipeline.readers.tables.text_files import get_format, get_suffix, read_lines
from pipeline.readers.videos.discovery import VIDEO_EXTENSIONS
from pipeline.storage import files
from pipeline.storage.hashing import hash_to_key

_OPTIONAL_FIELDS = ("id", *(name for name in METADATA_FIELDS if name != "url"), "source_video")
_SAMPLE_ROW_COUNT = 100
_PADDING = " \t\r\n\ufeff\u00a0,;"  # a spreadsheet pads a row with separators
_SCHEME = re.compile(r"[A-Za-z][\w+.-]*://")
_COMMENT = re.compile(r"(?:^|\s)#.*")
_MEDIA_PATH = re.compile(rf"(?i)^[^?#]*\.({'|'.join(VIDEO_EXTENSIONS)}|m3u8|mpd)(?:$|[?#])")
_SIGNING_OPTION = re.compile(r"(?i)x-(amz|goog)-|(expires|policy|key-pair-id|googleaccessid|s[eprtv]|spr|sk\w+)=")
_MAY_HAVE_CREDENTIALS = r"(?i)@|\?.*(secret|key|token|password|credential|sig)"  # a fast superset


def get_public_url(url: str) -> str:
    """Return `url` without credentials, which is the form that identifies it in the output.

    A signed link to a media file keeps its form when it is signed again. In any other URL, a secret may be all that
    selects the video, so a hash replaces it.
    """
    redacted = files.redact_credentials(url)
    if redacted == url:
        return url
    if not _MEDIA_PATH.match(redacted):
        return f"{redacted}#{hash_to_key(url)}"
    path, _, query = redacted.partition("?")
    options = "&".join(option for option in query.split("&") if not _SIGNING_OPTION.match(option))
    return f"{path}?{options}" if options else path


def _get_public_urls(urls: pl.Series) -> pl.Series:
    indices = (urls.str.contains(_MAY_HAVE_CREDENTIALS) & urls.str.contains("://", literal=True)).arg_true()
    return urls.clone().scatter(indices, pl.Series(map(get_public_url, urls.gather(indices)), dtype=pl.String))


def _parse_line(line: str) -> str:
    """Return a line of a text file without its comment, padding and quotation marks."""
    return _COMMENT.sub("", line.lstrip(_PADDING)).strip(_PADDING).strip('"')


def _find_first_url_line(table: TableSpec) -> int | None:
    """Return the index of the first URL's line if the file has one URL per line, and None if it is a table."""
    if get_format(table.location) != "csv":
        return None
    lines = delimited.read_head(table.location)
    texts = list(map(_parse_line, lines))
    index = next((index for index, text in enumerate(texts) if "://" in text), None)
    if index is None:  # a long comment may precede the first URL
        return None if any(texts) else 0
    if not _SCHEME.match(texts[index]) or "\t" in texts[index]:
        return None
    if header_line := delimited.match_header_line(lines[:index], ["url"], ["url"], table.column_map):
        header = delimited.split_line(lines[header_line[0]], header_line[1])
        return None if sum(bool(cell.strip()) for cell in header) > 1 else index
    previous_text = next(filter(None, reversed(texts[:index])), "")
    return None if any(separator in previous_text and separator in texts[index] for separator in ",;|") else index


def _map_url_column(table: TableSpec) -> TableSpec:
    """Return `table` with its URL column in the column map, so that it cannot be taken for a column of file names."""
    reader = table_io.open_reader(table, ["url"], ["url", *_OPTIONAL_FIELDS])
    index = headers.locate_columns(reader.header, ["url"], table.column_map).get("url")
    if index is None and (readable := reader.list_readable_columns()):
        sample = next(reader.read_columns(readable, _SAMPLE_ROW_COUNT))
        candidates = [int(cells.name) for cells in sample if cell_types.holds_urls(cells.drop_nulls())]
        if len(candidates) == 1 and "://" not in reader.header[candidates[0]]:
            index = candidates[0]
    if index is None:
        return table
    headers.check_unique_name(reader.header, index)
    return dataclasses.replace(table, column_map={**table.column_map, "url": [reader.header[index]]})


@dataclass(frozen=True)
class UrlList:
    table: TableSpec

    @functools.cached_property
    def _first_url_line(self) -> int | None:
        return _find_first_url_line(self.table)

    @functools.cached_property
    def _open_table(self) -> table_io.OpenTable | None:
        if self._first_url_line is not None:
            return None
        return table_io.open_table(_map_url_column(self.table), ["url"], _OPTIONAL_FIELDS)

    @property
    def has_text(self) -> bool:
        return bool(self._open_table and self._open_table.layout.columns.keys() & set(TEXT_FIELDS))

    def read_raw_batches(self) -> Iterator[pl.DataFrame]:
        """Yield `url` and any other fields, as they are written."""
        if self._open_table:
            yield from read_metadata(self._open_table)
            return
        lines = itertools.islice(read_lines(self.table.location), self._first_url_line, None)
        for urls in itertools.batched(filter(None, map(_parse_line, lines)), MAX_BATCH_ROWS, strict=False):
            yield pl.DataFrame({"url": urls})

    def _read_batches(self) -> Iterator[pl.DataFrame]:
        """Yield all rows with `id`, the public `url`, and `request_url`, which may have credentials."""
        for batch in self.read_raw_batches():
            public_urls = _get_public_urls(batch["url"])
            ids = _get_public_urls(batch["id"]).fill_null(public_urls) if "id" in batch else public_urls
            yield batch.with_columns(id=ids, url=public_urls, request_url="url")

    @functools.cached_property
    def _all_rows(self) -> pl.DataFrame:
        schema = dict.fromkeys(("id", "url", "request_url"), pl.String)
        batches = (batch.select(*schema) for batch in self._read_batches())
        return pl.concat([pl.DataFrame(schema=schema), *batches]).with_row_index("row")

    @functools.cached_property
    def rows(self) -> pl.DataFrame:
        """id, url and request_url of each video, from the first `row` that has its id."""
        rows = self._all_rows.drop_nulls("url").unique(["id", "url"], keep="first", maintain_order=True)
        name = self.table.location
        if rows.is_empty():
            raise InputError(f"urls: there are no URLs in {name}. Nothing was changed.")
        if len(repeated_ids := rows.filter(pl.col("id").is_duplicated())["id"].unique(maintain_order=True)):
            raise InputError(
                f"Duplicate ids in {name}, with different URLs: {format_truncated_list(repeated_ids)}. "
                "Map another column with `columns: {urls: {id: HEADER}}`, or `false` to use the URLs as ids."
            )
        return rows

    def read_metadata(self, ids: pl.Series | None = None) -> Iterator[pl.DataFrame]:
        """Yield one row of metadata for each of `ids`, or for every video."""
        rows = self.rows if ids is None else self.rows.filter(pl.col("id").is_in(ids.implode()))
        mask = pl.repeat(False, len(self._all_rows), eager=True).scatter(rows["row"], True)
        offset = 0
        for batch in self._read_batches():
            yield batch.drop("request_url").filter(mask.slice(offset, len(batch)))
            offset += len(batch)

    def format_notes(self) -> list[str]:
        notes = self._open_table.format_notes() if self._open_table else []
        name = files.get_name(self.table.location)
        if missing_count := self._all_rows["url"].null_count():
            notes.append(f"{name}: skipped {format_count(missing_count, 'row[s]')} without a URL.")
        repeated_rows = self._all_rows.drop_nulls("url").filter(~pl.col("id").is_first_distinct())
        if len(repeated_rows):
            repeated_ids = format_truncated_list(repeated_rows["id"].unique().sort())
            notes.append(f"{name}: only the first row is used of the repeated {repeated_ids}.")
        return notes


def is_url_list(location: str) -> bool:
    """Return whether `location` is a text file or a table whose first rows mostly have an http(s) URL."""
    if re.match(r"(?i)https?://", location) or get_suffix(location) in (*VIDEO_EXTENSIONS, "tar", "tfrecord"):
        return False
    if not files.stat(location):
        return False
    try:
        batch = next(UrlList(TableSpec(location)).read_raw_batches(), None)
    except InputError:
        return False
    if batch is None:
        return False
    is_http = batch["url"].drop_nulls().head(_SAMPLE_ROW_COUNT).str.contains(r"(?i)^https?://")
    return 2 * is_http.sum() > len(is_http)
