"""`mtop verify`."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from mtop.cli.progress import progress_bars
from mtop.kernels.base import Array, replacing
from mtop.runtime.files import writing_npz
from mtop.verification import api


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
        report.saved_input = _save(report.failing_input, save_input)
    for path, render in ((json_file, report.to_json), (html_file, report.to_html)):
        if path:
            with replacing(path) as scratch:
                scratch.write_text(render(), "utf-8")
    click.echo(str(report))
    return 0 if report.ok else 2 if report.verdict == "inconclusive" else 1


def _save(arrays: dict[str, Array], path: str | None) -> str:
    if path is None:
        path = str(Path(tempfile.mkdtemp(prefix="mtop-"), "failing.npz"))
    with writing_npz(path, lambda shape, _: shape) as save:
        save({name: array[None] for name, array in arrays.items()})
    return path
