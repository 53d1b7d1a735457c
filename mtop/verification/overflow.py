"""Tensors whose type cannot hold all that may reach them. The proof's exact arithmetic does not see that."""

import numpy as np
import onnx_ir as ir

from mtop.analysis.terms import Cut, Opaque
from mtop.graph.values import dtype_of, is_numeric, reads
from mtop.verification.subject import Subject, is_unbounded

_FLOAT16_MAX = float(np.finfo(np.float16).max)


def first_past_float16(subject: Subject) -> ir.Value | None:
    """Of the tensors with bounds. Any float type overflows for some float input."""
    for y in (y for node in subject.part.nodes for y in node.outputs if y.const_value is None):
        if is_numeric(y) and dtype_of(y) == np.float16:
            held = subject.facts[y]
            if ((np.maximum(-held.ideal[0], held.ideal[1]) > _FLOAT16_MAX) & ~is_unbounded(held)).any():
                return y
    return None


def wraps(subject: Subject, cut: Cut) -> bool:
    """Whether it is opaque only because its integer type is too narrow for its bounded inputs."""
    node = cut.value.producer()
    if node is None or not isinstance(cut, Opaque) or not is_numeric(cut.value) or dtype_of(cut.value).kind == "f":
        return False
    has_no_rule = subject.facts.kind(node) is not None and subject.facts.explanation(cut.value) is None
    return has_no_rule and not any(is_unbounded(subject.facts[x]).any() for x in reads(node))
