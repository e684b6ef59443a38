"""Tables as people save them: their texts and targets, or the cause that they cannot be read."""

import csv
import io
import json
import unicodedata

import pytest

from anydnn import InputError
from anydnn.train.tasks.table_labels import Kind, Labelling
from anydnn.train.tasks.tables import Columns, Table

TEXTS = ['Good, "very" good; yes', "two\nlines, 'a', 'b'", "caf\u00e9\tbar", "so; so; so", "No."]
ROWS = list(zip(TEXTS, ["pos", "neg", "pos", "neg", "neg"], strict=True))
HEAD = "text", "label"


def sheet(rows, delimiter=",", lineterminator="\n", **dialect):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator=lineterminator, **dialect).writerows(rows)
    return file.getvalue()


def column(*cells, delimiter=","):
    return sheet([HEAD, *((f"row {n}", cell) for n, cell in enumerate(cells))], delimiter)


@pytest.fixture
def read(tmp_path):
    def call(contents, name="a.csv", kind=None, **columns):
        path = tmp_path / name
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        labelling = Labelling.of(table := Table(path, Columns(**columns), Columns()), kind)
        targets = labelling.targets(table).tolist()
        return [row.text for row in table], labelling.kind, list(labelling.names), targets

    return call


CLEAN = sheet([HEAD, *ROWS])
SAVED = {
    "clean": CLEAN,
    "semicolons": sheet([HEAD, *ROWS], ";"),
    "unicode text": sheet([HEAD, *ROWS], "\t", "\r\n").encode("utf-16"),
    "mark": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "all quoted": sheet([HEAD, *ROWS], ";", quoting=csv.QUOTE_ALL),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "decomposed": unicodedata.normalize("NFD", CLEAN),
    "empty rows": sheet([(), ("", ""), HEAD, *ROWS[:2], (" ",), ("", ""), *ROWS[2:], ("", "")]),
    "empty columns": sheet([("", text, "", label, "") for text, label in [HEAD, *ROWS]], ";"),
    "title": sheet([("Reviews, March", ""), (), HEAD, *ROWS], ";"),
    "notes": "sep=;\n# Review, score: none\n" + sheet([HEAD, *ROWS], ";"),
    "groups": sheet([("Given", "Found"), HEAD, *ROWS]),
    "header's spelling": sheet([(" TEXT ", "Label "), *ROWS]),
    "other names": sheet([("Review_Text", "Sentiment"), *ROWS]),
    "one name": sheet([("id", "text", "mood"), *((n, *row) for n, row in enumerate(ROWS))]),
    "more columns": sheet([("label", "price, EUR", "text"), *((y, 1, x) for x, y in ROWS)], ";"),
    "labels' spelling": sheet([HEAD, *ROWS[:2], (TEXTS[2], " POS "), (TEXTS[3], "Neg."), ROWS[4]]),
    "joined": sheet([HEAD, *ROWS[:2], HEAD, *ROWS[2:]]),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_table_equals_the_clean_one(read, name):
    assert read(SAVED[name]) == (TEXTS, Kind.ONE, ["neg", "pos"], [1, 0, 1, 0, 0])


def test_json_equals_csv(read):
    lines = [json.dumps({"id": 1, "Label": label, "text": text}) for text, label in ROWS]
    lines[2] = lines[2].replace("Label", "label ")
    assert read("\n".join(lines), "a.JSONL") == read(CLEAN)


def test_columns_are_named_loosely(read):
    contents = sheet([("My Words", "text", "label", "Kind"), *((x, "-", 1, y) for x, y in ROWS)])
    assert read(contents, text="my_words", labels=["kind"]) == read(CLEAN)


SEVERAL = Kind.SEVERAL, ["a", "b", "c"], [[1, 1, 0], [0, 1, 1], [0, 0, 0], [1, 0, 1]]
NUMBERS = Kind.NUMBER, ["label"], [[1.5], [-0.25], [3], [1000]]


@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        (column(10, "2.0", 2, "-1"), (Kind.ONE, ["-1", "2", "10"], [2, 1, 1, 0])),
        (column("C", "C++", "C#", "c"), (Kind.ONE, ["C", "C#", "C++"], [0, 2, 1, 0])),
        (column("a, b", "c", "a, b"), (Kind.ONE, ["a, b", "c"], [0, 1, 0])),
        (column("a, b", "B,c", "", "c; a"), SEVERAL),
        (column("a|b", "b|c", "", "a|c"), SEVERAL),
        (column(["a", "b"], ["b", "c"], [], ["a", "c"]), SEVERAL),
        (column("1.5", "-0.25", "3", "1,000.00"), NUMBERS),
        (column("1,5", "-0,25", "3", "1.000,0", delimiter=";"), NUMBERS),
        (column("1.5", "-.25", "3", "1E+3"), NUMBERS),
        (column("1,500", "\N{MINUS SIGN}0,25", "3,0", "1000", delimiter=";"), NUMBERS),
    ],
)
def test_the_labels_say_their_kind(read, contents, expected):
    assert read(contents)[1:] == expected


