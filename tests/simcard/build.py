"""Compiles the C++ device for the installed torch, once for each version of either."""

import hashlib
import os
import runpy
import shutil
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

SOURCES = Path(__file__).with_name("cpp")
BUILT = Path(__file__).with_name("built")


class Unavailable(Exception):
    """The card cannot be simulated here. The message says why."""


@cache
def _torch() -> tuple[Path, dict]:
    """Returns torch's folder and its version file, without importing it."""
    spec = find_spec("torch")
    if spec is None:
        raise Unavailable("the simulated card needs torch")
    folder = Path(spec.origin).parent
    return folder, runpy.run_path(str(folder / "version.py"))


def _compiler() -> str:
    for name in (os.environ.get("CXX"), "c++", "g++", "clang++"):
        if name and shutil.which(name):
            return name
    raise Unavailable("the simulated card needs a C++ compiler, such as g++")


@cache
def library() -> Path:
    """Returns the path of the shared library, after building it if need be."""
    if sys.platform != "linux":
        raise Unavailable("the simulated card needs Linux")
    folder, version = _torch()
    if version.get("cuda") or version.get("hip"):
        raise Unavailable(f"the simulated card needs the CPU build of torch, and {version['__version__']} is for GPUs")
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(SOURCES.iterdir())) + bytes(folder))
    target = BUILT / f"{version['__version__']}-{digest.hexdigest()[:16]}.so"
    if not target.exists():
        _build(target, folder)
    return target


def _build(target: Path, torch: Path) -> None:
    import fcntl  # Windows lacks it, and must get as far as the message above.

    command = [_compiler(), "-std=c++20", "-O1", "-shared", "-fPIC", SOURCES / "device.cpp", f"-I{torch}/include"]
    command += [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
    BUILT.mkdir(exist_ok=True)
    with (BUILT / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if target.exists():  # Another process built it meanwhile.
            return
        print("Building the simulated card", file=sys.stderr)
        partial = target.with_suffix(".partial")
        done = subprocess.run([*command, "-o", partial], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"The simulated card does not compile:\n{done.stderr[-4000:]}")
        partial.replace(target)
