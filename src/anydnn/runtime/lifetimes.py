"""Spares Intel's CPU runtime a tenth of each build.

Clang marks where each variable's life starts and ends, by two calls, and this runtime compiles a
dozen regular expressions for every call that it meets. It takes no option against the marks, but
Clang leaves them out of a function that has a computed jump, even one that is never taken. A
product's innermost loop lies APART and keeps its marks, since without them it can spill more.
"""

from __future__ import annotations

import re

_FUNCTION_HEAD = re.compile(r"^(?:INLINE|KERNEL)[^;{]*\) \{", re.MULTILINE)


def without_lifetime_marks(unit: str) -> str:
    return _FUNCTION_HEAD.sub(r"\g<0> if (0) goto *&&unmarked; unmarked:;", unit)
