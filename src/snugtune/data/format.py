"""The form in which rows became tokens, kept with a run so that prediction and export use the same."""

import copy
from dataclasses import dataclass
from typing import Any, Literal

from snugtune.data.templates.template import Template
from snugtune.data.templates.template_format_1 import Format1Template
from snugtune.data.tokens import tokens_of
from snugtune.spec.job import FORMAT_VERSION

_PLAIN = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}:{{ '' if message['content'][:1] in (' ', '\\n') else ' ' }}"
    "{{ message['content'] }}{{ eos_token if message['role'] == 'assistant' else '' }}{{ '\\n\\n' }}"
    "{% endfor %}{{ 'Assistant:' if add_generation_prompt else '' }}"
)


@dataclass(frozen=True)
class PromptFormat:
    """`text`: as it stands. `chat`: through the model's chat template. `plain`: "User: ...", for a base model."""

    kind: Literal["text", "chat", "plain"] = "text"
    train_on: str = "all"
    run_format: int = FORMAT_VERSION

    @classmethod
    def recorded(cls, record: dict[str, Any]) -> "PromptFormat":
        """Of a saved run."""
        return cls(**{"run_format": 1} | record["format"])


def dialogue_format(tokenizer: Any) -> PromptFormat:
    return PromptFormat("chat" if tokenizer.chat_template else "plain")


def export_template(tokenizer: Any, format: PromptFormat) -> str | None:
    """The chat template that a base model's tokenizer needs to reproduce the training form, if it needs one."""
    if format.kind != "plain":
        return None
    starts = tokens_of(tokenizer).opening == [tokenizer.bos_token_id]
    return "{{ bos_token }}" * starts + _PLAIN


def template_of(tokenizer: Any, format: PromptFormat) -> Template:
    """What chats go through. A run on plain text can still be handed a chat."""
    builder = Format1Template if format.run_format == 1 else Template
    return builder(
        tokenizer, export_template(tokenizer, format if format.kind == "plain" else dialogue_format(tokenizer))
    )


def standalone(tokenizer: Any, template: Template | None) -> Any:
    """A copy of the tokenizer, with which transformers alone renders chats as `template` does."""
    tokenizer = copy.copy(tokenizer)
    if template:
        tokenizer.chat_template = template.standalone()
    return tokenizer


def end_tokens(tokenizer: Any, format: PromptFormat) -> tuple[int, ...]:
    """The ids that end an answer, the one that training puts there first."""
    ends = [tokenizer.eos_token_id]
    if format.kind == "chat":
        template, ids = template_of(tokenizer, format), tokens_of(tokenizer).added
        ends = [ids.get(template.end), *ends, ids.get(template.call_end or "")]
    return tuple(dict.fromkeys(token for token in ends if token is not None))
