"""Every decoder in the installed transformers, small and random, against transformers and PEFT. See tests/sweep.py.

python benchmarks/families.py [TYPE ...]           a line of JSON for each model type, then the counts
python benchmarks/families.py --plan [TYPE ...]    only `plan`, for an H100, at the size of the type's default config
python benchmarks/families.py --images [TYPE ...]  rows with images, beside the model's own processor; needs torchvision
"""

import argparse
import json
import os
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import redirect_stdout
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import transformers

import snugtune
from snugtune.spec.errors import first_line

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
import image_sweep
import sweep

SECONDS = 300  # For one model type.


class LeftOut(Exception):
    """It is no decoder, or transformers itself could not train a small one on text."""


def small_model(kind: str, folder: Path) -> None:
    try:
        sweep.save_default(kind, folder)
    except Exception as error:
        raise LeftOut(first_line(error)) from None
    if transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder:
        raise LeftOut("it is an encoder-decoder")


def trained(kind: str, architecture: str, work: Path) -> str:
    small_model(kind, work / "base")
    return sweep.judge(architecture, work / "base", work)


def pictured(kind: str, architecture: str, work: Path) -> str:
    try:
        image_sweep.save(kind, work / "base")
    except Exception as error:
        raise LeftOut(first_line(error)) from None
    return image_sweep.judge(architecture, work / "base", work)


def planned(kind: str, architecture: str, work: Path) -> str:
    try:
        config = transformers.AutoConfig.for_model(kind, architectures=[architecture])
        with torch.device("meta"):
            getattr(transformers, architecture)(config).config.save_pretrained(work)
    except Exception as error:
        raise LeftOut(first_line(error)) from None
    blueprint = snugtune.plan(model=str(work), gpu="h100", max_length=512, host_memory="4096GiB").planning.blueprint
    return sweep.path_of(blueprint)


def report(kind: str, architecture: str, how: Callable[[str, str, Path], str], pipe: Connection) -> None:
    with Path(os.devnull).open("w") as silence, tempfile.TemporaryDirectory() as work:
        os.dup2(silence.fileno(), 1)
        os.dup2(silence.fileno(), 2)
        try:
            path = how(kind, architecture, Path(work))
            result = "planned" if how is planned else "right", path
        except LeftOut as error:
            result = "left out", str(error)
        except sweep.Wrong as error:
            result = "wrong", first_line(error)
        except snugtune.SnugtuneError as error:
            result = "refused", first_line(error)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            frames = frames[-1:] + [frame for frame in frames if "/snugtune/" in frame.filename][-1:]
            places = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
            result = "failed", f"{type(error).__name__}: {first_line(error)} ({places})"
    pipe.send(result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("types", nargs="*", metavar="TYPE")
    parser.add_argument("--plan", action="store_true")
    parser.add_argument("--images", action="store_true")
    given = parser.parse_args()
    how = pictured if given.images else planned if given.plan else trained
    types = (image_sweep if given.images else sweep).model_types()
    if unknown := set(given.types) - set(types):
        parser.error(f"transformers has no language model of the types {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as work, redirect_stdout(sys.stderr):  # Each process then has the imports.
        trained("llama", "LlamaForCausalLM", Path(work))
    counts, context = Counter[str](), get_context("fork")
    for kind in given.types or types:
        began, (ours, theirs) = time.monotonic(), context.Pipe()
        process = context.Process(target=report, args=(kind, types[kind], how, theirs))
        process.start()
        process.join(SECONDS)
        verdict, detail = ours.recv() if ours.poll() else ("failed", "its process ended or ran out of time")
        process.kill()
        counts[verdict] += 1
        seconds = round(time.monotonic() - began)
        print(json.dumps({"type": kind, "verdict": verdict, "detail": detail, "seconds": seconds}), flush=True)
    print(json.dumps({"transformers": transformers.__version__, **counts}))


if __name__ == "__main__":
    main()
