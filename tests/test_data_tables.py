import csv
import gzip
import io
import itertools
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from fedfreq.data.layout import requoted, well_quoted
from fedfreq.data.tables import Columns, read_table
from fedfreq.errors import InputError

CLEAN = "user,item,value\nann,tea,2.5\nann,café,4\nbo,007,-1\n"
ROWS = [("ann", "tea", 2.5), ("ann", "café", 4.0), ("bo", "007", -1.0)]
FRAME = dict(zip(("user", "item", "value"), map(list, zip(*ROWS, strict=True)), strict=True))
NUMBERED = {"user": "1", "item": "2", "value": "3"}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "table"

    def read(content, lenient=False, **columns):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path, Columns(**columns), lenient=lenient)

    return read


def keyed(rows):
    return [(xxhash.xxh3_64_intdigest(user.encode()), *rest) for user, *rest in rows]


def items(table):
    return [table.names[at] for at in table.item]


def rows(table):
    values = [table.value.tolist()] if table.has_values else []
    return list(zip(table.key[table.user].tolist(), items(table), *values, strict=True))


SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "colons": CLEAN.replace(",", "::"),
    "bars": CLEAN.replace(",", "|"),
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "no last line end": CLEAN[:-1],
    "titles": 'Drinks, by item\n"Draft\n\n' + CLEAN,
    "padded title": "Count,,\n,,\n" + CLEAN,
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "blank rows": CLEAN.replace("\n", "\n\n,,\n  \n"),
    "header case": CLEAN.replace("user,item,value", " User ,KEY,Value"),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": CLEAN.replace("tea", '"tea"').replace("user", '"user"').replace("2.5", '"2,5"'),
    "spaced quotes": CLEAN.replace("tea", ' "tea" '),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "one trailing delimiter": CLEAN.replace("2.5", "2.5,"),
    "repeated header": CLEAN.replace("bo", "user,item,value\nbo"),
    "other column": CLEAN.replace("\n", ',"a,\nb"\n').replace('"a,\nb"', "notes", 1),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("lenient", [False, True])
@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them(read, form, lenient):
    table = read(SAVED[form], lenient)
    assert rows(table) == keyed(ROWS)
    assert (table.dropped, table.faults, table.single_item) == (0, (), False)


@pytest.mark.parametrize("form", ["clean", "semicolons", "tabs", "colons", "crlf"])
def test_numbers_mean_no_header(read, form):
    assert rows(read(SAVED[form].split("\n", 1)[1], **NUMBERED)) == keyed(ROWS)


@pytest.mark.parametrize(
    "frame",
    [
        FRAME,
        {name: np.array(column) for name, column in FRAME.items()},
        pa.table(FRAME),
        pa.table(FRAME | {"user": [b"ann", b"ann", b"bo"]}),
        pa.table(FRAME | {"item": pa.array(FRAME["item"], pa.string_view()).dictionary_encode()}),
        pd.DataFrame(FRAME),
        pd.DataFrame(FRAME).astype("category"),
        pd.DataFrame(FRAME).astype(object),
        pd.DataFrame(FRAME).set_index("user"),
    ],
)
def test_frames(frame):
    assert rows(read_table(frame)) == keyed(ROWS)


def test_parquet(read):
    file = io.BytesIO()
    pq.write_table(pa.table(FRAME | {"extra": [[1], [], None]}), file, row_group_size=2)
    assert rows(read(file.getvalue())) == keyed(ROWS)
    with pytest.raises(InputError, match="cannot read"):
        read(b"PAR1 broken PAR1")


def test_odd_items_are_ordinary(read):
    odd = ["NA", "null", "nan", "007", "7", "1e3", "1000", "東京", "item", '5" disk', '"open', "#1"]
    table = read("\n".join(["item", *odd]))
    assert items(table) == odd
    assert table.names == tuple(sorted(odd))
    assert table.single_item


text = st.text('ab ,;:|"\té', min_size=1, max_size=6).map(str.strip).filter(bool)


