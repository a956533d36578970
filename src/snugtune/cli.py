"""The command line. Its flags are the Job's fields; what a command needs is imported when it runs."""

import argparse
import gc
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout, suppress
from functools import partial
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn, TextIO, get_args, get_origin

import yaml
from rich.console import Console

import snugtune
from snugtune.api.importing import imported
from snugtune.data.records import counted
from snugtune.engine.streams import lasting_stderr, open_standard_streams
from snugtune.flags import Parser, Several, Switch, take_back
from snugtune.private.argparse import flags_of
from snugtune.report import results
from snugtune.report.talking import talk
from snugtune.report.text import plain
from snugtune.spec.entries import Entry
from snugtune.spec.errors import InputError, NoConverter, SnugtuneError, nearest
from snugtune.spec.job import Job, unknown_option
from snugtune.spec.using import CHATTING, EVALUATING, FORMATS, GGUF_TYPES, PREDICTING

_SOURCES = ("data", "eval_data", "reward")
_MAPPINGS = ("template_options", "prices")


class Outcome(NamedTuple):
    """A command's result: how to give it as JSON, how to show it on a terminal, and its exit status."""

    json: Callable[[], Any]
    show: Callable[[Console], object] = lambda console: None
    status: int = 0


def _fields(arguments: argparse.Namespace, names: Sequence[str] = tuple(Job.model_fields)) -> dict[str, Any]:
    return {name: _value(name, given) for name, given in vars(arguments).items() if name in names}


def _value(name: str, given: Any) -> Any:
    """A flag's words as the Job takes them. On the command line, data is never rows."""
    if not isinstance(given, list) or name in _MAPPINGS:
        return given
    if name not in _SOURCES:
        return ",".join(given)
    if name == "reward":
        return given if len(given) > 1 else given[0]
    named = [_weighted(word) if word.startswith("{") and not os.path.lexists(word) else word for word in given]
    return [Entry(each) if isinstance(each, str) else each for each in named] if len(named) > 1 else named[0]


def _weighted(word: str) -> Any:
    with suppress(yaml.YAMLError, RecursionError):
        if isinstance(entry := yaml.safe_load(word), dict) and "path" in entry:
            return entry
    raise InputError(f"{word} is no source. Write one with a weight as '{{path: a.jsonl, weight: 2}}'.")


def _job(arguments: argparse.Namespace) -> Job:
    return Job.read(arguments.job, **_fields(arguments))


def _train(arguments: argparse.Namespace) -> Outcome:
    run = snugtune.train(_job(arguments))
    return Outcome(lambda: run.summary | {"out": str(run.path)})


def _plan(arguments: argparse.Namespace) -> Outcome:
    report = snugtune.plan(_job(arguments))
    return Outcome(report.to_json, lambda console: console.print(report), int(not report.fits))


def _data(arguments: argparse.Namespace) -> Outcome:
    job = _job(arguments)
    inputs = imported("snugtune.api.setup").open_to_inspect(job)
    from snugtune.report.data import describe, show

    description = describe(inputs.data, inputs.tokenizer)
    return Outcome(lambda: description, lambda console: show(description, console))


def _eval(arguments: argparse.Namespace) -> Outcome:
    rows = _value("data", arguments.data)
    metrics = snugtune.Run(arguments.folder).evaluate(rows, base=arguments.base, **_fields(arguments, EVALUATING))
    return Outcome(lambda: metrics, partial(results.show_evaluation, metrics))


def _predict(arguments: argparse.Namespace) -> Outcome:
    rows = arguments.text or _value("data", arguments.data)
    if arguments.image and not arguments.text:
        raise InputError("--image goes with --text. In a file, each row names its own images.")
    if arguments.image:
        rows, arguments.image_column = [{"prompt": text, "images": arguments.image} for text in rows], "images"
    run, options = snugtune.Run(arguments.folder), _fields(arguments, PREDICTING)
    if arguments.file:
        count = run.write_predictions(rows, arguments.file, overwrite=arguments.overwrite, **options)
        said = plain(f"Wrote {counted(count, 'row')} to {arguments.file}.")
        return Outcome(
            lambda: {"out": arguments.file, "rows": count}, lambda console: console.print(said, soft_wrap=True)
        )
    predictions = partial(run.predictions, rows, **options)
    return Outcome(predictions, partial(results.show_predictions, predictions, single=len(arguments.text or ()) == 1))


