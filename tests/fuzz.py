"""Seeded mutations of models and shapes: each must give a result or an error, and never a crash.

Run more of them with `python -m tests.fuzz 10000`.
"""

import collections
import faulthandler
import sys

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import mtop
from bench import networks
from mtop.graph.part import Part

_NUMBERS = [-(2**40), -5, -1, 0, 1, 2, 3, 7, 64, 2**31, 2**62]
_DTYPES = ["f2", "f4", "f8", "u1", "i4", "i8", "?"]
_TEXTS = ["", "C", "NHWC", "NWC", "int", "float", "rescale", "BIPOLAR", "MaxPool"]


def _shape(rng, shape):
    shape = [n if rng.random() < 0.7 else int(rng.choice([0, 1, 2, 17, n + 1])) for n in shape]
    return [shape, shape, shape[1:], [*shape, 2]][rng.integers(4)]


def _mutate(rng, model):
    graph = model.graph
    nodes = [node for node in graph.node if node.domain or rng.random() < 0.3]
    node, kind = nodes[rng.integers(len(nodes))], rng.integers(6)
    weights = [tensor for tensor in graph.initializer if tensor.name in node.input]
    if kind == 0 and weights:
        tensor = weights[rng.integers(len(weights))]
        data = np.resize(numpy_helper.to_array(tensor), _shape(rng, tensor.dims))
        tensor.CopyFrom(
            numpy_helper.from_array(data.astype(rng.choice([data.dtype.str, rng.choice(_DTYPES)])), tensor.name)
        )
    elif kind in (1, 2):
        old = (
            node.attribute[rng.integers(len(node.attribute))]
            if node.attribute and kind == 1
            else node.attribute.add(name="axis")
        )
        ints = [int(rng.choice(_NUMBERS)) if rng.random() < 0.4 else n for n in old.ints] or [1]
        values = {
            old.INTS: ints[: rng.choice([1, 9, 9, 9])],
            old.STRING: str(rng.choice(_TEXTS)),
            old.FLOAT: float(rng.choice([np.nan, 1e30, -3])),
        }
        old.CopyFrom(
            helper.make_attribute(
                old.name, values.get(old.type if rng.random() < 0.9 else 0, int(rng.choice(_NUMBERS)))
            )
        )
    elif kind == 3 and node.input:
        names = ["", "x", *(t.name for t in graph.initializer), *(n.output[0] for n in graph.node)]
        node.input[rng.integers(len(node.input))] = names[rng.integers(len(names))]
    elif kind == 4:
        node.op_type = nodes[rng.integers(len(nodes))].op_type
    else:
        graph.input[0].type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(
            np.dtype(rng.choice(["f4", "f4", *_DTYPES]))
        )


def _native_nodes():
    """Each native node as a model of its own, so that mutations reach it past the checks at load."""
    for form in networks.FORMS:
        program = mtop.Session(networks.small(form))._main
        for part in (program.part, program._as_written.part):
            for node in part.nodes:
                if node.domain == "ai.onnx.contrib":
                    model = Part(part.model, node.inputs[:1], node.outputs).proto()
                    model.graph.input[0].name = model.graph.node[0].input[0] = "x"
                    model.graph.ClearField("value_info")
                    model.graph.output[0].ClearField("type")
                    yield model


def _run_file(model, feeds, original, seed):
    mtop.Session(model, threads=2).run(None, feeds)
    if seed % 10 == 0:
        mtop.verify(original, mtop.transform(model), samples=2)


def _run_native(model, feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 2
    mtop.register(options)
    try:
        onnxruntime.InferenceSession(model.SerializeToString(), options, enable_fallback=0).run(None, feeds)
    except Exception as error:
        raise mtop.MtopError from error


def main(count, first=0):
    faulthandler.enable()
    kinds, outcomes = ([networks.small(form) for form in networks.FORMS], list(_native_nodes())), collections.Counter()
    for seed in range(first, first + count):
        rng, model, native = np.random.default_rng(seed), onnx.ModelProto(), seed % 2
        original = kinds[native][rng.integers(len(kinds[native]))]
        model.CopyFrom(original)
        for _ in range(rng.integers(0, 3)):
            _mutate(rng, model)
        stated = model.graph.input[0].type.tensor_type
        shape = [dim.dim_value for dim in stated.shape.dim]
        if rng.random() < 0.5:
            shape, free = _shape(rng, shape), rng.random() < 0.5
            stated.ClearField("shape")
            # With no rank, onnxruntime 1.18's own Conv would abort on a wrong one, so files always state it.
            for n in shape if not native or rng.random() < 0.5 else ():
                stated.shape.dim.add(dim_value=None if free else n)
        feeds = {"x": rng.integers(0, 2, shape).astype(helper.tensor_dtype_to_np_dtype(stated.elem_type))}
        try:
            _run_native(model, feeds) if native else _run_file(model, feeds, original, seed)
            outcomes["ran"] += 1
        except mtop.MtopError:
            outcomes["refused"] += 1
        except BaseException:
            print("seed", seed)
            raise
    assert min(outcomes["ran"], outcomes["refused"]) > count / 10
    print(f"{count} mutations: {outcomes['ran']} ran and {outcomes['refused']} were refused")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