@given(st.lists(st.tuples(text, text), min_size=1, max_size=8), st.sampled_from(",;\t|"))
def test_reads_back_what_the_csv_module_writes(read, pairs, delimiter):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([("user", "item"), *pairs])
    assert rows(read(file.getvalue())) == keyed(pairs)


def test_a_stray_quote_among_many_quoted_cells(read):
    quoted = '"u","a,""b"""\n' * 5000
    table = read(f'user,item\n{quoted}v,"c\n{quoted}')
    assert (table.names, np.bincount(table.item).tolist()) == (('"c', 'a,"b"'), [1, 10_000])


def test_codes_ignore_the_order_of_rows_and_other_users(read):
    forward = read("user,item\na,x\nb,y\nc,z\n")
    backward = read("user,item\nc,z\nb,y\na,x\n")
    assert (forward.names, forward.key.tolist()) == (backward.names, backward.key.tolist())
    assert read("user,item\nb,w\n").key[0] == forward.key[forward.user[1]]


@pytest.mark.parametrize(
    ("delimiter", "cell", "number"),
    [
        (",", "1.234", 1.234),
        (",", '"1,234.5"', 1234.5),
        (",", '"1,234,567"', 1234567),
        (",", "\N{MINUS SIGN}3e2", -300),
        (";", "1,234", 1.234),
        (";", "1.234,5", 1234.5),
        (";", "1 234,5", 1234.5),
        (";", "0.125", 0.125),
        ("\t", "0,125", 0.125),
        (",", "n/a", np.nan),
        (",", "", np.nan),
    ],
)
def test_spellings_of_numbers(read, delimiter, cell, number):
    np.testing.assert_equal(read(f"item{delimiter}value\na{delimiter}{cell}\n").value, [number])


def test_counts(read):
    table = read("item;count\na;1.200\nb;0\nc;3\n")
    assert (table.names, items(table)) == (("a", "b", "c"), ["a", "c"])
    assert table.count.tolist() == [1200, 3]
    assert read("user,item,count\nu,a,3\n", value="count").value.tolist() == [3]


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        ("", {}, "empty"),
        ("user,item\n", {}, "no rows"),
        ("userId,item\n1,a\n", {}, "'userId'.*--user"),
        (",item\n1,a\n", {}, "--user"),
        ("1,a\n", {"item": "2"}, "--user"),
        ("user,thing\n1,a\n", {}, "--item"),
        ("the\nkey\nword\n", {}, "--item"),
        ("user,item\n1,a\n", {"value": "rating"}, "no column 'rating' for --value"),
        ("user,item,key\n1,a,b\n", {}, "could each be the item"),
        ("user,item\n1,a\n", {"user": "1", "item": "2"}, "has a header"),
        ("user,item\n1,a\n", {"user": "1", "item": "item"}, "all columns by name"),
        ("1,a;b\n", {"user": "1", "item": "2"}, "--delimiter"),
        ("Title\n1,a\n", {"user": "1", "item": "2"}, "'Title', has no column 2"),
        ("user,item,count\n1,a,2\n", {}, "--count none"),
        ("item,count\na,-1\n", {}, "row 2: the count '-1'"),
        ("item,count\na,1.5\n", {}, "whole number"),
        ("item,count\na,1e30\n", {}, "whole number"),
        ("item,count\na,1\nb,2\nTotal,3\n", {}, "row 4.*sum of the rows"),
        ("Title\n\nuser,item\n1,a\n\n2\n", {}, "row 6: the number of cells"),
        ("user,item,value\n1,a,2,5\n2,b,3,5\n", {}, "row 2 and 1 more: the number of cells"),
        ("user,item\n,a\n", {}, "row 2: the user is blank"),
        ('user,item\n1,"a\n2,b\n3,c"\n', {}, "stray quotes"),
        ("item,value\na,high\n", {}, "'high' is not a number"),
        ('item,value\na,"1,500"\n', {}, "thousands mark"),
        ("item;value\na;1.500\nb;2,5\n", {}, "row 2.*thousands mark"),
        (b"item\ncaf\x81\n", {}, "line 2 is not text in the encoding CP1252"),
        (gzip.compress(CLEAN.encode())[:-9], {}, "cannot read"),
        ("user,item,site\n1,a,x\n1,b,y\n", {"node_column": "site"}, "only one"),
    ],
)
def test_errors_name_the_cause(read, content, columns, message):
    with pytest.raises(InputError, match=message) as error:
        read(content, **columns)
    assert "\n" not in str(error.value)