def _chat(arguments: argparse.Namespace) -> Outcome:
    chat = snugtune.Run(arguments.folder).chat(arguments.system, arguments.tools, **_fields(arguments, CHATTING))
    return Outcome(lambda: list(talk(chat, None)), lambda console: list(talk(chat, console.file)))


def _compare(arguments: argparse.Namespace) -> Outcome:
    compared = snugtune.compare(*arguments.runs, page=arguments.out or (None if arguments.json else "compare.html"))
    return Outcome(compared.to_json, lambda console: console.print(compared))


def _export(arguments: argparse.Namespace) -> Outcome:
    names = (
        "out",
        "format",
        "dtype",
        "quantize",
        "llama_cpp",
        "fetch_converter",
        "push",
        "public",
        "overwrite",
        "check",
    )
    export = partial(snugtune.Run(arguments.folder).export, **_fields(arguments, names))
    try:
        result = export()
    except NoConverter as missing:
        if not sys.stdin.isatty():
            raise
        print(f"{missing.need}\nFetch it? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise InputError("Nothing was fetched. Give a clone of llama.cpp as --llama-cpp.") from None
        result = export(fetch_converter=True)
    return Outcome(lambda: result, partial(results.show_export, result))


def _check(arguments: argparse.Namespace) -> Outcome:
    report = snugtune.check()
    return Outcome(
        report.to_json, lambda console: console.print(plain(str(report)), soft_wrap=True), int(not report.ok)
    )


def _cache(arguments: argparse.Namespace) -> Outcome:
    from snugtune.api.caching import cached

    found = cached(arguments.cache, arguments.clear)
    return Outcome(lambda: found, partial(results.show_cache, found))


def _doctor(arguments: argparse.Namespace) -> Outcome:
    from snugtune.doctor import MAX_ERROR_BYTES, diagnose
    from snugtune.doctor.report import show

    error = None
    if arguments.error == "-" or not (arguments.error or arguments.script or arguments.launch or sys.stdin.isatty()):
        error = sys.stdin.buffer.read(MAX_ERROR_BYTES + 1).decode(errors="replace")
    elif arguments.error:
        try:
            with Path(arguments.error).open("rb") as file:
                error = file.read(MAX_ERROR_BYTES + 1).decode(errors="replace")
        except OSError as failure:
            raise InputError(f"{arguments.error}: cannot read the error file ({failure.strerror}).") from None
    names = ("model", "gpu", "memory", "gpus", "launch", "transformers", "write_job")
    diagnosis = diagnose(arguments.script, error=error, **{name: getattr(arguments, name) for name in names})
    return Outcome(diagnosis.to_json, lambda console: show(diagnosis, console), diagnosis.exit_status)


def _add_job_flags(parser: argparse.ArgumentParser, names: Sequence[str] = tuple(Job.model_fields)) -> None:
    for name in names:
        field = Job.model_fields[name]
        kinds = (field.annotation, *get_args(field.annotation))
        choices = [str(choice) for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
        shown = field.default not in (None, (), {}, False) and not field.is_required()
        options: dict[str, Any] = {"metavar": "|".join(choices) if len(choices) > 1 else "VALUE"}
        if bool in kinds:
            options = {"action": Switch}
        elif get_origin(field.annotation) is tuple:
            options = {"metavar": "A,B", "nargs": "+", "action": Several}
        elif name in (*_SOURCES, *_MAPPINGS):
            options |= {"nargs": "+", "action": Several}
        text = f"{field.description}{f' (default: {field.default})' * shown}".replace("%", "%%")
        if name == "run_format":  # A run sets it for itself.
            text = argparse.SUPPRESS
        parser.add_argument(f"--{name.replace('_', '-')}", default=argparse.SUPPRESS, help=text, **options)


def _parser() -> tuple[Parser, dict[str, Parser]]:
    parser = Parser(prog="snugtune", description="Fine-tune language models without running out of memory.")
    version = next((found.version for found in distributions(name="snugtune")), "unknown: it is not installed")
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, run: Callable[[argparse.Namespace], Outcome], text: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        added.add_argument("--json", action="store_true", help="print one JSON value; all else goes to standard error")
        added.set_defaults(run=run)
        return added

    for added in (
        command("train", _train, "plan, train, evaluate and save; the same command again resumes"),
        command("plan", _plan, "will it fit, how, and how long; needs no GPU and no weights"),
        command("data", _data, "what would be trained on, token by token"),
    ):
        added.usage = f"{added.prog} [JOB.yaml] [options]"
        added.add_argument("job", nargs="?", metavar="JOB.yaml", help="a job file; flags override it")
        _add_job_flags(added)

    evaluate = command("eval", _eval, "a run's loss, and its task's other metrics, on any rows")
    predict = command("predict", _predict, "generate, classify or score, as the run's task says")
    chat = command("chat", _chat, "talk to a run, an export or a base model; each line of input is a turn")
    export = command("export", _export, "write one merged model that plain transformers loads, or a GGUF file")
    for added in (evaluate, predict, chat, export):
        added.usage = f"{added.prog} RUN [options]"
        others = "or an export" if added is export else "an export, or any model's folder or hub id"
        added.add_argument("folder", nargs="?", metavar="RUN", help=f"a run's folder, a checkpoint of it, {others}")
    files: dict[str, Any] = {"metavar": "FILE", "nargs": "+", "action": Several}
    evaluate.add_argument("--data", help="files, folders or hub data sets (default: the held-out rows)", **files)
    evaluate.add_argument(
        "--no-base", dest="base", action="store_false", help="leave out the model that it started from"
    )
    _add_job_flags(evaluate, EVALUATING)
    given = predict.add_mutually_exclusive_group(required=True)
    given.add_argument("--text", action="append", help="a prompt, or a text to classify or score; may be repeated")
    given.add_argument("--data", help="files, folders or hub data sets of them", **files)
    predict.add_argument("--image", help="images to show with each --text", **files)
    predict.add_argument(
        "--out", dest="file", metavar="FILE", help="write the rows with their results: csv, tsv, xlsx or jsonl"
    )
    predict.add_argument("--overwrite", action="store_true", help="replace the file that is at --out")
    chat.add_argument("--system", metavar="TEXT", help="a system prompt")
    chat.add_argument("--tools", metavar="FILE", help="a JSON list of tools; you type the result of each call")
    for added, names in ((predict, PREDICTING), (chat, CHATTING)):
        added.add_argument(
            "--temperature", type=float, help="sample at this temperature (default: the likeliest tokens)"
        )
        _add_job_flags(added, [name for name in names if name != "temperature"])
    export.add_argument("--out", metavar="DIR", required=True, help="a new or empty folder")
    export.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), help="(default: that of training)")
    export.add_argument("--format", choices=FORMATS, default=FORMATS[0], help="gguf is for llama.cpp and Ollama")
    export.add_argument("--quantize", metavar="TYPE", help=f"of the GGUF file: {', '.join(GGUF_TYPES)} (default: none)")
    export.add_argument("--llama-cpp", metavar="DIR", help="a clone of llama.cpp, whose converter is used")
    export.add_argument("--fetch-converter", action="store_true", help="fetch a pinned converter without asking")
    export.add_argument("--push", metavar="REPO", help="also upload it to the hub, as a private model")
    export.add_argument("--public", action="store_true", help="let --push make, or write to, a public model")
    export.add_argument("--overwrite", action="store_true", help="replace the export that is in --out, or at --push")
    export.add_argument("--no-check", dest="check", action="store_false", help="do not compare its loss with the run's")

    compare = command("compare", _compare, "what differs between runs, their scores, and one page of their curves")
    compare.add_argument("runs", nargs="+", metavar="RUN", help="the runs' folders")
    compare.add_argument("--out", metavar="FILE", help="the page (default: compare.html; with --json, none)")

    cache = command("cache", _cache, "list the quantised weights that runs have kept on disk, or clear them")
    cache.add_argument("--cache", metavar="DIR", help="its folder (default: ~/.cache/snugtune)")
    cache.add_argument("--clear", action="store_true", help="remove them; a run makes again what it needs")

    command("check", _check, "test and time this machine's fast paths, and print a report for a bug report")

    doctor = command("doctor", _doctor, "why your own script ran out of memory, or trains wrongly")
    doctor.add_argument(
        "script",
        nargs="?",
        metavar="SCRIPT",
        help="a script, a notebook, another tool's job or a pasted post; it is never run",
    )
    doctor.add_argument("--error", metavar="FILE", help="the error that it gave; - for standard input")
    doctor.add_argument("--model", help="a folder with the model's config.json, when the hub is out of reach")
    doctor.add_argument("--gpu", help="the card, by name")
    doctor.add_argument("--memory", help="the card's memory, such as 24GiB")
    doctor.add_argument("--gpus", type=int, help="how many cards the script sees")
    doctor.add_argument("--launch", help='how it was started, such as "torchrun --nproc-per-node 2 train.py"')
    doctor.add_argument("--transformers", metavar="VERSION", help="the version that it ran on")
    doctor.add_argument("--write-job", metavar="FILE", help="write the same job for snugtune")
    return parser, commands.choices


