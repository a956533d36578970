"""llama.cpp's converter and its quantiser, each run in a process of its own."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from snugtune.model.saving import write_json
from snugtune.shipping import release
from snugtune.shipping.release import SCRIPT
from snugtune.spec.errors import InputError, NoConverter, SnugtuneError
from snugtune.storage.listing import read_object

QUANTIZER = "llama-quantize"
OUTTYPES = {"bfloat16": "bf16", "float16": "f16", "float32": "f32"}
_BY_CONVERTER = "q8_0"  # Every other quantisation needs the quantiser.
_BUILDS = (".", "bin", "build/bin", "build/bin/Release")
_PACKAGES = {"google": "protobuf", "yaml": "pyyaml", "mistral_common": "mistral-common"}
_ELSE = "Give a newer llama.cpp as --llama-cpp, or export without --format gguf."


@dataclass(frozen=True)
class LlamaCpp:
    """The programs that make one kind of GGUF file. `quantizer` is None where the converter is enough."""

    converter: Path
    quantize: str | None
    quantizer: Path | None

    @classmethod
    def find(cls, given: Path | None, quantize: str | None, fetch: bool, say: Callable[[str], None]) -> "LlamaCpp":
        """In the `given` folder, or else in the user's cache. The quantiser may also be on the PATH."""
        folder = given.expanduser().absolute() if given else release.PINNED.folder
        if given and not (folder / SCRIPT).is_file():
            raise InputError(
                f"There is no {SCRIPT} in {given}. Give a clone of llama.cpp as --llama-cpp, or leave that out and "
                "pass --fetch-converter."
            )
        quantizer = _quantizer(folder, quantize) if quantize not in (None, _BY_CONVERTER) else None
        if not (folder / SCRIPT).is_file():
            if not fetch:
                raise NoConverter(f"A GGUF file needs {release.PINNED}.")
            say(f"Fetching {release.PINNED}.")
            release.PINNED.fetch()
        return cls(folder / SCRIPT, quantize, quantizer)

    def try_out(self, model: Path) -> None:
        """Convert the config and the tokenizer alone, which shows a missing package or an unknown family."""
        self._convert(model, model / "vocabulary.gguf", "--vocab-only")

    def convert_tower(self, model: Path, file: Path, dtype: str) -> None:
        """llama.cpp keeps the vision tower in a file of its own."""
        self._convert(model, file, "--outtype", OUTTYPES[dtype], "--mmproj")

    def convert(self, model: Path, file: Path, dtype: str, name: str) -> None:
        """The folder `model` is used up, so that the disk never holds three copies of the weights."""
        first = file.with_name("unquantized.gguf") if self.quantizer else file
        outtype = _BY_CONVERTER if self.quantize == _BY_CONVERTER else OUTTYPES[dtype]
        self._convert(model, first, "--outtype", outtype, f"--model-name={name}")
        shutil.rmtree(model)
        if self.quantizer:
            done = _run(self.quantizer, first, file, str(self.quantize).upper())
            if done.returncode or not file.is_file():
                raise _failed(QUANTIZER, done)
            first.unlink()

    def _convert(self, model: Path, file: Path, *options: str) -> None:
        _without_code(model)
        _list_added_tokens(model)
        done = _run(sys.executable, self.converter, model, "--outfile", file, *options)
        if done.returncode or not file.is_file():
            raise _refusal(done.stdout) or _failed("llama.cpp's converter", done)


def _quantizer(folder: Path, quantize: str | None) -> Path:
    places = os.pathsep.join([*(str(folder / build) for build in _BUILDS), *os.get_exec_path()])
    found = shutil.which(QUANTIZER, path=places)
    if not found:
        raise InputError(
            f"{quantize} needs the program {QUANTIZER}, which is neither on the PATH nor built in --llama-cpp.\n"
            f"Install llama.cpp (conda-forge has it), or pass --quantize {_BY_CONVERTER}, which does without it."
        )
    done = _run(found, "--help")  # It exits with 1 after its help, so only the dynamic loader's status tells.
    if done.returncode not in (0, 1):
        raise _failed(found, done)
    return Path(found).absolute()


def _without_code(model: Path) -> None:
    """For some families the converter trusts remote code, so it is given none, and no pointer to any."""
    for path in model.glob("*.py"):
        path.unlink()
    for path in model.glob("*config.json"):
        fields = read_object(path)
        if fields.pop("auto_map", None):
            write_json(path, fields)


def _list_added_tokens(model: Path) -> None:
    """Beside a SentencePiece model, the converter looks for added tokens only in the tokenizer's config."""
    added = read_object(model / "tokenizer.json").get("added_tokens") if (model / "tokenizer.model").is_file() else None
    if added:
        config = model / "tokenizer_config.json"
        listed = {str(token.pop("id")): token for token in added}
        write_json(config, {"added_tokens_decoder": listed} | read_object(config))


def _run(*words: str | Path) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            words,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUTF8": "1"},
            encoding="utf-8",
            errors="replace",
        )
    except OSError as error:
        raise InputError(f"{words[0]} could not be started ({error.strerror}). Install it again.") from None


def _refusal(log: str) -> InputError | None:
    """The failures that users can mend, in their words."""
    last = log.strip().rpartition("\n")[2]
    if missing := re.search(r"No module named '(\w+)", last):
        if missing[1] == "conversion":
            return InputError(f"{SCRIPT} needs the rest of llama.cpp's tree. Give a whole clone as --llama-cpp.")
        package = _PACKAGES.get(missing[1], missing[1])
        return InputError(
            f"llama.cpp's converter needs the Python package {package}.\n"
            f"Install it: {shlex.quote(sys.executable)} -m pip install {package}"
        )
    if unknown := re.search(r"Model (\w+) is not supported", last):
        return InputError(f"llama.cpp's converter does not know the architecture {unknown[1]}.\n{_ELSE}")
    if "pre-tokenizer was not recognized" in last:
        return InputError(
            "llama.cpp's converter does not know this model's tokenizer. It knows one by how it splits a sample "
            f"text, which added tokens can change.\n{_ELSE}"
        )
    return None


def _failed(program: str, done: subprocess.CompletedProcess[str]) -> SnugtuneError:
    how = f"failed with status {done.returncode}" if done.returncode else "wrote no file"
    if done.returncode < 0:
        how = f"was ended by signal {-done.returncode}" + " (perhaps for lack of memory)" * (done.returncode == -9)
    last = done.stdout.strip().rpartition("\n")[2][:500]
    return SnugtuneError(f"{program} {how}, so nothing was exported." + f" It last said:\n{last}" * bool(last))
