"""Which channel an element lies in, whatever the layout."""

import numpy as np

from mtop.analysis.terms import Layer, Maximum, Moved, Sum, Term, Total, Weighed, windows_of
from mtop.graph.values import dims
from mtop.kernels.base import Array
from mtop.ops.kinds.broadcast import varying_axes


def _from_product(term: Term, elements: Array) -> Array | None:
    """The output channel of the product that these elements come from, if there is one."""
    while True:
        if isinstance(term, Weighed):
            return np.asarray(np.unravel_index(elements, term.shape)[term.product.axis])
        if not term.operands or (isinstance(term, Moved) and len(term.operands) > 1):
            return None
        source = term.operands[0].term
        if isinstance(term, Moved):
            elements = np.maximum(term.picks().ravel()[elements], 0)
        elif isinstance(term, Maximum):
            elements = term.windows().reshape(term.size, -1)[elements].max(axis=1)
        elif isinstance(term, Total):
            windows = windows_of(term.pool, np.arange(source.size).reshape(source.shape), term.shape)
            elements = windows.reshape(term.size, -1)[elements].max(axis=1)
        elif not isinstance(term, Sum | Layer) or source.shape != term.shape:
            return None
        term = source


def _from_rows(term: Term, elements: Array) -> Array | None:
    axes = varying_axes(term.rows, len(term.shape)) if isinstance(term, Layer) else ()
    return np.asarray(np.unravel_index(elements, term.shape)[min(axes)]) if len(axes) == 1 else None


def channels_in(term: Term, elements: Array) -> Array:
    found = _from_rows(term, elements)
    found = _from_product(term, elements) if found is None else found
    if found is not None:
        return found
    lengths = dims(term.value) or ()
    return np.asarray(np.unravel_index(elements, term.shape)[1]) if len(lengths) > 1 else elements


def are_few_channels(term: Term, elements: Array) -> bool:
    """Whether these elements lie in less than half of the channels."""
    some, every = (len(np.unique(channels_in(term, chosen))) for chosen in (elements, np.arange(term.size)))
    return 2 * some < every


def channels_of_pairs(a: Term, ours: Array, b: Term, theirs: Array) -> Array:
    """For elements that stand for each other: the channels in a, unless only b tells channels apart."""
    for found in (_from_rows(a, ours), _from_product(a, ours), _from_rows(b, theirs)):
        if found is not None:
            return found
    return channels_in(a, ours)
