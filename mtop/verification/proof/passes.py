"""Run the proof as often as it takes: with what it has learned, and with variables of other sizes."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from mtop.analysis.terms import Cut
from mtop.verification.overflow import has_unbounded_float16
from mtop.verification.proof.balance import balances
from mtop.verification.proof.findings import Findings, with_lone_layers_bypassed
from mtop.verification.proof.lessons import lessons_of
from mtop.verification.proof.prover import Lesson
from mtop.verification.proof.variables import Spread

_MOST_RETRIES = 12


class Attempt(Protocol):
    def __call__(self, lessons: Sequence[Lesson], spread: Spread, bypassed: frozenset[Cut] = ...) -> Findings: ...


class _Pass(NamedTuple):
    findings: Findings
    lessons: list[Lesson]
    spread: Spread


def prove(attempt: Attempt) -> tuple[Findings, Findings]:
    """The findings with lone layers bypassed where that helps, and with none."""
    decisive = _learn(attempt, Spread())
    subjects = decisive.findings.a, decisive.findings.b
    is_blind = any(subject.has_masked_maximum for subject in subjects)
    for balance in () if decisive.findings.has_fault else balances(decisive.findings.proof):
        again = _learn(attempt, balance.spread)
        if recentred := balance.recentred(again.findings.proof):
            again = _learn(attempt, recentred.spread)
        if balance.is_blind(again.findings.proof):
            is_blind = True
        elif again.findings.has_fault or (decisive.findings.proved and not again.findings.proved):
            decisive = again
        if decisive.findings.has_fault:
            break
    findings, lessons, spread = decisive
    if not findings.proved:
        return with_lone_layers_bypassed(findings, functools.partial(attempt, lessons, spread)), findings
    is_blind |= has_unbounded_float16(subjects[0]) != has_unbounded_float16(subjects[1])
    mixes_unbounded = any(subject.mixes_unbounded for subject in subjects)
    if is_blind or (mixes_unbounded and not _learn(attempt, Spread(huge=True)).findings.proved):
        findings = dataclasses.replace(findings, fails_when_large=True)
    return findings, findings


def _learn(attempt: Attempt, spread: Spread) -> _Pass:
    lessons: list[Lesson] = []
    findings = attempt(lessons, spread)
    for _ in range(_MOST_RETRIES):
        if findings.proved or not (more := list(lessons_of(findings.proof))):
            break
        lessons += more
        findings = attempt(lessons, spread)
    return _Pass(findings, lessons, spread)
