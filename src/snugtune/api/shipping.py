"""`snugtune export` in either format, and onwards to the hub. All that can be refused is refused first."""

import shlex
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snugtune.api import exporting
from snugtune.api.destination import check_target, publish
from snugtune.api.trained import Trained
from snugtune.model.export import Merged
from snugtune.model.published import GENERATION, stop_tokens
from snugtune.report.card import model_card
from snugtune.report.text import plain
from snugtune.shipping.llama_cpp import OUTTYPES, LlamaCpp
from snugtune.shipping.modelfile import MODELFILE, modelfile
from snugtune.shipping.upload import Upload
from snugtune.spec.errors import InputError, nearest
from snugtune.spec.run_files import RECORD
from snugtune.spec.sizes import GiB, show_size
from snugtune.spec.using import FORMATS, GGUF_TYPES
from snugtune.storage.listing import read_object

# A smaller model is merged in about the time that the converter takes to start, so a trial would only slow it down.
TRIED_FROM = GiB
_TOWER = "mmproj.gguf"


@dataclass(frozen=True)
class Shipment:
    """The options of `Run.export`."""

    out: Path
    format: str
    dtype: str | None
    quantize: str | None
    llama_cpp: Path | None
    fetch_converter: bool
    push: str | None
    public: bool
    overwrite: bool
    check: bool

    def __post_init__(self) -> None:
        for name, value, known in (("format", self.format, FORMATS), ("quantize", self.quantize, GGUF_TYPES)):
            if value is not None and value not in known:
                raise InputError(f'{name} cannot be "{value}".{nearest(str(value), known)} Give {", ".join(known)}.')
        for name in ("quantize", "llama_cpp", "fetch_converter"):
            if getattr(self, name) and self.format != "gguf":
                raise InputError(f"--{name.replace('_', '-')} is for a GGUF file. Add --format gguf.")
        if self.public and self.push is None:
            raise InputError("--public is for an upload. Add --push with the model's name on the hub.")

    @property
    def target(self) -> Path:
        return self.out.expanduser().resolve()


def ship(trained: Trained, asked: Shipment, summary: dict[str, Any]) -> dict[str, Any]:
    if asked.format == "gguf" and not trained.job.task_spec.generates:
        raise InputError(
            "This model gives scores and writes no text, and only a model that writes is exported as GGUF. "
            "Export it without --format gguf."
        )
    check_target(trained, asked.target, asked.overwrite)
    upload = None if asked.push is None else Upload(asked.push, asked.public, asked.overwrite)

    def ready(merged: Merged) -> None:
        if upload:
            upload.create()

    if asked.format == "gguf":
        result = _export_gguf(trained, asked, summary, ready)
    else:
        result = exporting.export(trained, asked.out, asked.dtype, asked.overwrite, asked.check, summary, ready)
    if upload:
        _say(f"Uploading to {upload.name}.")
        result |= {"url": upload.send(asked.target), "private": not asked.public}
    return result


def _export_gguf(
    trained: Trained, asked: Shipment, summary: dict[str, Any], ready: Callable[[Merged], None]
) -> dict[str, Any]:
    """An ordinary export is made and checked within the unfinished folder, and is then converted."""
    llama_cpp = LlamaCpp.find(asked.llama_cpp, asked.quantize, asked.fetch_converter, _say)
    name, result = plain(asked.target.name).plain, {}

    def write(folder: Path) -> None:
        def prepare(merged: Merged) -> None:
            if 2 * merged.bytes > (free := shutil.disk_usage(folder).free):
                raise InputError(
                    f"The merged model and its GGUF file take up to {show_size(2 * merged.bytes)}, and {asked.out} "
                    f"has {show_size(free)} free. Free some."
                )
            if merged.bytes >= TRIED_FROM:
                model.mkdir()
                merged.write_small_files(model)
                llama_cpp.try_out(model)
                shutil.rmtree(model)
            ready(merged)

        folder.mkdir()
        model = folder / "model"
        result.update(exporting.export(trained, model, asked.dtype, False, asked.check, summary, prepare))
        kind = (asked.quantize or OUTTYPES[result["dtype"]]).upper()
        file, generation = folder / f"model-{kind}.gguf", read_object(model / GENERATION)
        ends = read_object(model / RECORD)["end_tokens"]
        stops = list(dict.fromkeys([*ends, *stop_tokens(generation.get("eos_token_id"))]))
        tower, length = _TOWER if trained.source.record.get("images") else "", trained.job.max_length or 0
        made = modelfile(file.name, trained.tokenizer, trained.format, stops, generation, length, bool(tower))
        (folder / MODELFILE).write_text(made.text, encoding="utf-8", newline="\n")
        _say(f"Converting to {kind} with llama.cpp.")
        if tower:
            llama_cpp.convert_tower(model, folder / tower, result["dtype"])
            result["tower_file"] = str(asked.out / tower)
        llama_cpp.convert(model, file, result["dtype"], name)
        card = model_card(trained.source, kind, name, summary, commands=_commands(trained, file.name, tower, ends))
        (folder / "README.md").write_text(card, encoding="utf-8")
        result.update(out=str(asked.out), file=str(asked.out / file.name), type=kind, bytes=file.stat().st_size)
        result["ollama_limits"] = made.limits

    publish(asked.target, write)
    return result


def _commands(trained: Trained, file: str, tower: str, ends: list[int]) -> str:
    """The GGUF file names only the tokenizer's own end token, so llama.cpp is told of any other that ends a turn."""
    words = ["llama-server", "-m", file, *["--mmproj", tower] * bool(tower), "--jinja"]
    if ends and ends[0] != trained.tokenizer.eos_token_id:
        words += ["--override-kv", f"tokenizer.ggml.eot_token_id=int:{ends[0]}"]
    return f"{shlex.join(words)}\nollama create my-model -f {MODELFILE} && ollama run my-model"


def _say(text: str) -> None:
    print(plain(text).plain, file=sys.stderr, flush=True)