def test_lists_in_json_and_columns_of_flags_are_several_labels(read):
    lists = ["a", "b"], ["c", "b"], [], ["a", "c"]
    lines = (json.dumps({"text": "t", "tags": tags}) for tags in lists)
    assert read("\n".join(lines), "a.jsonl")[1:] == SEVERAL
    flags = "text,a,b,c\nt,1,TRUE,0\nt,no,x,1.0\nt,,,\nt,1,0,1"
    assert read(flags, labels=["a", "b", "c"])[1:] == SEVERAL


def test_the_kind_may_be_given(read):
    assert read(column(1, 2), kind=Kind.NUMBER)[1:] == (Kind.NUMBER, ["label"], [[1], [2]])
    assert read(column(1, 2, "3+"), kind=Kind.ONE)[2] == ["1", "2", "3+"]


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ("", "needs a header"),
        ("text,label\n", "no rows below its header"),
        ("ham,Hello\nspam,message\n", "line 1: .*or add a header.* 'ham', 'Hello'"),
        ("text,mood,year\na,b,c", "with --label-column. The columns are 'text', 'mood', 'year'"),
        ("id,text\n1,a", "with --label-column. The columns are 'id', 'text'"),
        ("review,comment,label\na,b,c", "with --text-column. The columns are 'review', 'comment'"),
        ("text,class,score\na,b,c", "with --label-column"),
        ("text,label,Label\na,b,c", "a name of its own"),
        ('\ntext,label\n"a\nb",x\nc,\n', "a.csv, line 5: it needs one label"),
        ("text,label\na,x\n,y\n", "line 3: it has no text"),
        ("text,label\na,x\nb, c,y\n", "line 3: .* but it has 3;.* must be in double quotes"),
        ("text,label,note\na,x,\nb, c,y,\n", "line 3: .* but it has 4"),
        ("text,label\na,x\nb\nc,y\n", "line 3: .* but it has 1"),
        ('text,label\na,x\n"b,y\nc,x\n', "line 3: a cell that starts with a double quote"),
        (b"text,label\na,x\ncaf\xe9,y\n", "line 3: it is not text in UTF-8"),
        (column("a", "#N/A", "b"), "line 3: its label is #N/A"),
        (column(0.5, "n/a", 1), "line 3: 'n/a' is no plain number"),
        (column(0.5, "nan", 1), "line 3: 'nan' is no plain number"),
        (column(0.5, "", 1), "line 3: .* needs a plain number"),
        (column(0.5, "1e99"), "line 3: .* needs a plain number"),
        (column("1,234", "12"), "line 2: .* decimals or thousands"),
        (column("1.234", "12", delimiter=";"), "line 2: .* decimals or thousands"),
        (column("1,5", "1.234"), "line 3: .* cannot both be decimals"),
        (column(0.5, 1) + "Total,1.5\n", "line 4: it is the total"),
        (column(*range(30)), "30 different whole numbers .* --label-kind number or class"),
        (column(*"abcdefg"), "7 different labels .* --label-column"),
        (column("a", "a, b"), "'a, b' may be one class or several labels"),
        (column([], []), "has no label in 'label'"),
        (column([0, 1, 0], [1, 0, 0]), "line 2: its labels are flags"),
    ],
)
def test_a_doubt_or_a_bad_row_is_named(read, contents, cause):
    with pytest.raises(InputError, match=cause):
        read(contents)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('{"text": "b"}', "it has no 'label', only 'text'"),
        ('{"text": null, "label": "y"}', "it has no text"),
        ('{"text": "b", "label": {}}', "a label must be a text"),
    ],
)
def test_a_bad_row_of_json_is_named(read, row, cause):
    with pytest.raises(InputError, match=f"a.jsonl, line 3: {cause}"):
        read(f'{{"text": "a", "label": "x"}}\n\n{row}', "a.jsonl")


def test_an_absent_column_lists_the_others(read):
    with pytest.raises(InputError, match=r"no column 'body'\. The columns are 'text', 'label'"):
        read(CLEAN, text="body")


def test_a_first_row_of_json_that_lacks_a_key_chooses_no_other(read):
    with pytest.raises(InputError, match="line 1: it has no 'text'"):
        read('{"note": "a", "label": "x"}\n{"note": "b", "label": "y", "text": "c"}', "a.jsonl")


def test_a_second_table_may_order_its_numbers_otherwise(tmp_path):
    (path := tmp_path / "a.csv").write_text("text,Age,price\nt,2,0.5")
    table = Table(path, Columns(labels=["age", "price"]), Columns())
    assert Labelling(Kind.NUMBER, ["price", "age"]).targets(table).tolist() == [[0.5, 2]]
    with pytest.raises(InputError, match="a column for each of 'price', 'size'"):
        Labelling(Kind.NUMBER, ["price", "size"]).targets(table)
