import polars as pl
import pytest

from pipeline.errors import InputError
from pipeline.readers.tables.table_spec import TableSpec
from pipeline.readers.urls.url_list import UrlList, get_public_url, is_url_list

FIRST, SECOND = "https://example.org/a,1.mp4", "https://example.org/watch?v=b#t=3"


def open_list(directory, text, encoding="utf-8", **column_map):
    (directory / "list.csv").write_text(text, encoding, newline="")
    return UrlList(TableSpec(str(directory / "list.csv"), column_map))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (f"{FIRST}\n{SECOND}", "utf-8"),
        (f"# from Ann, in May\r\n\r\n  {FIRST}  # the best\r\n#{FIRST}x\r\n{SECOND}\r\n{FIRST}\r\n", "utf-16"),
        (f"URL\n{FIRST}\n{SECOND}\n", "utf-8-sig"),
        (f'url,,\n"{FIRST}",,\n,,\n{SECOND},,\n', "utf-8"),
        (f"Title;Link\nA;{FIRST}\nB;{SECOND}\nC;\n", "utf-8"),
        (f"video\tnotes\n{FIRST}\tx\n{SECOND}\ty\n", "utf-8"),
    ],
)
def test_a_list_without_ids_is_named_by_its_urls(tmp_path, text, encoding):
    url_list = open_list(tmp_path, text, encoding)
    assert url_list.rows.select("id", "request_url").rows() == [(FIRST, FIRST), (SECOND, SECOND)]
    assert is_url_list(url_list.table.location)


def test_columns_map_a_table_and_the_first_row_of_an_id_counts(tmp_path):
    text = f'ref,address,name\na,"{FIRST}",A cat\n,{SECOND},A dog\na,"{FIRST}",Again\n'
    url_list = open_list(tmp_path, text, id=["ref"], url=["address"], title=["name"])
    assert pl.concat(url_list.read_metadata()).select("id", "title").rows() == [("a", "A cat"), (SECOND, "A dog")]
    assert "repeated 'a'" in url_list.format_notes()[-1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing yet\n", "no URLs"),
        ("id,title\na,A cat\n", "needs a header with url"),
        (f"a\t{FIRST}\nb\t{SECOND}\n", "needs a header with url"),
        (f"id\turl\na\t{FIRST}\na\t{SECOND}\n", "different URLs: 'a'"),
    ],
)
def test_an_invalid_list_is_rejected(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        open_list(tmp_path, text).rows.height  # noqa: B018


def test_a_secret_that_may_select_the_video_still_distinguishes_urls():
    first, second = (get_public_url(f"https://example.org/get?token={token}") for token in ("abc", "xyz"))
    assert first != second and "token" not in first