def _parse(argv: Sequence[str]) -> argparse.Namespace | None:
    parser, commands = _parser()
    if argv and not argv[0].startswith("-") and argv[0] not in commands:
        raise InputError(f'There is no command "{argv[0]}".{nearest(argv[0], commands)} See `snugtune --help`.')
    # Flags may be spelt as in YAML, with underscores.
    parts = [word.partition("=") if word.startswith("--") else ("", "", word) for word in argv]
    arguments, unknown = parser.parse_known_args([flag.replace("_", "-") + "".join(rest) for flag, *rest in parts])
    if not arguments.command:
        parser.print_help()
        return None
    flags = [word.partition("=")[0] for word in unknown if word.startswith("-")]
    if flags and "job" in arguments:
        raise InputError(unknown_option(flags[0].lstrip("-").replace("-", "_"), as_flag=True))
    if unknown:
        known = flags_of(commands[arguments.command])
        raise InputError(f'`{arguments.command}` does not take "{unknown[0]}".{nearest(unknown[0], known)}')
    take_back(arguments, "job", lambda word: word.lower().endswith((".yaml", ".yml")))
    take_back(arguments, "folder", os.path.isdir)
    if getattr(arguments, "folder", "") is None:
        commands[arguments.command].error("the following arguments are required: RUN")
    return arguments


