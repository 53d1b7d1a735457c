"""Every layer of FINN's that mtop defines, and why it leaves out the others."""

import onnx_ir as ir

from mtop.ops.finn import (
    activations,
    attention,
    containers,
    elementwise,
    images,
    normalization,
    patches,
    polynomials,
    pools,
    products,
    selection,
    shuffles,
    streams,
)
from mtop.ops.finn.layer import DOMAINS

LAYERS = (
    *activations.LAYERS,
    *attention.LAYERS,
    *containers.LAYERS,
    *elementwise.LAYERS,
    *images.LAYERS,
    *normalization.LAYERS,
    *patches.LAYERS,
    *polynomials.LAYERS,
    *pools.LAYERS,
    *products.LAYERS,
    *selection.LAYERS,
    *shuffles.LAYERS,
    *streams.LAYERS,
)

# Besides these, every name that ends in _Batch is from before FINN 0.10.
_RETIRED = (
    "MatrixVectorActivation",
    "VectorVectorActivation",
    "ConvolutionInputGenerator1D",
    "Thresholding_Binary_Search",
    "checksum",
)
_NO_FUNCTION = {
    "NodeContainer": "it switches between networks at run time",
    "RemoveDataPath": "it discards its data",
}


def why_unsupported(node: ir.Node) -> str | None:
    """For a node that has no definition: the reason, if it is a layer that is left out on purpose."""
    name = node.op_type.removesuffix("_rtl")
    if node.domain not in DOMAINS:
        return None
    if name in _RETIRED or name.endswith("_Batch"):
        return "this name is from before FINN 0.10, so convert the network with a later FINN"
    return _NO_FUNCTION.get(name)
