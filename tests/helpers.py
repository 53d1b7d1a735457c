"""Building test graphs, and references that share no code with mtop."""

import bisect
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import mtop

ROOT = Path(__file__).parent.parent
QONNX = "qonnx.custom_op.general"


def graph(text, opset=13, **weights):
    """A model from ONNX text, in which `q.` stands for QONNX's domain. Python floats become float32."""
    header = f'<ir_version: 8, opset_import: ["" : {opset}, "{QONNX}" : 1]> g '
    model = onnx.parser.parse_model(header + text.replace("= q.", f"= {QONNX}."))
    for name, data in weights.items():
        array = data if isinstance(data, np.ndarray | np.generic) else np.array(data, np.float32)
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return model


def one_node(op, x, *operands, domain=QONNX, fed=False, shape=..., opset=13, outputs=1, **attributes):
    """A model of one node called `n`, and its feeds. With `fed`, the operands are inputs too."""
    arrays = {"x": x} | {
        f"p{k}": np.asarray(v) if hasattr(v, "dtype") else np.float32(v) for k, v in enumerate(operands)
    }
    feeds = {name: np.asarray(array) for name, array in arrays.items() if fed or name == "x"}
    inputs = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape if shape is ... or name != "x" else shape
        )
        for name, a in feeds.items()
    ]
    weights = [numpy_helper.from_array(np.asarray(array), name) for name, array in arrays.items() if name not in feeds]
    names = [f"y{k}" for k in range(outputs)]
    node = helper.make_node(op, list(arrays), names, "n", domain=domain, **attributes)
    body = helper.make_graph([node], "g", inputs, [onnx.ValueInfoProto(name=name) for name in names], weights)
    return helper.make_model(body, opset_imports=[helper.make_opsetid("", opset)], ir_version=8), feeds


def run_node(*arguments, **options):
    model, feeds = one_node(*arguments, **options)
    return mtop.Session(model).run(None, feeds)[0]


def run(model, default_axis=None, **feeds):
    return mtop.Session(model, default_axis=default_axis).run(None, feeds)


def ops(model):
    return [node.op_type for node in model.graph.node]


def attributes(node):
    values = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}


def weight(model, name):
    return next(numpy_helper.to_array(tensor).copy() for tensor in model.graph.initializer if tensor.name == name)


def with_weight(model, name, data):
    changed = onnx.ModelProto()
    changed.CopyFrom(model)
    next(t for t in changed.graph.initializer if t.name == name).CopyFrom(numpy_helper.from_array(data, name))
    return changed


def set_label(model, tensor, datatype):
    annotation = model.graph.quantization_annotation.add(tensor_name=tensor)
    annotation.quant_parameter_tensor_names.add(key="finn_datatype", value=datatype)
    return model


def labels(model):
    notes = model.graph.quantization_annotation
    return {n.tensor_name: e.value for n in notes for e in n.quant_parameter_tensor_names if e.key == "finn_datatype"}


def definition(x, thresholds, axis=1, scale=1.0, bias=0.0):
    """MultiThreshold in Python's own numbers, whose comparisons are exact between any types."""
    rows = [sorted(t for t in row if t == t) for row in np.atleast_2d(thresholds).tolist()]
    channels = np.indices(x.shape)[axis].ravel().tolist() if len(rows) > 1 else [0] * x.size
    counts = [
        bisect.bisect_right(rows[c], v) if v == v else 0 for c, v in zip(channels, x.ravel().tolist(), strict=True)
    ]
    real = x.dtype.type if x.dtype.kind == "f" else np.float32
    with np.errstate(all="ignore"):
        return np.asarray(np.array(counts).reshape(x.shape).astype(real) * real(scale) + real(bias))


def assert_same(found, wanted):
    """Equal shapes, dtypes and values, with NaN equal to NaN and -0 to 0."""
    np.testing.assert_array_equal(found, wanted, strict=True)


def assert_same_bits(found, wanted):
    assert_same(found, wanted)
    numbers = wanted == wanted
    assert found[numbers].tobytes() == wanted[numbers].tobytes()


def hard_numbers(rng, shape, dtype):
    """Few distinct values, so that ties abound, with the type's special ones and the neighbours of all."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        info = np.finfo(dtype)
        special = [0.0, -0.0, np.nan, np.inf, -np.inf, info.max, info.min, info.tiny, info.smallest_subnormal]
        with np.errstate(over="ignore"):
            pool = np.array(
                [*special, 2.0**24, 2.0**31, 2.0**53, 2.0**63, -(2.0**63), 0.1, *np.arange(-24, 25) / 4]
            ).astype(dtype)
            pool = np.concatenate([pool, *(np.nextafter(pool, dtype.type(end)) for end in (-np.inf, np.inf))])
    else:
        info = np.iinfo(dtype)
        near = [edge + step for edge in (info.min, info.max, 2**24, 2**31, 2**53, 2**63) for step in (-1, 0, 1)]
        pool = np.array([n for n in (*near, *range(-8, 9)) if info.min <= n <= info.max], dtype)
    return np.asarray(rng.choice(pool, shape))


def python(code, *arguments, timeout=600, check=True, **environment):
    """Run code in a new interpreter."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, timeout=timeout
    )
    assert not check or result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result
