"""A job's `chat_template` and `template_options`, put into the tokenizer that the run saves and every command reads."""

import os
import re
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from snugtune.data.records import listed
from snugtune.data.templates.options import ChatTemplate, text_of, unread, variables, with_defaults
from snugtune.data.templates.preamble import without_preamble
from snugtune.data.templates.probes import ANSWER, RESULT, TOOLS, USER, Probed, call
from snugtune.engine.folder import another_job
from snugtune.engine.saved_job import SavedJob
from snugtune.spec.errors import InputError, first_line
from snugtune.spec.job import PLAIN_TEMPLATE, Job
from snugtune.spec.sizes import MiB
from snugtune.spec.tasks import TASKS
from snugtune.storage.hub import Repo
from snugtune.storage.runs import saved_model
from snugtune.storage.source import Source

MAX_TEMPLATE_FILE = MiB
RECORDED_AS = "borrowed_template"  # in a run's record
# How special tokens are spelt. Other markup, such as [INST] or <think>, does as well as ordinary text.
_SPECIAL = re.compile(r"<[|｜][^<>\s]{1,40}>|<[^<>\s|｜]{1,40}[|｜]>|<(?:start|end)_of_\w{1,20}>")


def borrowed_template(job: Job) -> ChatTemplate | None:
    """The template that `job.chat_template` names. A run has its own copy, for when that is not a file here."""
    name = job.chat_template
    if name in (None, PLAIN_TEMPLATE):
        return None
    path = Path(name)
    if not path.exists() and (kept := _kept_by_run(job)):
        return kept
    if path.is_file() and path.suffix != ".json":
        return _read(path)
    try:
        if path.exists():
            source = Source(str(saved_model(path) if path.is_dir() else path.parent), None)
        elif path.suffix in (".jinja", ".j2", ".jinja2", ".txt", ".json") or path.is_absolute():
            raise InputError("There is no such file.")
        elif "{" in name:
            raise InputError("Put the template's text into a file, and name that.")
        else:
            source = Source(name, None, repo=Repo.at(name, None, ("tokenizer_config.json",)))
        template = source.tokenizer().chat_template
    except InputError as error:
        raise InputError(
            f'chat_template: {name[:200]} cannot be read. {error}\nGive a Jinja file, a model, a run or "plain".'
        ) from None
    if not template:
        raise InputError(f"chat_template: {name} has no chat template.\nName its instruct version, or a Jinja file.")
    return without_preamble(template)


def _read(path: Path) -> ChatTemplate:
    try:
        if path.stat().st_size > MAX_TEMPLATE_FILE:
            raise InputError(f"chat_template: {path} is over 1 MiB, too large for a template.")
        return without_preamble(path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"chat_template: {path} cannot be read as UTF-8 text ({first_line(error)}).") from None


def _record_in(job: Job) -> dict[str, Any]:
    """Of the run that `job` would take up, if there is one."""
    saved = SavedJob.resumed_by(job)
    return saved.record if saved else {}


def _kept_by_run(job: Job) -> ChatTemplate | None:
    """The default folder depends on the task, which only the data can tell."""
    name = job.chat_template or ""
    for out in [job.out] if job.out else [job.default_out(task) for task in TASKS]:
        record = _record_in(job.but(out=out))
        before = record.get("job", {}).get("chat_template") or ""
        # A path was recorded as absolute, from the working folder or the job file's.
        if before in (name, str(Path(name).absolute())) or before.endswith(os.sep + str(Path(name))):
            return record.get(RECORDED_AS)
    return None


def check_same_template(job: Job, borrowed: ChatTemplate | None) -> None:
    """Refuse to resume under another template. It is compared by its text, so its file may move."""
    record = _record_in(job)
    before, now = record.get("job", {}).get("chat_template"), job.record()["chat_template"]
    if record and (record.get(RECORDED_AS) or before) != (borrowed or now):
        own = "the model's own"
        change = f"{now} has changed" if before == now else f"was {before or own} and is now {now or own}"
        raise another_job(job.out, f"chat_template {change}")


def install(job: Job, borrowed: ChatTemplate | None, tokenizer: Any) -> tuple[Job, list[str]]:
    """Gives `tokenizer` the job's template, options and new tokens. Returns the job with those tokens, and notes."""
    if job.chat_template:
        tokenizer.chat_template = borrowed
    given = tokenizer.chat_template
    if borrowed or job.template_options:
        own = without_preamble(given or "")
        if cause := unread(job.template_options, _variables(own, job)):
            known = ", ".join(sorted(_variables(own, job))) or "no options"
            raise InputError(f"template_options: {cause}.\nLeave it out. The template reads {known}.")
        lacking = {"bos_token": ""} if borrowed and not tokenizer.bos_token and "bos_token" in text_of(own) else {}
        changed = with_defaults(own, job.template_options | lacking)
        # An earlier run's preamble stays in front.
        tokenizer.chat_template = _after_preamble(given, own, changed)
    written = _special_tokens(tokenizer) if borrowed else []
    vocabulary = tokenizer.get_vocab() if written else {}
    missing = [token for token in written if token not in vocabulary]
    tokenizer.add_tokens([token for token in job.add_tokens if token not in missing])
    tokenizer.add_tokens(missing, special_tokens=True)
    if not missing:
        return job, []
    note = f"The chat template's tokens {listed(missing)} are new to this model, so the embeddings are trained too."
    return job.but(add_tokens=tuple(dict.fromkeys((*job.add_tokens, *missing)))), [note]


def _after_preamble(given: Any, own: Any, changed: Any) -> ChatTemplate:
    if isinstance(given, str):
        return given.removesuffix(own) + changed
    return {name: given[name].removesuffix(own[name]) + changed[name] for name in given}


def _variables(template: ChatTemplate, job: Job) -> frozenset[str]:
    try:
        return variables(template)
    except (TemplateError, RecursionError) as error:
        line = f"line {error.lineno}: " if hasattr(error, "lineno") else ""
        name = job.chat_template or job.model
        raise InputError(f"The chat template of {name} is not valid Jinja ({line}{first_line(error)}).") from None


def _special_tokens(tokenizer: Any) -> list[str]:
    """Those that the template writes in a chat with tools and reasoning. Its tokens for images are not needed."""
    template = Probed(tokenizer, tokenizer.chat_template)
    reasoned = {"reasoning_content": "r"}
    chats = (
        template.tried([USER, ANSWER, USER]),
        template.tried([{"role": "system", "content": "s"}, USER, ANSWER | reasoned]),
        template.tried([USER, call("f", {"a": "b"}) | reasoned], TOOLS),
        template.tried([USER, call("f"), RESULT], TOOLS),
    )
    return sorted(set(_SPECIAL.findall("".join(chats))))
