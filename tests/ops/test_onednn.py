import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from snugtune.ops import onednn
from snugtune.ops.plain import Plain

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
LAYOUTS = {
    "rows": lambda height, width: torch.randn(height + 1, width)[1:],
    "columns": lambda height, width: torch.randn(width, height).T,
    "slice": lambda height, width: torch.randn(height, width + 5)[:, 2:-3],
}
sides, layouts = st.sampled_from([1, 2, 17, 256, 601]), st.sampled_from(list(LAYOUTS))


@given(sides, sides, sides, layouts, layouts, st.one_of(st.none(), layouts))
def test_any_layout_gives_the_product_in_float64(m, k, n, left, right, onto):
    torch.manual_seed(0)
    a, b, start = LAYOUTS[left](m, k), LAYOUTS[right](k, n), onto and LAYOUTS[onto](m, n)
    expected = a.double() @ b.double() + (start if onto else 0)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"beats_mkl": lambda: True, "LEAST_WORK": 0, "LEAST_WEIGHT": 0, "SPARE": 1}.items():
            patch.setattr(onednn, name, value)
        found = Plain().matmul(a, b, start)
    assert tiny.distance(found, expected) < 1e-5
    assert not onto or found is start


def test_only_large_products_without_a_gradient_go_to_it(monkeypatch):
    monkeypatch.setattr(onednn, "beats_mkl", lambda: True)
    a, b = torch.ones(200, 256), torch.ones(256, 256)
    assert onednn.pays(a, b) and onednn.matmul(a, b, None).eq(256).all()
    assert not (onednn.pays(a[:8], b) or onednn.pays(a, b, rare=True) or onednn.pays(a.double(), b.double()))
    assert Plain().matmul(a, b.requires_grad_()).requires_grad


def test_one_row_goes_to_it_only_for_a_large_weight(monkeypatch):
    monkeypatch.setattr(onednn, "beats_mkl", lambda: True)
    row, weight = torch.ones(1, 512), torch.ones(512, 512)
    assert onednn.pays(row, weight.T) and Plain().matmul(row, weight.T).eq(512).all()
    assert not (onednn.pays(row, weight[:256].T) or onednn.pays(row, weight.T, rare=True) or onednn.pays(row, weight))
    assert Plain().matmul(row[:0], weight.T).shape == (0, 512)
