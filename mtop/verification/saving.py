"""Write a report's files."""

import os

from mtop.kernels.base import replacing
from mtop.runtime.files import writing_npz
from mtop.verification.report import Report

PathLike = str | os.PathLike[str]


def save_failing_input(report: Report, path: PathLike) -> None:
    """If there is one. The report then says where it is."""
    if report.failing_input:
        with writing_npz(path, lambda shape, _: shape) as save:
            save({name: array[None] for name, array in report.failing_input.items()})
        report.saved_input = os.fspath(path)


def save_report(report: Report, json_file: PathLike | None, html_file: PathLike | None) -> None:
    for path, render in ((json_file, report.to_json), (html_file, report.to_html)):
        if path:
            with replacing(path) as scratch:
                scratch.write_text(render(), "utf-8")
