import converter_stand_in
import pytest
import runs

from snugtune.model.export import Merged


@pytest.fixture(scope="package")
def run(tiny_model, tmp_path_factory):
    return runs.train(tiny_model(), tmp_path_factory.mktemp("shipped"), max_steps=1, eval_fraction=0)


@pytest.fixture
def llama_cpp(tmp_path_factory):
    return converter_stand_in.install(tmp_path_factory.mktemp("llama.cpp"), quantizer=True)


@pytest.fixture
def no_merging(monkeypatch):
    monkeypatch.setattr(Merged, "write", lambda *_: pytest.fail("The weights were merged before the refusal."))
