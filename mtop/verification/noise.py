"""How far float rounding usually moves a sum. This is an estimate: the worst case would excuse whole steps."""

import math

import numpy as np

from mtop.analysis.scaled import roundoff, times
from mtop.analysis.terms import Multiplied, Operand, Term, Total, Weighed, is_cut, upstream
from mtop.graph.values import dtype_of, is_numeric

_FLOAT32 = 2.0**-24  # onnxruntime adds float16 in float32


def _size(term: Term) -> float:
    """Of the tensor's largest value, in units of the term."""
    held = term.held
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.maximum(-held.ideal[0], held.ideal[1]) / np.abs(held.scale), posinf=np.inf).max())


def _scaled(operand: Operand, number: float) -> float:
    return float(times(np.abs(operand.factor).max(), np.asarray(number)))


def noise_of(root: Term) -> float:
    """In units of the term. It is infinite where the sum's inputs have no bounds."""
    noise: dict[Term, float] = {}
    for term in upstream([root], is_cut):
        unit = roundoff(dtype_of(term.value)) if is_numeric(term.value) else 0.0
        own = unit * _size(term) if unit else 0.0
        if term.held.exact or is_cut(term):
            noise[term] = 0.0 if term.held.exact or not term.operands else own
            continue
        inherited = [_scaled(operand, noise[operand.term]) for operand in term.operands]
        sizes = [
            _scaled(operand, _size(operand.term)) + float(np.abs(operand.offset).max()) for operand in term.operands
        ]
        if isinstance(term, Weighed | Total):
            terms, norm, total = _weights(term)
            # Partial sums wander like a random walk, or grow with the weights' total, and so do their errors.
            noise[term] = (
                own + norm * inherited[0] + 2 * min(unit, _FLOAT32) * math.sqrt(terms) * sizes[0] * (norm + total)
            )
        elif isinstance(term, Multiplied):
            terms = term.operands[0].term.shape[-1] if term.as_matrices else 1
            noise[term] = math.sqrt(terms) * (own + inherited[0] * sizes[1] + inherited[1] * sizes[0])
        else:
            noise[term] = 2 * own + sum(inherited)
    return math.inf if math.isnan(noise[root]) else noise[root]


def _weights(term: Weighed | Total) -> tuple[int, float, float]:
    """How many terms a sum has, and the largest norm and total of its weights."""
    if isinstance(term, Total):
        count = term.pool.size or 1
        return count, math.sqrt(count), count
    rows = term.weights(np.float32).reshape(len(term.product.weights), -1)
    return rows.shape[1], math.sqrt(np.einsum("ij,ij->i", rows, rows).max()), float(np.abs(rows.sum(axis=1)).max())
