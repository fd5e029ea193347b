"""Each ordinary form of a table or a list reads like a clean CSV file."""

import bz2
import gzip
import json
import lzma
import zipfile
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import numpy as np
import openpyxl
import pandas
import pyarrow
import pytest
from fleets import DeployedGrid
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from fedfreq.data.check import describe
from fedfreq.data.cleaning import to_users
from fedfreq.data.domains import read_domain
from fedfreq.data.matching import Matcher
from fedfreq.data.tables import Columns, read_table
from fedfreq.domain import Domain
from fedfreq.errors import InputError
from fedfreq.spelling import fingerprints
from fedfreq_simulations import run
from fedfreq_strategies import FedFreq

EXACT = {"epsilon": "inf", "aggregation": "plain", "nodes": 3}
ROWS = pandas.DataFrame(
    {"user": [1, 2, 3, 4], "item": ["café", "tea", "café", "€ 007"], "value": [1.234, 2, 3, 4.5]}
)
LIST = pandas.DataFrame({"item": ["café", "tea", "€ 007"], "low": [0, 0, 1], "high": [5, 6, 7.5]})


def zipped(frame, path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("export/Data.CSV", frame.to_csv(index=False))
        archive.writestr("__MACOSX/export/._Data.CSV", b"\0")


def workbook(frame, path):
    with pandas.ExcelWriter(path) as book:
        pandas.DataFrame({"Notes": ["Exported in May"]}).to_excel(book, sheet_name="About")
        frame.to_excel(book, sheet_name="Rows", index=False, startrow=2, startcol=1)


def parts(frame, path):
    path.mkdir()
    frame[:1].to_parquet(path / "part-0.parquet", index=False)
    frame[1:].to_parquet(path / "part-1.parquet", index=False)
    (path / "_SUCCESS").touch()


def packed(compress):
    return lambda frame, path: path.write_bytes(compress(frame.to_csv(index=False).encode()))


FORMS = {
    "a.xlsx": workbook,
    "unicode.txt": lambda frame, path: frame.to_csv(path, sep="\t", index=False, encoding="utf-16"),
    "tabs.txt": lambda frame, path: frame.to_csv(path, sep="\t", index=False),
    "ansi.csv": lambda frame, path: frame.to_csv(path, index=False, encoding="cp1252"),
    "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "a.jsonl.gz": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "a.zip": zipped,
    "a.csv.gz": packed(gzip.compress),
    "a.csv.bz2": packed(bz2.compress),
    "a.csv.xz": packed(lzma.compress),
    "a.csv.zst": packed(lambda data: pyarrow.compress(data, "zstd", asbytes=True)),
    "a.parquet": lambda frame, path: frame.to_parquet(path),
    "parts": parts,
    "hive": lambda frame, path: frame.to_parquet(path, partition_cols=["item"]),
}


def rows(table):
    return sorted(
        zip(table.key[table.user], np.array(table.names)[table.item], table.value, strict=True)
    )


@pytest.mark.parametrize("name", FORMS)
def test_each_form_reads_as_data_and_as_a_list(tmp_path, name):
    FORMS[name](ROWS, tmp_path / name)
    assert rows(read_table(tmp_path / name)) == rows(read_table(ROWS))
    FORMS[name](LIST, tmp_path / f"list-{name}")
    domain = read_domain(tmp_path / f"list-{name}")
    assert dict(zip(domain.items, domain.ranges.tolist(), strict=True)) == {
        item: [low, high] for item, low, high in LIST.itertuples(index=False)
    }


@pytest.mark.parametrize("name", ["a.xlsx", "a.zip", "a.csv.zst", "a.csv.xz", "a.csv.bz2"])
def test_a_file_that_is_cut_short_gets_one_line(tmp_path, name):
    FORMS[name](ROWS, path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match=r"^cannot read [^\n]*$"):
        read_table(path)


def test_two_tables_in_one_file_are_not_chosen_between(tmp_path):
    with (
        pandas.ExcelWriter(tmp_path / "a.xlsx") as book,
        zipfile.ZipFile(tmp_path / "a.zip", "w") as both,
    ):
        for name in ("May", "June"):
            ROWS.to_excel(book, sheet_name=name)
            both.writestr(f"{name}.csv", ROWS.to_csv())
    for name, words in (("a.xlsx", "could each be the table"), ("a.zip", "holds 2 files")):
        with pytest.raises(InputError, match=words):
            read_table(tmp_path / name)


def test_another_script_is_not_taken_for_western_text(tmp_path):
    words = ["привет", "здравствуйте", "спасибо большое", "погода сегодня"] * 5
    (path := tmp_path / "a.csv").write_text("item\n" + "\n".join(words), "cp1251")
    with pytest.raises(InputError, match="--encoding"):
        read_table(path)
    assert set(read_table(path, Columns(encoding="cp1251")).names) == set(words)
    with pytest.raises(InputError, match="no text encoding called 'gzip'"):
        read_table(path, Columns(encoding="gzip"))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize("words", [["été", "élève"], ["Größe", "“a” …"], ["a"] * 999 + ["café"]])
def test_western_text_reads_however_many_its_accents(tmp_path, words, encoding):
    lines = (f"{user},{words[user % len(words)]}\r\n" for user in range(1000))
    (path := tmp_path / "a.csv").write_bytes(f"user,item\r\n{''.join(lines)}".encode(encoding))
    assert set(read_table(path).names) == set(words)


def test_one_damaged_cell_does_not_make_a_utf8_file_western(tmp_path):
    (path := tmp_path / "a.csv").write_bytes("item\ncafé\n".encode() + b"th\xe9\n")
    with pytest.raises(InputError, match="line 3 is not text in the encoding UTF-8"):
        read_table(path)


def test_a_node_takes_its_encoding_from_its_config_and_guesses_nothing(tmp_path):
    FORMS["ansi.csv"](ROWS, path := tmp_path / "a.csv")
    assert "café" not in read_table(path, lenient=True).names
    assert "encoding in a node's config" in describe(path, Columns())
    allowed = {"data": str(path), "encoding": "cp1252", "allow-noiseless": True}
    configs = [allowed | {"ledger": str(tmp_path / f"{n}.sqlite")} for n in range(3)]
    result = FedFreq(["café"], epsilon="inf", nodes=3).start(DeployedGrid(configs))
    assert result.table()["count"].to_pylist() == [6]


def test_one_json_line_decides_nothing_about_the_others(tmp_path):
    lines = [{"user": 2**60 + 1, "item": 7}, {"user": 0.5, "item": "2024-01-01T10:00"}, [1]]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, lines)) + '\n{"user\n')
    table = read_table(path, lenient=True)
    assert (table.names, table.dropped) == (("2024-01-01T10:00", "7"), 2)
    assert read_table({"user": [str(2**60 + 1)], "item": ["x"]}).key[0] in table.key
    with pytest.raises(InputError, match="line 3 is not a JSON object"):
        read_table(path)


