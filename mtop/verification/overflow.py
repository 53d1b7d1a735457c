"""Tensors whose type cannot hold all that may reach them. The proof's exact arithmetic does not see that."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from mtop.analysis.terms import Cut, Opaque
from mtop.graph.values import dtype_of, is_numeric
from mtop.verification.subject import Subject, is_unbounded

_FLOAT16_MAX = float(np.finfo(np.float16).max)


def _float16_tensors(subject: Subject) -> Iterator[ir.Value]:
    computed = (y for node in subject.part.nodes for y in node.outputs if y.const_value is None)
    return (y for y in computed if is_numeric(y) and dtype_of(y) == np.float16)


def first_past_float16(subject: Subject) -> ir.Value | None:
    """Of the tensors with bounds."""
    for y in _float16_tensors(subject):
        held = subject.facts[y]
        if ((np.maximum(-held.ideal[0], held.ideal[1]) > _FLOAT16_MAX) & ~is_unbounded(held)).any():
            return y
    return None


def has_unbounded_float16(subject: Subject) -> bool:
    return any(is_unbounded(subject.facts[y]).any() for y in _float16_tensors(subject))


def wraps(subject: Subject, cut: Cut) -> bool:
    """Whether it is opaque only because its integer type may be too narrow. 64 bits are taken to be enough."""
    node = cut.value.producer()
    if node is None or not isinstance(cut, Opaque) or not is_numeric(cut.value) or dtype_of(cut.value).kind == "f":
        return False
    has_no_rule = subject.facts.kind(node) is not None and subject.facts.explanation(cut.value) is None
    return has_no_rule and dtype_of(cut.value).itemsize < 8
