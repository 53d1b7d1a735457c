"""For pytest users."""

from typing import Any

from mtop.graph.load import ModelLike
from mtop.runtime.files import ArraysLike
from mtop.verification.api import verify
from mtop.verification.report import Report

__all__ = ["assert_equivalent"]


def assert_equivalent(original: ModelLike, transformed: ModelLike, inputs: ArraysLike = None, **options: Any) -> Report:
    """Fail a test unless `mtop.verify` passes.

    Args:
        original: A path, a ModelProto or a ModelWrapper.
        transformed: The model that should be the same network.
        inputs: Samples, as an array, a list or dict of arrays, or a file. By default they are generated.
        options: The keywords of `mtop.verify`.

    Returns:
        The report of the pass.

    Raises:
        AssertionError: If the graphs differ or the verdict is `inconclusive`. Its message is the report.
    """
    __tracebackhide__ = True
    report = verify(original, transformed, inputs, **options)
    if not report.ok:
        raise AssertionError(f"the graphs are not shown to be equivalent\n{report}")
    return report
