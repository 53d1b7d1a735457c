"""For pytest users."""

from typing import Any

from mtop.graph.load import ModelLike
from mtop.runtime.files import ArraysLike
from mtop.verification.api import verify
from mtop.verification.report import Report

__all__ = ["assert_equivalent"]


def assert_equivalent(original: ModelLike, transformed: ModelLike, inputs: ArraysLike = None, **options: Any) -> Report:
    """Raise AssertionError, with the report as its message, unless `mtop.verify` passes."""
    __tracebackhide__ = True
    report = verify(original, transformed, inputs, **options)
    if not report.ok:
        raise AssertionError(f"the graphs are not shown to be equivalent\n{report}")
    return report