TYPED = {
    "float64": (pandas.Series([3.5, 4.0, 1e-7]), ["3.5", "4", "1e-07"]),
    "float32": (pandas.Series([0.1, 4, 2.7], dtype="float32"), ["0.1", "4", "2.7"]),
    "decimal": (
        pandas.Series([Decimal("2.5"), Decimal("10.25"), Decimal("70")]),
        ["2.5", "10.25", "70"],
    ),
    "boolean": (pandas.Series([True, False]), ["true", "false"]),
    "nullable": (pandas.Series([7, 8], dtype="Int64"), ["7", "8"]),
    "date": (pandas.Series([date(2024, 1, 31)]), ["2024-01-31"]),
    "midnight": (
        pandas.Series([datetime(2024, 1, 31), datetime(2024, 2, 1, 9, 30)]),
        ["2024-01-31", "2024-02-01 09:30:00"],
    ),
    "zoned": (pandas.Series([datetime(2024, 1, 31, tzinfo=UTC)]), ["2024-01-31 00:00:00+00:00"]),
    "period": (
        pandas.Series(pandas.period_range("2024-01", periods=2, freq="M")),
        ["2024-01", "2024-02"],
    ),
    "category": (pandas.Series([0.1, 4], dtype="float32").astype("category"), ["0.1", "4"]),
    "duration": (pandas.Series([timedelta(seconds=90)]), ["0 days 00:01:30"]),
}


