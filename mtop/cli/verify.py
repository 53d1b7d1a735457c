"""`mtop verify`."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from mtop.cli.progress import progress_bars
from mtop.verification import api
from mtop.verification.saving import save_failing_input, save_report


def verify(
    models: Sequence[str],
    inputs: Sequence[str],
    expected: Sequence[str],
    json_file: str | None,
    html_file: str | None,
    save_input: str | None,
    **options: Any,
) -> int:
    with progress_bars() as advance:
        report = api.verify(
            models[0], models[1:], inputs or None, expected=expected or None, progress=advance, **options
        )
    if report.failing_input and (save_input or not report.ok):
        save_failing_input(report, save_input or Path(tempfile.mkdtemp(prefix="mtop-"), "failing.npz"))
    save_report(report, json_file, html_file)
    click.echo(str(report))
    return 0 if report.ok else 2 if report.verdict == "inconclusive" else 1
