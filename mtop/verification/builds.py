"""The steps of a build, in order, each as a whole network."""

import collections
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import onnx

from mtop.graph.datatypes import integer_range
from mtop.graph.load import ModelLike, private_proto, source_name, unwrap
from mtop.graph.partitions import PARTITIONS, partitions_of
from mtop.graph.sources import CHECKPOINTS
from mtop.kernels.base import MtopError, about
from mtop.ops.multithreshold import MULTITHRESHOLD

PARENT = "dataflow_parent.onnx"
# FINN names its files after these steps. Those that a release lacks do not disturb the others' order.
_WHOLE_STEPS = (
    *("qonnx_to_finn", "tidy_up", "streamline", "convert_to_hw", "convert_to_hls"),
    *("minimize_bit_width_datatype_only", "minimize_bit_width_initial"),
)
_HARDWARE_STEPS = (
    *("create_dataflow_partition", "specialize_layers", "loop_rolling", "target_fps_parallelization"),
    *("apply_folding_config", "minimize_bit_width", "transpose_decomposition", "generate_estimate_reports"),
    *("assign_ddr_weight_offsets", "hw_codegen", "hls_codegen", "hw_ipgen", "hls_ipgen", "insert_dwc"),
    *("set_fifo_depths", "generate_hardware", "create_stitched_ip", "measure_rtlsim_performance"),
    *("out_of_context_synthesis", "vivado_power_estimation", "prepare_synthesis", "synthesize_bitfile"),
    *("make_pynq_driver", "make_driver", "deployment_package"),
)
_KNOWN = [f"step_{name}" for name in (*_WHOLE_STEPS, *_HARDWARE_STEPS)]


class Stage(NamedTuple):
    model: ModelLike
    is_known: bool = True  # false for a step of the user's own, whose place in the build is a guess

    def name(self, otherwise: str) -> str:
        return source_name(self.model, otherwise)


def stages(item: ModelLike) -> Sequence[Stage]:
    """A model, or those in a folder: by their numbers, else by FINN's order of steps, else by age."""
    if not isinstance(item, str | os.PathLike) or not os.path.isdir(item):
        return [Stage(item)]
    if os.path.isdir(checkpoints := Path(item, CHECKPOINTS)):  # a build's output folder
        return stages(checkpoints)
    files = sorted(Path(item).glob("*.onnx"))
    if not files:
        raise MtopError(f"{os.fspath(item)}: the folder holds no .onnx file")
    numbered = [file for file in files if file.name != PARENT] or files
    numbers = [re.match(r"(?:step|stage|model)?_?(\d+)", file.stem) for file in numbered]
    if all(numbers):
        return [Stage(file) for _, file in sorted((int(n[1]), f) for n, f in zip(numbers, numbered, strict=True) if n)]
    if steps := [file for file in files if "step" in file.stem.split("_")]:  # FINN keeps other models there too
        return _in_build_order(steps)
    return [Stage(file) for file in sorted(files, key=_age)]


def _age(file: Path) -> int:
    return file.stat().st_mtime_ns if file.exists() else 0


class _Progress(NamedTuple):
    """How far along FINN's flow a model is, by what it holds."""

    form: int
    interface: int  # how many of an integer input and a label as output it has
    ops: collections.Counter[str]

    @classmethod
    def of(cls, file: Path) -> "_Progress":
        try:
            graph = unwrap(file).graph
        except MtopError:
            return cls(len(_KNOWN), 2, collections.Counter())
        ops = collections.Counter(node.op_type for node in graph.node)
        marks = [
            any(op in MULTITHRESHOLD.names for op in ops),
            any(map(_is_hardware, graph.node)),
            any(op.endswith(("_hls", "_rtl")) for op in ops),
            any(op.startswith("StreamingFIFO") for op in ops),
            any(op in PARTITIONS for op in ops),
        ]
        labels = {
            n.tensor_name: e.value
            for n in graph.quantization_annotation
            for e in n.quant_parameter_tensor_names
            if e.key == "finn_datatype"
        }
        labelled = any(integer_range(labels.get(info.name)) for info in graph.input[:1])
        ranks = any(info.type.tensor_type.elem_type == onnx.TensorProto.INT64 for info in graph.output)
        form = max((k for k, found in enumerate(marks, 1) if found), default=0)
        return cls(form, 2 if form > 1 else labelled + ranks, ops)

    def distance(self, other: "_Progress") -> int:
        return ((self.ops - other.ops) + (other.ops - self.ops)).total()


def _in_build_order(files: list[Path]) -> list[Stage]:
    """An unknown step goes behind the known one that it is most like."""
    known = sorted((file for file in files if file.stem in _KNOWN), key=lambda file: _KNOWN.index(file.stem))
    progress = {file: _Progress.of(file) for file in files} if len(known) < len(files) else {}

    def place(file: Path) -> tuple[int, ...]:
        if file in known:
            return (known.index(file),)
        own = progress[file]
        earlier = [k for k, other in enumerate(known) if progress[other][:2] <= own[:2]]
        alike = [k for k in earlier if progress[known[k]].form == own.form]
        anchor = min(reversed(alike), key=lambda k: own.distance(progress[known[k]]), default=max(earlier, default=-1))
        return anchor, own.form, own.interface, own.ops.total() * (1 if own.form > 2 else -1), _age(file)

    return [Stage(file, file in known) for file in sorted(files, key=place)]


def _is_hardware(node: onnx.NodeProto) -> bool:
    return "fpgadataflow" in node.domain or node.op_type in PARTITIONS


def is_all_hardware(graph: onnx.GraphProto) -> bool:
    return all(map(_is_hardware, graph.node))


def parent_of(model: ModelLike) -> Path | None:
    """The file that holds the rest of the network, if this step holds only its hardware part."""
    if not isinstance(model, str | os.PathLike):
        return None
    path = Path(model)
    is_whole = path.name == PARENT or path.stem.removeprefix("step_") in _WHOLE_STEPS[:5]
    if is_whole or not os.path.isfile(path.parent / PARENT):
        return None
    with about(os.fspath(model)):
        return path.parent / PARENT if is_all_hardware(unwrap(path).graph) else None


def inside(parent: Path, part: Path) -> onnx.ModelProto:
    with about(part), about(f"its parent {parent}"):
        nodes = partitions_of(unwrap(parent).graph)
        if len(nodes) != 1:
            raise MtopError(f"it has {len(nodes)} partitions, so the place of this step is unknown")
    try:
        return private_proto(parent, {nodes[0].name: part})
    except MtopError as error:  # it names the step after the parent's node
        raise MtopError(str(error)[max(0, str(error).find(f"{part}: ")) :]) from error
