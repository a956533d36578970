import gc
import os
import tempfile
from functools import cache
from pathlib import Path

import pytest
import simcard
from hypothesis import settings

# With SIMULATED_CARD set, this run is for the card tests alone. The card must be there before torch is imported.
DEFAULT_CARD = os.environ.get("SIMULATED_CARD")
if DEFAULT_CARD and not simcard.why_unavailable():
    simcard.start()
    simcard.state.listen_to_children()

# The tests neither read nor change the user's caches, except for Hugging Face's downloads.
CACHE = tempfile.TemporaryDirectory(prefix="snugtune-cache-")
os.environ.setdefault("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "huggingface")))
os.environ["XDG_CACHE_HOME"] = CACHE.name

gc.disable()  # until the tests are collected, since importing makes only objects that last

import shapes  # noqa: E402
import tiny  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402

from snugtune.api import comparison  # noqa: E402
from snugtune.engine import hardware  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")
torch.set_num_threads(1)
transformers.logging.disable_progress_bar()
comparison.NEW_TOKENS = 8  # Every run writes answers before and after, which would take longer than its updates.


def pytest_addoption(parser):
    parser.addoption("--no-card-tests", action="store_true", help="leave out the tests that need a card")
    parser.addoption("--exhaustive", action="store_true", help="also run the long sweeps")


def pytest_collection_finish():
    gc.enable()


def pytest_unconfigure():
    CACHE.cleanup()
    gc.unfreeze()


@pytest.hookimpl(tryfirst=True)  # The marks must be there before `-m` looks at them.
def pytest_collection_modifyitems(config, items):
    kept, left_out = [], []
    for item in items:
        if "simulate" in item.fixturenames:
            item.add_marker("simulated")
        if "triton" in item.fixturenames or any(map(item.get_closest_marker, ("real_card", "simulated"))):
            item.add_marker("gpu")
        unwanted = config.getoption("--no-card-tests") if item.get_closest_marker("gpu") else DEFAULT_CARD
        unwanted = unwanted or (item.get_closest_marker("exhaustive") and not config.getoption("--exhaustive"))
        (left_out if unwanted else kept).append(item)
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept


def pytest_runtest_setup(item):
    if not item.get_closest_marker("gpu"):
        return
    if item.get_closest_marker("real_card") and (simcard.running() or not torch.cuda.is_available()):
        pytest.skip("needs a real card: true speed, Inductor, a rival process or the real allocator's figures")
    if not torch.cuda.is_available():
        pytest.skip(f"needs a card: {simcard.why_unavailable() or 'use ./run test, or set SIMULATED_CARD=h100'}")
    if item.get_closest_marker("simulated") and not simcard.running():
        pytest.skip("needs the simulated card")


@pytest.fixture(autouse=True)
def _fresh_start():
    gc.collect()  # An earlier test's models would still count as used memory.
    # Every run ends with a collection. Walking the libraries' million objects would take longer than a tiny run does.
    gc.freeze()
    if simcard.running():
        simcard.use(DEFAULT_CARD)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A test on the simulated card fails if the card has noticed a fault. One that expects faults clears them."""
    result = yield
    if simcard.running():
        torch.cuda.synchronize()
        if simcard.faults:
            pytest.fail("\n  ".join(["The simulated card noticed faults:", *simcard.faults]), pytrace=False)
    return result


@pytest.fixture
def simulate():
    """simulate(name, memory=None) switches to that simulated card."""
    return simcard.use


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """tiny_model(family, **config) is the folder of a random model, made once."""
    return cache(lambda family="llama", **changes: tiny.save(family, tmp_path_factory.mktemp(family), **changes))


@pytest.fixture(scope="session")
def real_shape(tmp_path_factory):
    """real_shape(name) is a folder with the config of one of `shapes.SHAPES`, and no weights."""
    return cache(lambda name: shapes.save(name, tmp_path_factory.mktemp("shape")))


@pytest.fixture(scope="session")
def shared():
    if not tiny.SHARED.is_dir():
        pytest.skip("needs the shared folder")
    return tiny.SHARED


@pytest.fixture
def triton():
    """The card, real or simulated, and the 16-bit dtype for its Triton kernels."""
    pytest.importorskip("triton")
    if not hardware.this_card().abilities.triton_matmul:
        pytest.skip("needs Ampere or newer")
    return tiny.card(torch.bfloat16), torch.bfloat16
