"""The loop of FINN's builder, which itself needs Vivado."""

import dataclasses
import importlib
import json
from pathlib import Path

from qonnx.core.modelwrapper import ModelWrapper


@dataclasses.dataclass
class Config:
    output_dir: str
    steps: list
    start_step: str | None = None
    save_intermediate_models: bool = True


def _resolved(step):
    if callable(step):
        return step
    module, _, name = step.rpartition(".")
    return getattr(importlib.import_module(module), name)


def build(proto, cfg):
    folder = Path(cfg.output_dir, "intermediate_models")
    folder.mkdir(parents=True, exist_ok=True)
    steps, model = [_resolved(step) for step in cfg.steps], ModelWrapper(proto, make_deepcopy=True)
    if cfg.start_step:
        start = [step.__name__ for step in steps].index(cfg.start_step)
        steps, model = steps[start:], ModelWrapper(str(folder / f"{steps[start - 1].__name__}.onnx"))
    for step in steps:
        model = step(model, cfg)
        if cfg.save_intermediate_models:
            model.save(str(folder / f"{step.__name__}.onnx"))
    return model


def reports(folder):
    return [json.loads(file.read_text("utf-8")) for file in sorted(Path(folder, "mtop").glob("*.json"))]


def step_nothing(model, cfg):
    return model


def step_break(model, cfg):
    """Move one channel's thresholds in the last layer."""
    node = next(n for n in reversed(model.graph.node) if n.op_type in ("MultiThreshold", "Thresholding"))
    table = model.get_initializer(node.input[1]).copy()
    table[0] += 2
    model.set_initializer(node.input[1], table)
    return model
