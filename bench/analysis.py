"""The time of the analysis: scaled integers and layers for every tensor, and then each layer's step functions."""

import time

from bench import networks
from bench.timing import processor, row, table
from mtop.analysis.layers import whole_graph
from mtop.analysis.terms import Layer, upstream
from mtop.runtime.network import Network


def layers_of(model):
    terms = whole_graph(model)
    return [term for term in upstream([terms[y] for y in model.graph.outputs]) if isinstance(term, Layer)]


def with_tables(model):
    return [layer.curve.stairs for layer in layers_of(model)]


def seconds(function, model):
    """Of processor time, since the analysis runs on one thread; the better of two runs."""
    times = []
    for _ in range(2):
        start = time.process_time()
        function(model)
        times.append(time.process_time() - start)
    return min(times)


def measure(name, model):
    lowered = Network.of(model).model
    nodes, layers, tables = len(model.graph.node), seconds(layers_of, lowered), seconds(with_tables, lowered)
    row(name, f"{nodes:,}", f"{layers:.2f}", f"{1e6 * layers / nodes:,.0f}", f"{tables:.2f}")


def main():
    print(processor())
    table("Seconds for a lowered graph", "model", "nodes", "layers", "microseconds a node", "with step functions")
    for form in ("export", "streamlined"):
        measure(f"ResNet-50, 224, 4 bits, {form}", networks.resnet(form, depth=50))
    for depth in (20, 200, 2000):
        measure(f"{depth:,} narrow dense layers, export", networks.mlp("export", [8] * depth, inputs=8))


if __name__ == "__main__":
    main()
