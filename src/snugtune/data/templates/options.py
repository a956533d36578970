"""Variables for a chat template. A job's are written into the template as defaults, so they go wherever it goes."""

import json
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from jinja2 import Environment, meta

from snugtune.data.records import quoted
from snugtune.spec.errors import nearest

ChatTemplate = str | dict[str, str]  # a tokenizer may have several, by name
Options = Mapping[str, Any] | None
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(?:end)?generation\s*[-+]?%\}")  # transformers' own, which writes nothing
# transformers gives these to every template, or takes them for itself.
_GIVEN = re.compile(
    r"messages|tools|add_generation_prompt|continue_final_message|raise_exception|strftime_now|dict|namespace"
    r"|(?:bos|eos|unk|sep|pad|cls|mask)_token"
)


def each_changed(template: ChatTemplate, change: Callable[[str], str]) -> ChatTemplate:
    return change(template) if isinstance(template, str) else {name: change(t) for name, t in template.items()}


def text_of(template: ChatTemplate) -> str:
    return template if isinstance(template, str) else "\n".join(template.values())


def variables(template: ChatTemplate) -> frozenset[str]:
    """The options that a template reads. Raises Jinja's TemplateError if it is not a template."""
    return frozenset().union(*map(_variables, [template] if isinstance(template, str) else template.values()))


@lru_cache(16)
def _variables(text: str) -> frozenset[str]:
    tree = Environment(extensions=["jinja2.ext.loopcontrols"]).parse(_GENERATION_TAG.sub("", text))
    return frozenset(name for name in meta.find_undeclared_variables(tree) if not _GIVEN.fullmatch(name))


def unread(options: Mapping[str, Any], known: frozenset[str]) -> str | None:
    """What is wrong, if the template never reads one of these options."""
    for name in sorted(options.keys() - known):
        hint = nearest(name, known).replace(" Did", "did")
        return f"the chat template never reads the option {quoted(name)}" + f" ({hint})" * bool(hint)
    return None


def with_defaults(template: ChatTemplate, options: Mapping[str, Any]) -> ChatTemplate:
    """A caller's own value still wins, and these win over the template's own defaults."""
    lines = "".join(f"{_asks(name)}{_literal(value)} %}}{{%- endif %}}\n" for name, value in options.items())
    return each_changed(template, lambda text: text if text.startswith(lines) else lines + text)


def has_default(template: ChatTemplate, name: str) -> bool:
    return _asks(name) in text_of(template)


def _asks(name: str) -> str:
    return f"{{#- As in training. #}}{{%- if {name} is not defined %}}{{%- set {name} = "


def _literal(value: Any) -> str:
    """Jinja spells values as JSON does, except for null."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
