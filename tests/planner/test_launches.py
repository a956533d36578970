"""How many kernels a layer of Llama-3-8B launches in a training pass, forward and backward.

The traced pass is an update's first, which also joins the layer's adapters for the others.
"""

import pytest

import snugtune
from snugtune.spec.plan import Plan

EVEN, RAGGED, BRANCHED = ((2048,),) * 2, ((2047,), (2040,)), ((1024, 512, 512),) * 2


@pytest.mark.parametrize(("quantize", "most"), [("none", 37), ("nf4", 45), ("fp8", 45), ("int8", 41)])
def test_a_layers_launches_do_not_grow(quantize, most, real_shape):
    planned = snugtune.plan(model=real_shape("Llama-3.1-8B"), max_length=2048, gpu="h100", quantize=quantize)
    # These go to cuDNN, to `varlen_attn`, and to our kernel, after which one more launch sums over a group's heads.
    for shapes, more in (EVEN, 0), (RAGGED, 0), (BRANCHED, 1):
        layers = planned.planning.profiler.profile(shapes, Plan(chunk=4096), True).layers
        assert 20 < len(layers[16].operators) <= most + more
