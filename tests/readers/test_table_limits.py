"""The limits on a table's size, and the batches that keep memory bounded within them."""

import gzip
import json
import tracemalloc

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import InputError
from pipeline.readers.concepts import read_concepts
from pipeline.readers.tables import table_io
from pipeline.readers.tables.limits import MAX_BATCH_BYTES, MAX_ROW_CHARACTERS

MEGABYTE = b"x" * 1_000_000


def write_repeated(path, head, chunk, count):
    """Write `head` and `count` copies of `chunk`. A gzip file has one member for each, which is quick to build."""
    encode = gzip.compress if path.suffix == ".gz" else bytes
    path.write_bytes(encode(head) + encode(chunk) * count)
    return str(path)


@pytest.mark.parametrize(
    ("name", "head", "chunk", "count", "message"),
    [
        ("t.csv.gz", b"id,title\n", b"a," + MEGABYTE + b"\n", 3000, "limit for compressed tables: it expands"),
        ("t.csv.gz", b"id,title\n", b"a,b\n" * 250_000, 100, "limit for compressed tables: it has over"),
        ("t.csv.gz", b"id,title\na,", MEGABYTE, 20, "line 2 is too long"),
        ("t.csv.gz", b"id,title\na,", b'"' + MEGABYTE + b'\n",', 20, "line 2: .* row is too long"),
        ("t.jsonl.gz", b'{"id": "', MEGABYTE, 20, "line 1 is too long"),
        ("t.json.gz", b'[{"id": "', MEGABYTE, 20, "item 1 .* too long"),
        ("t.jsonl", b'{"id": ' + b"[" * 500_000, b"]", 500_000, "nested too deeply"),
        ("t.csv", b"id,title\n", b"x", 5000, "the id .* is too long"),
        ("t.csv", b"id", b",x", 20_000, "too many columns"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_table_beyond_a_limit_is_refused_in_bounded_memory(tmp_path, name, head, chunk, count, message):
    location = write_repeated(tmp_path / name, head, chunk, count)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=f"{name}.*{message}"):
            table_io.read_table(location, ["id"], ["title"])
        assert tracemalloc.get_traced_memory()[1] < 8 * MAX_ROW_CHARACTERS
    finally:
        tracemalloc.stop()


def test_dictionary_encoded_parquet_beyond_the_limit_is_refused(tmp_path):
    titles = pa.DictionaryArray.from_arrays([0] * 5000, [MEGABYTE.decode()])
    table = pa.table({"id": list(map(str, range(5000))), "title": titles})
    for store_schema in (True, False):
        pq.write_table(table, tmp_path / "t.parquet", store_schema=store_schema)
        with pytest.raises(InputError, match="t.parquet exceeds the limit for compressed tables"):
            table_io.read_table(str(tmp_path / "t.parquet"), ["id"], ["title"])


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl", "t.json", "t.parquet"])
def test_long_rows_are_read_in_batches_of_bounded_size(tmp_path, name):
    rows = pl.DataFrame({"id": list(map(str, range(400)))}).with_columns(title=pl.col("id").str.pad_end(100_000, "x"))
    if name == "t.json":
        (tmp_path / name).write_text(json.dumps(rows.to_dicts()))  # one line, which is longer than a row may be
    else:
        table_io.write_table(str(tmp_path / name), [rows])
    batches = list(table_io.open_table(str(tmp_path / name), ["id", "title"]).read_batches())
    assert pl.concat(batches).equals(rows)
    assert max(batch["title"].str.len_bytes().sum() for batch in batches) < 2 * MAX_BATCH_BYTES


def test_a_concepts_file_is_refused_before_it_is_fully_read(tmp_path):
    with pytest.raises(InputError, match="c.txt.gz: the limits are"):
        read_concepts(write_repeated(tmp_path / "c.txt.gz", b"", MEGABYTE + b"\n", 25))
    with pytest.raises(InputError, match="c.csv.gz: the limit is .* for all concepts"):
        read_concepts(write_repeated(tmp_path / "c.csv.gz", b"concept,synonyms\n", b"a," + MEGABYTE + b"\n", 25))
