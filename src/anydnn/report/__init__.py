"""Shows what happened when a model is slow or wrong."""

from anydnn.report.page import html
from anydnn.report.timing import chrome_trace
from anydnn.report.verification import verify

__all__ = ["chrome_trace", "html", "verify"]
