"""A queue of the results that a line could not be sure of.

Long rows lie outside the cache. Fetching each threshold as it is needed would stall the stream, so the guess is
written, and checked later, with many others.
"""

from typing import Any

from mtop.kernels.jit.code import Code, Term
from mtop.kernels.jit.pointers import I64

# After the queue's length in bytes come records of four words: where the result went, where its threshold lies, the
# input, and the result if that is under the threshold.
_RECORD, _FULL, _MOST_LANES = 32, 48, 16
QUEUE_BYTES = 8 + _RECORD * (_FULL + _MOST_LANES)


def add_doubt(code: Code, queue: Term, target: Term, threshold: Term, x: Term, lesser: Term) -> None:
    code.prefetch(threshold)
    length = code.load(queue, I64)
    for k, term in enumerate((target, threshold, x, lesser), 1):
        code.store(queue + length + 8 * k, term)
    code.store(queue, length + _RECORD)


def settle_doubts(code: Code, queue: Term, x_type: Any, y_type: Any, only_if_full: bool) -> None:
    length = code.load(queue, I64)
    with code.when(length >= _RECORD * (_FULL if only_if_full else 1)):
        for record in code.carry([], queue + 8, queue + 8 + length, _RECORD):
            is_under = code.load(record + 16, x_type) < code.load(code.entry(record, 1), x_type)
            # A right guess is left alone by writing to the record itself, since a branch would wait for the load.
            code.store(is_under.pick(code.entry(record, 0), record + 24), code.load(record + 24, y_type))
        code.store(queue, code.term(0))
