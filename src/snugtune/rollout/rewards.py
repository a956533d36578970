"""The rewards that a job names: their functions, their weights and their names."""

import re
import sys
from collections.abc import Callable, Sequence
from importlib.util import module_from_spec, spec_from_file_location
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import Any
from zlib import crc32

from snugtune.data.records import counted
from snugtune.rollout.functions import described
from snugtune.spec.entries import PYTHON_OBJECT, entries, is_unsaved
from snugtune.spec.errors import InputError, nearest
from snugtune.spec.job import Job

LARGEST = 1e18  # a reward's square must fit float32
KINDS = "ppo and grpo need a function, file.py:function, or a reward or classifier run."
_FILE = re.compile(r"(.+\.py)(?::(.*))?", re.DOTALL)
_MODULES: dict[Path, tuple[bytes, ModuleType]] = {}  # each file that has been run, with what it held then


def rewards_of(job: Job) -> list[Any]:
    return [entry.source for entry in entries(job, "reward")]


def weights_of(job: Job) -> tuple[float, ...]:
    """A weight for each reward. Refuses any other number of them."""
    rewards, weights = len(rewards_of(job)), job.reward_weights
    if weights and not rewards:
        raise InputError("reward_weights is set, but the job has no reward. Give the rewards, or leave it out.")
    if weights and len(weights) != rewards:
        raise InputError(
            f"reward_weights has {counted(len(weights), 'weight')}, but the job has {counted(rewards, 'reward')}. "
            "Give a weight for each reward, in the same order."
        )
    if weights and not 0 < max(map(abs, weights)) < LARGEST:
        raise InputError(f"reward_weights must lie within ±{LARGEST:g}, and cannot all be 0.")
    return weights or (1.0,) * rewards


def distinct(names: Sequence[str]) -> list[str]:
    """The names, with _2, _3 and so on after any that is repeated."""
    found: list[str] = []
    for name in names:
        numbered = (f"{name}_{number}" for number in count(2))
        found.append(next(n for n in numbered if n not in found and n not in names) if name in found else name)
    return found


def names_a_run(reward: Any) -> bool:
    return isinstance(reward, str) and not is_unsaved(reward) and not _FILE.fullmatch(reward)


def function_of(reward: Any, field: str = "reward") -> Callable[..., Any] | None:
    """The function that one reward is or names; None where it names a run. Other `field`s are found the same way."""
    if callable(reward):
        return reward
    if not isinstance(reward, str):
        raise InputError(f"The reward cannot be a {type(reward).__name__}. {KINDS}")
    if is_unsaved(reward):
        name = reward.removeprefix(PYTHON_OBJECT)
        raise InputError(
            f"The {field} was the Python function {name}, which a job file cannot hold. Pass it again: "
            f"snugtune.train(..., {field}={name})."
        )
    found = _FILE.fullmatch(reward)
    if not found:
        return None
    path, name = Path(found[1]).absolute(), found[2] or ""
    if not path.is_file():
        raise InputError(f"There is no file {found[1]} to take the {field} from.")
    module = _imported(path)
    if not callable(getattr(module, name, None)):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        kind = "class" if field == "objective" else "function"
        cause = f'{found[1]} has no {kind} "{name}".{nearest(name, own)}' if name else f"Name the {field} {kind}."
        raise InputError(f"{cause} Write it as {found[1]}:{kind}; the file defines {', '.join(own) or 'none'}.")
    return getattr(module, name)


def _imported(path: Path) -> ModuleType:
    """Run once until it is edited, although checking, training and each of its rewards ask: it may load a model."""
    content = path.read_bytes()
    if path in _MODULES and _MODULES[path][0] == content:
        return _MODULES[path][1]
    # Files in different folders may have the same name.
    spec = spec_from_file_location(f"snugtune_reward_{path.stem}_{crc32(bytes(path)):x}", path)
    assert spec
    module = sys.modules[spec.name] = module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # it may import its neighbours, as a script can
    try:
        exec(compile(content, path, "exec"), vars(module))
    except Exception as error:
        raise InputError(f"{path} could not be imported: {described(error)}") from error
    finally:
        sys.path.remove(str(path.parent))
    _MODULES[path] = content, module
    return module