def test_rows_are_users_only_when_no_column_is_left_over(read):
    assert read("item,site\na,x\n", node_column="site").single_item
    assert read("item,value\na,1\n", value="none").single_item
    assert len(read("user,item\n1,a\n1,b\n", user="none").key) == 2


def test_a_path_is_no_pattern(tmp_path):
    (tmp_path / "a1.csv").write_text("item\nwrong\n")
    (tmp_path / "a[1].csv").write_text("item\nright\n")
    assert read_table(tmp_path / "a[1].csv").names == ("right",)
    with pytest.raises(InputError, match="cannot read"):
        read_table(tmp_path / "*.csv")


ODD_ROWS = [b"odd,x,high", b'odd,x,"1,5"', b'odd,"x,1', b"odd,x,1,2,3", b"odd", b"odd,,1", b",x,1"]
ODD_ROWS += [b"odd,\xff,1", b"odd,a\rb,1", b"odd;item;user", b"odd,%s,1" % (b"x" * 3_000_000)]


@pytest.mark.parametrize("headed", [True, False])
@pytest.mark.parametrize("odd", ODD_ROWS, ids=lambda odd: odd[:12])
def test_one_row_neither_stops_a_node_nor_changes_other_rows(read, odd, headed):
    header, body = CLEAN.replace("2.5", "2.500").encode().split(b"\n", 1)
    content = (header + b"\n") * headed + odd + b"\n" + body
    table = read(content, True, **({} if headed else NUMBERED | {"delimiter": ","}))
    assert rows(table)[-3:] == keyed(ROWS)
    assert len(table) + table.dropped == 4


@given(st.binary(max_size=12) | st.text('a1,;"\r\n\0 ', max_size=12).map(str.encode))
def test_no_bytes_stop_a_node(read, odd):
    assert rows(read(CLEAN.encode().replace(b"bo", odd + b"\nbo"), True))[-1] == keyed(ROWS)[-1]


def test_a_gap_in_a_frame_does_not_change_other_rows():
    frame = pd.DataFrame({"user": [1, 2, None, 4], "item": [7, 8, 9, None]})
    table = read_table(frame.assign(value=[True, False, None, True]), lenient=True)
    assert rows(table) == keyed([("1", "7", 1), ("2", "8", 0)])
    assert table.dropped == 2
    mixed = read_table({"user": [1, "b"], "item": [7.0, "x"], "value": [2, "?!"]}, lenient=True)
    assert rows(mixed)[0] == keyed([("1", "7", 2)])[0]


def test_an_empty_node_still_reads(read):
    assert len(read("user,item,value\n", True)) == 0
    assert len(read("", True, delimiter="::", **NUMBERED)) == 0
    assert read_table({"user": [], "item": [], "value": []}, lenient=True).has_values


def test_a_node_never_guesses_a_layout_from_data(read):
    with pytest.raises(InputError, match="--delimiter"):
        read("1,a,2\n", True, **NUMBERED)


def test_imports_stay_light(tmp_path):
    (tmp_path / "t.csv").write_text(CLEAN, "utf-8")
    script = (
        "import sys; from fedfreq.data import check, tables\n"
        "assert 'pyarrow' not in sys.modules\n"
        "tables.read_table('t.csv')\n"
        "assert 'pandas' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 0


def test_the_quick_check_of_quotes_agrees_with_mending_them():
    for size in range(8):
        for text in map(bytes, itertools.product(b'",\na', repeat=size)):
            assert well_quoted(text, b",") == (requoted(text, b",") == text), text