@pytest.mark.parametrize("kind", TYPED)
def test_a_typed_item_is_the_same_from_every_source(tmp_path, kind):
    column, texts = TYPED[kind]
    for entries in (column, column.tolist(), column.to_numpy()):
        assert Domain.of(entries).items == tuple(texts)
    (frame := pandas.DataFrame({"item": column})).to_parquet(tmp_path / "a.parquet")
    for source in (frame, tmp_path / "a.parquet", {"item": column.tolist()}):
        assert read_table(source).names == tuple(sorted(texts))
    frame.to_csv(tmp_path / "a.csv", index=False)
    assert to_users(read_table(tmp_path / "a.csv"), Domain.of(column))[1].outside == 0


def test_periods_in_parquet_read_where_pandas_has_not_been_imported(tmp_path):
    import subprocess
    import sys

    pandas.DataFrame({"item": TYPED["period"][0]}).to_parquet(path := tmp_path / "a.parquet")
    program = f"from fedfreq.data.tables import read_table; print(*read_table({str(path)!r}).names)"
    assert subprocess.check_output([sys.executable, "-c", program]).split() == [
        b"2024-01",
        b"2024-02",
    ]


def test_a_duration_as_a_value_is_in_seconds(tmp_path):
    spans = [timedelta(seconds=1.5), timedelta(days=2, minutes=1), timedelta(seconds=-3)]
    frame = pandas.DataFrame({"item": list("abc"), "value": spans})
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.astype({"value": "timedelta64[ms]"}).to_parquet(tmp_path / "a.parquet")
    for source in (frame, {"item": list("abc"), "value": spans}, *tmp_path.iterdir()):
        assert read_table(source).value.tolist() == [1.5, 172_860, -3]


def test_a_date_that_python_cannot_hold_does_not_stop_a_node(tmp_path):
    days = pyarrow.array([19_753, 2**31 - 1], pyarrow.int32()).cast(pyarrow.date32())
    parquet.write_table(pyarrow.table({"item": days}), tmp_path / "a.parquet")
    assert read_table(tmp_path / "a.parquet", lenient=True).names == ("2024-01-31",)


def test_a_gap_in_one_part_leaves_the_other_parts_ids_whole(tmp_path):
    pandas.DataFrame({"user": [2**60 + 1, 7], "item": "a"}).to_parquet(tmp_path / "0.parquet")
    pandas.DataFrame({"user": [7, None], "item": "a"}).to_parquet(tmp_path / "1.parquet")
    alone = read_table({"user": [str(2**60 + 1), "7"], "item": ["a", "a"]})
    assert read_table(tmp_path, lenient=True).key.tolist() == alone.key.tolist()


def test_an_item_matches_by_its_folded_form_only_where_that_names_one():
    listed = ["Flu", "7", "caf\u00e9", "\u2764\ufe0f", "us", "US", "STRASSE", "3.1"]
    cells = ["FLU", "7.00", "CAFE\u0301", "\u2764", "Us", "US", "straße", "3.10", "cafe", "07"]
    found, loosely = Matcher(listed).match(cells)
    assert found.tolist() == [0, 1, 2, 3, -1, 5, 6, -1, -1, -1]
    assert loosely.sum() == 5


@pytest.mark.parametrize("listed", [str, Decimal])
@pytest.mark.parametrize("held", [str, Decimal, float])
def test_decimals_of_a_fixed_length_match_in_every_form(listed, held):
    prices = ["2.50", "10.25", "70.00"]
    table = read_table({"item": list(map(held, prices))})
    assert to_users(table, Domain.of(map(listed, prices)))[0].item.tolist() == [0, 1, 2]


def test_the_last_zero_of_a_version_is_not_padding():
    assert Matcher(["3.9", "3.10"]).match(["3.1"])[0].tolist() == [-1]


def test_a_table_is_not_taken_for_a_list_of_its_rows():
    frame = pandas.DataFrame({"item": ["a", "b"], "low": 0, "high": 9})
    assert Domain.of(frame[["item"]]).items == ("a", "b")
    with pytest.raises(InputError, match="one column"):
        Domain.of(frame)


