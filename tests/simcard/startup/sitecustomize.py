"""Python runs this as it starts, if this folder is on PYTHONPATH. That is how child processes get the card."""

import os
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

# Only the package is loaded: with all of tests/ on the path, its modules could hide a user's own.
spec = spec_from_file_location("simcard", Path(__file__).resolve().parents[1] / "__init__.py")
simcard = sys.modules["simcard"] = module_from_spec(spec)
spec.loader.exec_module(simcard)

if os.environ.get("SIMULATED_CARD"):
    simcard.start()
