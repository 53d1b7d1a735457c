"""`mtop demo`."""

import os
from pathlib import Path

import click
import numpy as np
import onnx

from mtop.cli import demo_network
from mtop.cli.streamline import node_counts
from mtop.graph.save import save
from mtop.kernels.base import MtopError, printable, replacing
from mtop.runtime.session import Session
from mtop.transforms.pipeline import transform
from mtop.transforms.streamline.api import streamline
from mtop.verification.api import verify

_MODELS = ("export.onnx", "streamlined.onnx", "faulty.onnx", "hardware.onnx")
_ARRAYS = ("inputs.npy", "expected.npy", "labels.npy")
_CHANNEL, _STEP, _SAMPLES = 5, 9, 100


def demo(folder: str | None) -> int:
    if folder is not None:
        _make_room(Path(folder))
    export = demo_network.export()
    click.echo(f"A residual network, as exported:\n  {node_counts(export)}")
    streamlined = streamline(export)
    click.echo(f"Streamlined to integer weights and thresholds:\n  {node_counts(streamlined)}")
    right = verify(export, streamlined)
    click.echo(f"\nIs that still the same network?\n{right}")
    faulty = demo_network.with_moved_threshold(streamlined, _CHANNEL, _STEP)
    wrong = verify(export, faulty)
    click.echo(f"\nAnd if threshold {_STEP} of channel {_CHANNEL} in the residual branch is too high by 1?\n{wrong}")
    if folder is not None:
        _save(Path(folder), export, streamlined, faulty)
        click.echo(printable(f"wrote {', '.join(_MODELS + _ARRAYS)} to {folder}"))
    found = wrong.verdict == "different" and wrong.first is not None and wrong.first.channel == _CHANNEL
    return 0 if right.ok and right.proved and found else 1


def _make_room(folder: Path) -> None:
    for name in _MODELS + _ARRAYS:
        if os.path.lexists(folder / name):  # it may be the user's own export
            raise MtopError(f"cannot write {folder / name}: it exists already, so choose another folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MtopError(f"cannot make the folder {folder}: {error.strerror or error}") from error


def _save(folder: Path, export: onnx.ModelProto, streamlined: onnx.ModelProto, faulty: onnx.ModelProto) -> None:
    hardware = demo_network.with_hardware_products(streamline(export, lower=True))
    with_shapes = transform(export, [])  # which qonnx needs
    for name, model in zip(_MODELS, (with_shapes, streamlined, faulty, hardware), strict=True):
        save(model, folder / name, external_data=False)
    inputs = np.random.default_rng(1).standard_normal((_SAMPLES, *demo_network.INPUT_SHAPE), np.float32)
    (scores,) = Session(export).run(None, {"x": inputs})
    for name, array in zip(_ARRAYS, (inputs, scores, scores.argmax(axis=1)), strict=True):
        with replacing(folder / name) as scratch, scratch.open("wb") as file:
            np.save(file, array)