def _write_json(value: Any, file: TextIO) -> None:
    """An iterator becomes a list that is written as it comes, an item a line."""
    if not isinstance(value, Iterator):
        print(json.dumps(value, indent=2), file=file)
        return
    before = "["
    for item in value:
        print(before, json.dumps(item), sep="\n  ", end="", file=file, flush=True)
        before = ","
    print("[]" if before == "[" else "\n]", file=file)


@lasting_stderr()
def run(argv: Sequence[str]) -> int:
    try:
        arguments = _parse(argv)
        if arguments is None:
            return 2
        stdout = sys.stdout
        with redirect_stdout(sys.stderr):  # whatever libraries and reward functions print
            outcome = arguments.run(arguments)
            if arguments.json:
                _write_json(outcome.json(), stdout)
            else:
                outcome.show(Console(file=stdout, highlight=False))
        return outcome.status
    except SnugtuneError as error:
        Console(stderr=True, soft_wrap=True).print(plain(str(error)))
        return error.exit_status
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt as interrupt:
        return getattr(interrupt, "exit_status", 130)


def main() -> NoReturn:
    # Importing torch and transformers makes a million lasting objects, which the collector would walk again and again.
    gc.set_threshold(200_000)
    open_standard_streams()
    status = run(sys.argv[1:])
    if "triton" not in sys.modules:  # which prints pages about leaks if its objects are not collected at exit
        gc.freeze()
    sys.exit(status)
