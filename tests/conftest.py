from functools import cache

import pytest
import tiny
import torch
import transformers
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")
torch.set_num_threads(1)
transformers.logging.disable_progress_bar()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA card")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """tiny_model(family, **config) is the folder of a random model, made once."""
    return cache(lambda family="llama", **changes: tiny.save(family, tmp_path_factory.mktemp(family), **changes))


@pytest.fixture(scope="session")
def shared():
    if not tiny.SHARED.is_dir():
        pytest.skip("needs the shared folder")
    return tiny.SHARED
