"""Put the script, the error and the trace together."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from math import inf
from pathlib import Path
from typing import Any

from snugtune.doctor import job
from snugtune.doctor.reading.interpreter import Interpreter
from snugtune.doctor.reading.oom import Failure, read_error
from snugtune.doctor.reading.rows import data_name, read_data
from snugtune.doctor.reading.script import Script
from snugtune.doctor.reading.settings import LONG_ROW, context_of, find_length, find_setup, spreads_layers
from snugtune.doctor.reading.source import Source, read_launch, read_source
from snugtune.doctor.reading.versions import INSTALLED, find_versions, show_version
from snugtune.doctor.rules import bugs, evidence
from snugtune.doctor.rules.case import Case, Finding, Machine
from snugtune.doctor.rules.ranking import Remedy, failed_at_another_length, failed_tensor, in_order, rank, remedy
from snugtune.doctor.setup import Forecast, Setup, Untraceable
from snugtune.spec.cards import CARDS, card_named
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job
from snugtune.spec.sizes import show_size

_BEFORE_FIVE = "4.57"
LOST = "The script gives a library something that the reader does not expect, so it could not be followed"


@dataclass
class Diagnosis:
    """What `diagnose` returns: the causes found, the predicted peak, and the smallest change that fits."""

    findings: list[Finding] = field(default_factory=list)  # most important first
    peak_bytes: int | None = None  # what PyTorch would allocate on the fullest card
    fits: bool | None = None
    card_bytes: int | None = None
    room_bytes: int | None = None  # what of the card PyTorch can allocate
    phases: dict[str, int] = field(default_factory=dict)
    parts: dict[str, int] = field(default_factory=dict)  # at the peak
    failed_tensor: str | None = None
    remedy: Remedy | None = None
    not_the_cause: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    assumed: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    source: Source | None = field(default=None, repr=False)

    @property
    def cause(self) -> str | None:
        return self.findings[0].code if self.findings else None

    @property
    def faulty(self) -> bool:
        return bool(self.findings) or self.fits is False

    def place(self, finding: Finding) -> str | None:
        return self.source.place(finding.line) if self.source and finding.line else None

    def to_json(self) -> dict[str, Any]:
        fields = asdict(replace(self, source=None))
        del fields["source"]
        fields["findings"] = [asdict(finding) | {"place": self.place(finding)} for finding in self.findings]
        return {"cause": self.cause} | fields


def diagnose(
    script: str | Path | None = None,
    *,
    error: str | None = None,
    model: str | None = None,
    gpu: str | None = None,
    memory: str | int | None = None,
    gpus: int | None = None,
    launch: str | None = None,
    transformers: str | None = None,
    write_job: str | Path | None = None,
) -> Diagnosis:
    """Why a script ran out of memory, or trains wrongly. `error` is the error's text. The script is never run."""
    if script is None and (write_job or not (error or "").strip()):
        raise InputError(
            "--write-job needs a script." if write_job else "Give a script, an error after --error, or both."
        )
    source = read_source(Path(script)) if script is not None else None
    failure = read_error(error or (source.error if source else ""))
    machine = _machine(failure, gpu, memory, gpus)
    command = read_launch(launch, gpus)
    if command.processes is None and failure.siblings > 2:
        command = replace(command, processes=failure.siblings)
    result = Diagnosis(card_bytes=machine.capacity, notes=evidence.error_notes(failure), source=source)
    shown = evidence.from_error(failure, machine, one_process=command.processes == 1)
    if error and not failure.out_of_memory and not failure.faults:
        result.unknown.append("The error is not one of running out of memory, nor another that the doctor knows.")
    if source is None:
        result.findings, result.not_the_cause = shown, evidence.not_the_cause(failure, None)
        result.unknown += [
            "What fills the card cannot be told from the error alone. Give the script too."
        ] * failure.out_of_memory
        return result
    try:
        reading = Interpreter(source, command, machine.half == "bfloat16", gpus or 1).read()
        read = Script(reading, find_versions(reading, transformers, failure), command, gpus)
        case = _case(read, failure, machine, str(model) if model else None)
        if case and read.versions.because == INSTALLED and failure.out_of_memory and _agreement(case) < 2:
            versions = replace(find_versions(reading, _BEFORE_FIVE, failure), because="its defaults explain the error")
            older = _case(Script(reading, versions, command, gpus), failure, machine, str(model) if model else None)
            if older and not versions.missing and _agreement(older) > _agreement(case):
                read, case = older.script, older
        _conclude(result, read, case, shown)
        if write_job:
            result.notes += (
                job.write_job(case, Path(write_job), model and str(model))
                if case
                else ["No job was written: no training was found."]
            )
    except RecursionError:
        raise InputError(f"{source.path} builds its values through too many steps to follow.") from None
    except (TypeError, AttributeError, LookupError) as odd:  # a script may hand anything to any call
        result.findings = shown
        result.unknown.append(f"{LOST} ({type(odd).__name__}: {odd}).")
        return result
    result.assumed, result.unknown = read.notes.assumed, result.unknown + read.notes.unknown
    return result


