"""Rows of JSON, however they were saved, and the line of a bad one."""

import pytest

from anydnn import InputError
from anydnn.train.tasks.rows import json_rows

TEXT = '{"text": "caf\u00e9\u2028bar"}\n\n  \n{"text": "b"}'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(tmp_path, encoding, end):
    (path := tmp_path / "a.jsonl").write_bytes(TEXT.replace("\n", end).encode(encoding))
    rows = [(row.line, row.fields) for row in json_rows(path)]
    assert rows == [(1, {"text": "caf\u00e9\u2028bar"}), (4, {"text": "b"})]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "caf\xe9"}', "not text in UTF-8"),
        (b'{"text": "a",}', r"one JSON object: .* \(column 1[34]\)"),
        (b'["a"]', "one JSON object"),
        (b"[" * 100_000, "JSON"),
    ],
    ids=["code page", "comma", "list", "deep"],
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, line, cause):
    (path := tmp_path / "a.jsonl").write_bytes(b"{}\n" * 9_999 + line)
    with pytest.raises(InputError, match=rf"a\.jsonl, line 10000: .*{cause}"):
        list(json_rows(path))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"a\.jsonl cannot be read: No such file"):
        list(json_rows(tmp_path / "a.jsonl"))
