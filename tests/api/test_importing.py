import gc
import sys

import pytest

from snugtune.api.importing import imported


def test_the_collector_rests_during_an_import_and_is_left_as_it_was(tmp_path, monkeypatch):
    (tmp_path / "sound.py").write_text("import gc\ncollecting = gc.isenabled()")
    (tmp_path / "broken.py").write_text("1 / 0")
    monkeypatch.syspath_prepend(tmp_path)
    gc.unfreeze()  # as in a user's program
    assert not imported("sound").collecting
    del sys.modules["sound"]
    with pytest.raises(ZeroDivisionError):
        imported("broken")
    assert gc.isenabled()
    assert gc.get_freeze_count() == 0