def _agreement(case: Case) -> int:
    """How much of the error the trace explains: that it ran out, and the tensor that failed."""
    over = case.forecast and case.room and case.forecast.peak > case.room
    return bool(over or case.failure.fragmented) + bool(failed_tensor(case) or failed_at_another_length(case))


def _machine(failure: Failure, gpu: str | None, memory: str | int | None, gpus: int | None) -> Machine:
    checked = Job.read(model="any", memory=memory, gpus=gpus)
    card = card_named(gpu) if gpu else None
    believed = int(checked.memory) if checked.memory else card.memory if card else None
    size = failure.total or believed
    if size and not (card and (not failure.total or abs(card.memory / size - 1) < 0.05)):
        nearest = min(CARDS.values(), key=lambda card: abs(card.memory - size))
        card = nearest if abs(nearest.memory / size - 1) < 0.02 else None
    return Machine(card, believed, failure.capacity or believed, 0 if failure.siblings > 2 else failure.others)


def _config(script: Script, model: str | None) -> Any:
    from snugtune.storage.source import read_config

    assert script.model
    if model:
        return read_config(model)
    name = script.notes.settle(script.model.name, "its model")
    if not isinstance(name, str):
        script.notes.lack(
            "The script does not show which model it loads. Name it, or a folder with its config.json, with --model."
        )
        return None
    try:
        beside = script.source.path.parent / name
        return read_config(str(beside) if beside.is_dir() else name)
    except (InputError, OSError, ValueError):
        script.notes.lack(
            f'The config of "{name[:100]}" could not be fetched. Give a folder that holds its config.json with --model.'
        )
        return None


def _case(script: Script, failure: Failure, machine: Machine, model: str | None) -> Case | None:
    notes, versions = script.notes, script.versions
    if not script.model:
        found = (
            "its model is not loaded with from_pretrained in this file. Put that line in the script"
            if script.start
            else "it has no trainer and no backward pass. Give the file that has them"
        )
        notes.lack(f"No training could be followed: {found}.")
        return None
    trl = f", trl {show_version(versions.trl)}" if script.uses_trl else ""
    used = f"transformers {show_version(versions.transformers)} ({versions.because}){trl}"
    notes.assume(f"{used}, torch {show_version(versions.torch)}. --transformers sets another.")
    config = _config(script, model)
    name = data_name(script.data)
    data = read_data(script.source.path.parent / name, [script.data, script.collator], model) if name else None
    length = find_length(script, config, data)
    pooled = script.cards if spreads_layers(script) else 1
    if pooled > 1:
        notes.assume(f"device_map spreads the layers evenly over {pooled} cards; the peak is their sum.")
    case = Case(
        script, failure, machine, config, data, length, find_setup(script, config, length, data), machine.room(pooled)
    )
    if config is None or notes.unknown:
        return case
    from snugtune.doctor.predicting.forecast import Forecaster

    predict = Forecaster(config).forecast
    try:
        predict(case.setup)
        if length.limit == inf and not data and case.room and not machine.others:
            _try_longer_rows(case, predict)
    except Untraceable as error:
        notes.lack(f"The model could not be traced ({error}), so its peak is unknown.")
    else:
        case.predict = predict
    return case