@pytest.mark.parametrize(("name", "words"), [("t.parquet", "Parquet"), ("t.json", "each line")])
def test_a_file_that_is_not_text_is_not_blamed_on_its_encoding(tmp_path, name, words):
    frame = pandas.DataFrame({"item": ["a", "b"]})
    content = (
        frame.to_json(orient="records").encode() if name == "t.json" else frame.to_parquet()[:-20]
    )
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=words):
        read_table(tmp_path / name)


TWINS = ["customer-1109", "&/(Q4~R)"]  # they have the same 64-bit hash


def test_an_id_chosen_for_its_hash_does_not_join_another_user():
    assert len(set(fingerprints(TWINS))) == 1
    rows = {"user": [*TWINS, TWINS[0], "third"], "item": ["x", "y", "z", "x"]}
    users, _ = to_users(read_table(rows, lenient=True), Domain.of("xyz"))
    held = [users.item[users.owner == user].tolist() for user in range(len(users))]
    assert sorted(held) == [[0], [0, 2], [1]]


def test_listed_items_with_the_same_hash_stay_apart():
    assert Matcher(["a", *TWINS]).match([*TWINS, "a"])[0].tolist() == [1, 2, 0]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(*[st.lists(st.text("aAe\u00e9\u03017.0\ufe0f", min_size=1, max_size=4), unique=True)] * 2)
def test_a_match_depends_on_no_other_row(listed, cells):
    together = Matcher(listed).match(cells)[0].tolist()
    assert together == [Matcher(listed).match([cell])[0][0] for cell in cells]
    assert Matcher(listed).match(listed)[0].tolist() == list(range(len(listed)))


def test_a_simulation_says_what_matched_loosely_and_what_did_not():
    result = run({"item": ["4.0", "3.5", "Tea", "cofee"]}, domain=[3.5, 4.0, "tea"], **EXACT)
    assert result.table()["count"].to_pylist() == [1, 1, 1]
    assert "2 matched although spelled otherwise" in str(result)
    assert "'cofee' (1)" in str(result)


def test_one_person_has_one_id_and_a_missing_id_is_nobodys():
    ids = ["1", "1.0", "Jos\u00e9", "Jose\u0301", "1.5", "Na", "NA", "null", "<NA>"]
    table = read_table({"user": ids, "item": ["a"] * 9}, lenient=True)
    assert (len(table.key), table.dropped) == (4, 3)
    with pytest.raises(InputError, match="the user 'NA' is blank"):
        read_table({"user": ids, "item": ["a"] * 9})


@pytest.mark.parametrize("protocol", ["privkv", "pckv"])
def test_a_local_protocol_blames_the_list_when_no_row_is_in_it(protocol):
    frame = {"item": ["x"] * 6000, "value": np.ones(6000)}
    result = run(frame, domain=list("abc"), protocol=protocol, value_range=(0, 1), nodes=4, seed=0)
    assert "outside the domain" in result.info["warnings"][0]
    assert not any("noise" in warning for warning in result.info["warnings"])


@pytest.mark.parametrize(
    "name",
    ["data", "domain", "item", "protocol", "estimator", "epsilon", "by", "set", "x" * 9000],
    ids=lambda name: name[:9],
)
def test_no_error_prints_a_long_argument_whole(name):
    options = {"data": ROWS, "value": "none", "groups": "a,b" * (name == "by"), **EXACT}
    with pytest.raises(InputError) as error:
        run(**options | {name: "x" * 9000})
    assert len(str(error.value)) < 500


@pytest.mark.parametrize(("number", "shown"), [(-1e15, "yyyy-mm-dd"), (1e11, "[h]:mm:ss")])
def test_a_workbooks_impossible_date_costs_a_node_only_its_row(tmp_path, number, shown):
    book = openpyxl.Workbook()
    book.create_sheet("Empty")
    for row in (
        [],
        [None, "user", "item"],
        [None, "a", "x"],
        [None, "b", number],
        [None, "c", "y"],
    ):
        book.active.append(row)
    book.active["C4"].number_format = shown
    book.save(path := tmp_path / "a.xlsx")
    table = read_table(path, lenient=True)
    assert (table.names, table.dropped) == (("x", "y"), 1)
    with pytest.raises(InputError, match="row 4 has a date"):
        read_table(path)
