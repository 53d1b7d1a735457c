"""Seeded small graphs of the ops that the passes rewrite, with a numpy evaluation of their own."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from qonnx.custom_op.general.intquant import int_quant

from tests.helpers import QONNX, definition

F = np.float32
_BINARY = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}
_KINDS = [
    *_BINARY,
    *_BINARY,
    "Neg",
    "Relu",
    "Clip",
    "Transpose",
    "Transpose",
    "Pad",
    "Quant",
    "BipolarQuant",
    "MultiThreshold",
    "MultiThreshold",
    "MatMul",
    "MaxPool",
]


class RandomGraph:
    """`values` holds each tensor for all samples, stacked in front."""

    def __init__(self, seed, samples=24):
        self.rng = rng = np.random.default_rng(seed)
        shape = rng.integers(1, 4, rng.integers(2, 5)).tolist()
        self.x = (rng.integers(-16, 17, (samples, *shape)) / 4).astype(F)
        self.x[samples // 2 :] *= rng.uniform(0.5, 1.5, self.x[samples // 2 :].shape).astype(F)
        self.values, self.nodes, self.weights = {"x": self.x}, [], []
        with np.errstate(all="ignore"):
            for _ in range(rng.integers(2, 12)):
                self._grow()
        names = list(self.values)[1:]
        self.outputs = list(dict.fromkeys([names[-1], *rng.choice(names, rng.integers(0, 3))]))
        ends = [
            [helper.make_tensor_value_info(n, 1, self.values[n].shape[1:]) for n in side]
            for side in (["x"], self.outputs)
        ]
        opsets = [helper.make_opsetid("", 13), helper.make_opsetid(QONNX, 1)]
        self.model = helper.make_model(
            helper.make_graph(self.nodes, "g", *ends, self.weights), opset_imports=opsets, ir_version=8
        )
        onnx.checker.check_model(self.model)

    def _constant(self, data):
        self.weights.append(numpy_helper.from_array(np.asarray(data), f"c{len(self.weights)}"))
        return self.weights[-1].name

    def _numbers(self, shape, pool):
        """One number, or one for each index of some axis."""
        axis = self.rng.integers(len(shape))
        lengths = () if self.rng.random() < 0.6 else (shape[axis], *[1] * (len(shape) - 1 - axis))
        return np.asarray(self.rng.choice(F(pool), lengths))

    def _grow(self):
        rng, names = self.rng, list(self.values)
        name = names[-1] if rng.random() < 0.75 else rng.choice(names)
        x, op, stated, more = self.values[name], str(rng.choice(_KINDS)), {}, []
        shape, inputs = x.shape[1:], [name]
        if op.endswith("Quant") and np.isnan(x).any():  # thresholds count NaN as 0
            op = "Neg"
        if op == "MaxPool" and (len(shape) != 3 or shape[2] < 2 or np.isnan(x).any()):
            op = "Relu"
        if op == "MaxPool":
            stated, y = {"kernel_shape": [2]}, np.maximum(x[..., 1:], x[..., :-1])
        elif op in _BINARY:
            other = rng.choice([n for n in names if self.values[n].shape == x.shape])
            data = self.values[other] if rng.random() < 0.3 else self._numbers(shape, [0, 1, 1, -1, 0.5, -0.3, 3, 2])
            inputs.append(other if data is self.values[other] else self._constant(data))
            step = rng.choice([1, 1, -1])
            inputs, y = inputs[::step], _BINARY[op](*[x, data][::step])
        elif op in ("Neg", "Relu"):
            y = -x if op == "Neg" else np.where(x < 0, F(0), x)
        elif op == "Clip":
            more, y = [F(-1), F(1.5)], np.where(x < -1, F(-1), np.where(x > 1.5, F(1.5), x))
        elif op == "Transpose":
            stated = {"perm": rng.permutation(len(shape)).tolist()}
            y = x.transpose(0, *(k + 1 for k in stated["perm"]))
        elif op == "Pad":
            pads = rng.integers(0, 2, (2, len(shape)))
            more, y = [pads.ravel(), F(2)], np.pad(x, [(0, 0), *pads.T], constant_values=2)
        elif op == "Quant":
            stated = {
                "signed": int(rng.integers(2)),
                "narrow": int(rng.integers(2)),
                "rounding_mode": rng.choice(["ROUND", "FLOOR"]),
            }
            more = [
                self._numbers(shape, [0.5, 0.3, 1, -0.25]),
                F(rng.choice([0, 0, 1])),
                np.array(rng.integers(2, 5), F),
            ]
            y = int_quant(x, *more, *stated.values())
        elif op == "BipolarQuant":
            more = [self._numbers(shape, [1, 0.3, -2])]
            y = np.where(x >= 0, F(1), F(-1)) * more[0]
        elif op == "MatMul":  # one term in each sum, so that no order can matter
            more = [np.diag(rng.choice(F([1, -2, 0.7]), shape[-1]))]
            y = (x[..., None] * more[0]).sum(axis=-2) + F(0)
        else:
            axis, scale, bias = int(rng.integers(len(shape))), rng.choice([1, 1, 2, -0.5]), rng.choice([0.0, -1, 0.5])
            more = [(rng.integers(-8, 9, (rng.choice([1, shape[axis]]), 3)) / 4).astype(F)]
            stated = {"axis": axis, "out_scale": float(scale), "out_bias": float(bias), "out_dtype": "FLOAT32"}
            y = definition(x, more[0], axis + 1, scale, bias)
        domain, result = QONNX if op.endswith(("Quant", "Threshold")) else "", f"v{len(names)}"
        self.nodes.append(
            helper.make_node(op, [*inputs, *map(self._constant, more)], [result], domain=domain, **stated)
        )
        self.values[result] = y.astype(F)