def _try_longer_rows(case: Case, predict: Callable[[Setup], Forecast]) -> None:
    """Where nothing limits rows, look for one that is too long: a tokenizer does not stop at the model's context."""
    context, length = context_of(case.config), case.length
    most = max(context if case.failure.out_of_memory else 0, 2 * LONG_ROW) if context >= LONG_ROW else context
    setup = case.setup
    while predict(setup).peak <= (case.room or 0):
        if 2 * length.tokens > most:
            return
        length = replace(length, tokens=2 * length.tokens)
        setup = find_setup(case.script, case.config, length, None)
    if length is not case.length:
        notes = case.script.notes
        notes.assumed = [note for note in notes.assumed if not note.startswith("The longest row has")]
        notes.assume(f"Nothing limits rows. {length.tokens // 2:,} tokens fit; the figures are for {length.tokens:,}.")
        case.length, case.setup = replace(length, sought=True), setup


def _conclude(result: Diagnosis, script: Script, case: Case | None, shown: list[Finding]) -> None:
    silent = bugs.without_training(script)
    memory: list[Finding] = []
    if case:
        found = ((code, rule(case)) for code, rule in bugs.RULES.items())
        silent = [Finding(code, *bug) for code, bug in found if bug] + silent
        try:
            memory = _weigh(result, case)
        except Untraceable as error:
            script.notes.lack(f"A changed script could not be traced ({error}), so causes are not ranked.")
    result.findings = in_order(case, shown, memory, silent)


def _weigh(result: Diagnosis, case: Case) -> list[Finding]:
    forecast, failure, notes = case.forecast, case.failure, case.script.notes
    result.room_bytes = case.room
    if forecast:
        result.peak_bytes, result.phases, result.parts = forecast.peak, forecast.phases, forecast.parts
        if not case.room:
            notes.lack("The card is not known, so whether the script fits is not either. Give --gpu or --memory.")
        elif failure.out_of_memory:
            result.fits = forecast.peak <= case.room
        elif (
            forecast.peak > case.room
            and not (case.length.limit or case.data)
            and forecast.phases["optimizer step"] <= case.room
        ):
            notes.lack("Whether it fits depends on the rows' length. Add the lines that tokenise them to the script.")
        elif case.length.sought:
            notes.lack(
                "Whether it fits depends on the longest row. Put the data file beside the script to have it read."
            )
        else:
            result.fits = forecast.peak <= case.room
    if failure.out_of_memory:
        if result.fits and not case.machine.others and not failure.fragmented:
            result.notes.append("By the trace it fits, yet it ran out: check what is assumed, and what ran before it.")
        result.fits = False
    tensor = failed_tensor(case) or failed_at_another_length(case)
    if tensor:
        result.failed_tensor = f"{show_size(failure.request or 0)} = {tensor.text} ({tensor.part}, {tensor.phase})"
    crowded_out = bool(forecast and case.machine.others and forecast.peak <= (case.room or 0) + case.machine.others)
    if crowded_out:
        result.notes.append("With the card to itself, the script fits as it is.")
    # So far below the card's size, with rows of a known length, nothing in the trace is the cause.
    roomy = forecast and not tensor and 0 < case.length.limit < inf and 3 * forecast.peak < (case.room or 0)
    short = (result.fits is False or case.length.sought) and not crowded_out and not roomy
    ranked = rank(case, short, tensor)
    if short:
        result.not_the_cause = evidence.not_the_cause(failure, case)
        result.remedy = remedy(case, [suspect for _, suspect in ranked])
        best = max((finding.saves_bytes or 0 for finding, _ in ranked), default=0)
        if forecast and case.room and not result.remedy and forecast.peak - best > case.room:
            result.notes.append(
                "No small change to this script fits. Try --write-job, then `snugtune plan` on that job."
            )
    return [finding for finding, _ in ranked]
