import pytest
import torch

from snugtune.planner.tracer import Tracer


@pytest.mark.parametrize(
    ("call", "remembers"),
    [
        (lambda x: (x.T * 2,), True),
        (lambda x: x.max(0), True),
        (lambda x: (x.mul_(2),), True),
        (lambda x: (x[1:],), False),
        (lambda x: (torch.mul(x, 2, out=x),), True),
    ],
)
def test_a_remembered_meta_operator_gives_what_the_real_one_does(call, remembers):
    def described(x):
        return [(y.shape, y.stride(), y.dtype, y.untyped_storage() is x.untyped_storage()) for y in call(x)]

    expected, remembered, peaks = described(torch.ones(300, 5)), {}, set()
    x = torch.ones(300, 5, device="meta")
    for _ in range(2):
        with Tracer(remembered=remembered) as tracer:
            assert described(x) == expected
        peaks.add(tracer.peak)
    assert bool(remembered) == remembers and len(peaks) == 1
