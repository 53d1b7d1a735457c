"""Whole models against qonnx, against standard ONNX ops, and against the float floor."""

import argparse
import functools
import os
import statistics
import time
from pathlib import Path

import numpy as np
import onnx
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx
from qonnx.transformation.infer_shapes import InferShapes

import mtop
from bench import networks, peers
from bench.timing import bar_chart, processor, race, row, table
from mtop.graph.load import load
from mtop.ops.multithreshold import ThresholdNode
from mtop.runtime.lowering import annotate

STAGES = dict(zip(networks.FORMS, ("0_export", "2_streamlined", "3_lowered", "4_hw"), strict=True))
BUILT = {"mlp": networks.mlp, "cnn": networks.cnn, "mobilenet": networks.mobilenet}
BUILT["mobilenet 224"] = functools.partial(networks.mobilenet, width=32, size=224)


def families(folder):
    """Each network's name, and its models by form. A folder has a subfolder for each, with files as in STAGES."""
    if folder is None:
        yield from ((name, {form: build(form) for form in networks.FORMS}) for name, build in BUILT.items())
        return
    for path in sorted(Path(folder).glob(f"*/{STAGES['streamlined']}.onnx")):
        models = {form: onnx.load(path.with_stem(stage)) for form, stage in STAGES.items()}
        try:
            mtop.Session(models["streamlined"])
        except mtop.MtopError:
            continue
        if any(node.op_type == "MultiThreshold" for node in models["streamlined"].graph.node):
            yield path.parent.name, models


def with_thresholds_as(model, spell):
    """A plain ONNX model. A final QuantAvgPool2d, the only other custom op after streamlining, becomes a mean."""
    loaded = load(model)
    annotate(loaded)
    thresholds = {node.outputs[0].name: ThresholdNode.of(node) for node in loaded.graph}
    result = onnx.ModelProto()
    result.CopyFrom(model)
    graph, opset = result.graph, next(o.version for o in model.opset_import if not o.domain)
    graph.ClearField("node")
    graph.ClearField("value_info")
    for node in model.graph.node:
        if threshold := thresholds[node.output[0]]:
            nodes, weights = spell(node, threshold, opset)
            graph.node.extend(nodes)
            graph.initializer.extend(weights)
        elif node.op_type == "QuantAvgPool2d":
            axes = [1, 2] if any(attribute.s == b"NHWC" for attribute in node.attribute) else [2, 3]
            graph.initializer.append(onnx.numpy_helper.from_array(np.int64(axes), "axes"))
            inputs, stated = ([*node.input, "axes"], {}) if opset >= 18 else (node.input, {"axes": axes})
            graph.node.append(onnx.helper.make_node("ReduceMean", inputs, node.output, **stated))
        else:
            graph.node.append(node)
    inputs = [info for info in graph.input if info.name in {value.name for value in loaded.graph.inputs}]
    graph.ClearField("input")
    graph.input.extend(inputs)
    result.ir_version = max(4, min(result.ir_version, 10))
    return result


def as_relu(node, threshold, opset):
    return [onnx.helper.make_node("Relu", node.input[:1], node.output)], []


def as_standard_ops(node, threshold, opset):
    rank, axis = threshold.node.inputs[0].shape.rank(), threshold.axis().number
    return peers.standard_ops(
        node.input[0], node.output[0], threshold.table, axis, rank, opset, threshold.scale, threshold.bias
    )


def runner(session, count=1):
    (info,) = session.get_inputs()
    x = np.random.default_rng(0).random((count, *info.shape[1:]), np.float32)
    return functools.partial(session.run, None, {info.name: x.astype(np.int64) if "int64" in info.type else x})


def in_qonnx(model, feeds):
    """None for a model that qonnx cannot run."""
    run = functools.partial(execute_onnx, ModelWrapper(model, make_deepcopy=True), feeds)
    try:
        run = functools.partial(execute_onnx, run.args[0].transform(InferShapes()), feeds)
        run()
    except Exception:
        return None
    return run


def measure(models):
    streamlined, builds, ours = models["streamlined"], [], []
    for form in ("streamlined", "export", "lowered", "hardware"):
        mtop.Session(models[form], threads=1)  # compiles whatever is new
        start = time.perf_counter()
        session = mtop.Session(models[form], threads=1)
        builds.append(time.perf_counter() - start)
        ours.append(runner(session))
    floor = runner(peers.one_thread_session(with_thresholds_as(streamlined, as_relu), optimised=False))
    workaround = runner(peers.one_thread_session(with_thresholds_as(streamlined, as_standard_ops), optimised=True))
    theirs = in_qonnx(streamlined, ours[0].args[1])
    count = int(np.clip(0.4 / race(ours[0], seconds=0)[0], 8, 50_000))
    sets = [runner(mtop.Session(streamlined, threads=threads), count) for threads in (1, 2)]
    floor, workaround, one, two, own, *forms = race(floor, workaround, *sets, *ours, seconds=2)
    return {
        "floor": floor,
        "mtop": own / floor,
        "workaround": workaround / floor,
        "qonnx": race(theirs)[0] / floor if theirs else np.nan,
        "forms": [time / own for time in forms],
        "set": one / count / floor,
        "cores": one / two,
        "build": max(builds),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help="real models, in place of the built ones")
    parser.add_argument("--chart", help="draw the chart to this file")
    arguments, results = parser.parse_args(), {}
    os.environ["SANITIZE_QUANT_TENSORS"] = "0"
    print(processor())
    headers = [
        "floor, µs",
        "mtop",
        "standard ops",
        "qonnx",
        "data set",
        "two cores",
        "export",
        "lowered",
        "hardware",
        "load, s",
    ]
    table("Times over the floor; the speed-up from two cores; other forms over the streamlined one", "model", *headers)
    for name, models in families(arguments.folder):
        r = results[name] = measure(models)
        ratios = [r["mtop"], r["workaround"], r["qonnx"], r["set"], r["cores"], *r["forms"], r["build"]]
        row(
            name,
            f"{r['floor'] * 1e6:,.0f}",
            *("fails" if np.isnan(n) else f"{n:.2f}" if n < 10 else f"{n:.0f}" for n in ratios),
        )
    for peer, label in (("workaround", "standard ops"), ("qonnx", "qonnx")):
        gains = [r[peer] / r["mtop"] for r in results.values() if not np.isnan(r[peer])]
        mean = statistics.geometric_mean(gains)
        print(f"\nSpeed-up over {label}: {mean:.1f} in the geometric mean, at least {min(gains):.1f}")
    if arguments.chart:
        keys = {"mtop": "mtop", "mtop, per sample of a data set": "set", "standard ops": "workaround", "qonnx": "qonnx"}
        series = {label: [r[key] for r in results.values()] for label, key in keys.items()}
        bar_chart(arguments.chart, "time over the float floor's", list(results), series)


if __name__ == "__main__":
    main()
