import numpy as np
import pytest

from fedfreq.data.check import describe
from fedfreq.data.cleaning import Cleaning, to_users
from fedfreq.data.domains import read_domain
from fedfreq.data.tables import Columns, read_table
from fedfreq.domain import Domain
from fedfreq.errors import InputError

LABS = Domain.of(["b", "a"], [(0, 10), (100, 200)])
MESSY = "user,item,value\n1,a,150\n1,b,2\n1,b,3\n1,b,\n2,a,900\n3,x,1\n3,x,2\n3,y,\n4,a,inf\n"


@pytest.fixture
def save(tmp_path):
    def save(name, text):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return save


def test_cleaning(save):
    table = read_table(save("t.csv", MESSY))
    users, cleaning = to_users(table, LABS)
    users = users.take(table.user[[0, 4, 5, 8]])
    assert users.sizes.tolist() == [2, 1, 0, 1]
    assert users.item.tolist() == [0, 1, 1, 1]
    assert users.value.tolist() == [-0.5, 0, 1, 0]
    assert users.clipped.tolist() == [False, False, True, False]
    assert users.missing.tolist() == [False, False, False, True]
    assert users.outside.tolist() == [0, 0, 2, 0]
    assert cleaning == Cleaning(rows=9, outside=3, missing=2, repeated=2, clipped=1)


def test_a_domain_without_values_ignores_them(save):
    users, cleaning = to_users(read_table(save("t.csv", MESSY)), Domain.of("ab"))
    assert (users.value, len(users.item), cleaning.missing, cleaning.repeated) == (None, 4, 0, 2)


def test_extreme_values_stay_finite_and_limits_are_not_clipped():
    values = [1.7e308, 1.7e308, *[10.0] * 7]
    table = read_table({"user": [1, 1, *[2] * 7], "item": ["b"] * 9, "value": values})
    users, cleaning = to_users(table, LABS)
    np.testing.assert_allclose(users.value, 1)
    assert cleaning.clipped == 1


def test_an_empty_table_has_no_users(save):
    users, _ = to_users(read_table(save("t.csv", "user,item,value\n"), lenient=True), LABS)
    assert (len(users), users.start.tolist(), len(users.value)) == (0, [0], 0)


def test_a_list_of_items(save):
    domain = read_domain(save("d.txt", '\ufeffNA\r\n\r\n 007 \r\na, "b"\r\n'), (0, 1))
    assert domain.items == ("NA", "007", 'a, "b"')
    assert domain.ranges.tolist() == [[0, 1]] * 3


def test_a_table_of_ranges(save):
    path = save("d.csv", "Labs\nItem;Unit;Low;High\ncreatinine;mg;0,1;15\nother;;;\n")
    domain = read_domain(path, (0, 5))
    assert domain.items == ("creatinine", "other")
    assert domain.ranges.tolist() == [[0.1, 15], [0, 5]]
    assert not read_domain(save("e.csv", "item,label\nE11,diabetes\n")).has_values


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("d.txt", "\n", "not 0"),
        ("d.txt", "a\nb\na\n", "'a' twice"),
        ("d.csv", "a\nb\n", "needs a header"),
        ("d.csv", "item,low\na,1\n", "both low and high"),
        ("d.csv", "item,low,high\na,1,2\nb,,\n", "'b' has no range.*--value-range"),
        ("d.csv", "item,low,high\na,2,1\n", "low below its high"),
        ("d.csv", "item,low,high\na,x,1\n", "not a number"),
    ],
)
def test_bad_domains(save, name, text, message):
    with pytest.raises(InputError, match=message):
        read_domain(save(name, text))


def test_check_tells_how_a_file_is_read(save):
    text = describe(save("t.csv", MESSY + "5\n"), Columns(), LABS)
    for fact in [
        "separated by ','",
        "would stop: row 11",
        "Users: 4",
        "largest 2",
        "6 of 9 rows (66.7%)",
        "'x' (2), 'y' (1)",
        "unreadable: 1",
        "without a value: 2",
        "range: 1",
    ]:
        assert fact in text


def test_check_without_a_domain_or_a_header(save):
    text = describe(save("t.dat", "a::3\nb::4\n"), Columns(item="1", count="2"))
    assert "Users: 7" in text
    assert "A node would refuse" in text
    assert "Users: 0" in describe(save("t.csv", "user,item\n"), Columns(), LABS)


@pytest.mark.parametrize("listed", ["caf\u00e9", "cafe\u0301"])
def test_an_accent_matches_however_it_was_saved(listed):
    rows = {"user": [1, 1, 2, 3], "item": ["caf\u00e9", "cafe\u0301", "cafe\u0301", "cafe"]}
    users, cleaning = to_users(read_table(rows), Domain.of(["tea", listed]))
    assert (users.item.tolist(), cleaning.repeated, cleaning.outside) == ([1, 1], 1, 1)
