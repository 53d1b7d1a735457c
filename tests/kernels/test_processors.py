"""The kernels' tests again, compiled for each other processor that this one can stand in for."""

import platform

import llvmlite.binding
import pytest

from bench.variants import PROCESSORS, environment
from tests.helpers import python

LAYERS = "test_layer_kernel and not random"
ALL = f"(walks and not benchmarked) or test_float16_rounds or test_quant_matches or test_every_walk or ({LAYERS})"


@pytest.mark.parametrize("processor", PROCESSORS)
def test_on_other_processors(processor):
    needs = PROCESSORS[processor][2]
    if needs and (platform.machine() != "x86_64" or not llvmlite.binding.get_host_cpu_features()[needs]):
        pytest.skip(f"this machine cannot run {processor}")
    width = {"avx512": 64, "avx2-vnni": 32, "avx2": 32, "portable": 16}[processor]
    chosen = LAYERS if processor in ("avx512", "avx2-vnni") else ALL  # VNNI, or its lack, changes only the products
    code = f"""
        import pytest, mtop.kernels.jit.vectors as vectors
        assert vectors.VECTOR_BYTES == {width}
        raise SystemExit(pytest.main(["-q", "-x", "-p", "no:cacheprovider", "-k", "{chosen}"]))
    """
    python(code, **environment(processor))
