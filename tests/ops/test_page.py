from anydnn import ops
from docs import write_ops


def test_the_page_is_current():
    is_current = write_ops.PAGE.read_text(encoding="utf-8") == write_ops.page()
    assert is_current, "docs/ops.md is out of date: run `python docs/write_ops.py`"


def test_every_op_is_described():
    assert [name for name in ops.__all__ if not getattr(ops, name).__doc__] == []
