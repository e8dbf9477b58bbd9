"""Text and CSV files as editors, shells and spreadsheets save them."""

import codecs

import pytest

from manifold import InvalidInput
from manifold.codecs import pair_lists, prompt_tables, text

SAVED_BY = {
    "an editor": "Café\n你好\n".encode(),
    "Notepad": "Café\r\n你好".encode("utf-8-sig"),
    "Notepad, as UTF-16 BE": codecs.BOM_UTF16_BE + "Café\r\n你好".encode("utf-16-be"),
    "PowerShell": "Café\r\n你好\r\n".encode("utf-16"),
    "copy a+b": "Café\r\n".encode("utf-8-sig") + "你好\r\n\x1a".encode("utf-8-sig"),
}


@pytest.mark.parametrize("data", SAVED_BY.values(), ids=SAVED_BY)
def test_an_ordinary_file_reads_the_same_however_it_was_saved(data):
    assert prompt_tables.from_file(data, "prompts.txt").prompts == ["Café", "你好"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("One\rCafé".encode("mac-roman"), "Line 2 is not valid UTF-8"),
        ("One\nTwo".encode("utf-16")[:-1], "Line 2 is not valid UTF-16"),
        ("One".encode("utf-16-le"), "Line 1 .* without a byte-order mark"),
        (b"One\n" + "Two".encode("utf-16-le"), "Line 2 has a NUL"),  # PowerShell's `>>`.
    ],
)
def test_an_encoding_is_never_guessed(data, cause):
    with pytest.raises(InvalidInput, match=f"{cause}.*Save the file as UTF-8"):
        text.decode(data)


@pytest.mark.parametrize(
    "content",
    [
        'source,target,group\na,b,"c, d"\n',
        "sep=;\nSource;Target;Group\na;b;c, d\n;;\n",
        "Pairs, by hand\n\nsource\ttarget\tgroup\na\tb\tc, d\n",
        '"note; or, more, notes";"source";"target";"group"\nx;a;b;c, d\n',
        'source, target, group\na, b, "c, d"\n',
    ],
)
def test_the_header_gives_the_delimiter(content):
    assert list(pair_lists.decode(content.encode())) == [("a", "b", "c, d")]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("code,rating\nr1,0,5\n", "Row 2 has '5' beyond its last column"),
        ('code,rating\nr1,"1\nr2,2\n', "not valid CSV"),
        ("code,rating,Rating\nr1,1,2\n", "two `rating` columns"),
    ],
)
def test_a_sheet_that_could_be_misread_is_refused(content, cause):
    with pytest.raises(InvalidInput, match=cause):
        list(text.csv_records(content, ("code", "rating")))


def test_a_data_frames_group_number_is_the_whole_number():
    data = b'{"source": "a", "target": "b", "group": 7.0}'
    assert list(pair_lists.decode(data)) == [("a", "b", "7")]
