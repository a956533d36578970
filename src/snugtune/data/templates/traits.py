"""What rows hold that a chat template may treat in its own way, and what the user is told about that."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from snugtune.data.chats import Chat, is_trained
from snugtune.data.records import BadRow, counted
from snugtune.data.templates.options import has_default, unread
from snugtune.data.templates.template import Template
from snugtune.data.templates.thoughts import THOUGHT, is_unclosed, split_reasoning
from snugtune.spec.tasks import Task


def traits_of(chats: list[Chat], template: Template, task: Task) -> tuple[str, ...]:
    found = set()
    for message in (message for chat in chats for message in chat if message["role"] == "assistant"):
        reasoning, bare = split_reasoning(message, template.mentions_thoughts)
        trained = is_trained(message) and task.rows != "labels"
        holds = {
            "reasoning apart": "reasoning_content" in message,
            "reasoning within": THOUGHT.match(message["content"]),
            "trained reasoning": reasoning and trained,
            "untrained reasoning": reasoning and not trained,
            "unclosed": trained and is_unclosed(message["content"]),
            "text beside calls": "tool_calls" in message and bare["content"].strip(),
        }
        found |= {trait for trait, held in holds.items() if held}
    return tuple(sorted(found))


def check_options(options: Mapping[str, Any], template: Template) -> None:
    if cause := unread(options, template.variables):
        raise BadRow(cause, "Remove that option, or leave its column out with --ignore-columns")


@dataclass
class Tally:
    """Counts of the rows that have been checked."""

    rows: int = 0
    templated: int = 0
    traits: Counter[str] = field(default_factory=Counter)

    def _switch(self, template: Template) -> str | None:
        """The option that these rows turn on, since the template would otherwise leave no room for their reasoning."""
        return template.switch if self.traits["trained reasoning"] and template.block.close in template.tail() else None

    def wants_thinking(self, template: Template) -> bool:
        """Whether every row turns it on and the user has not said otherwise, so that it can be the run's default."""
        switch = self._switch(template)
        return bool(
            switch and self.traits["trained reasoning"] == self.rows and not has_default(template.source, switch)
        )

    def notes(self, template: Template, for_training: bool) -> list[str]:
        notes, traits = [], self.traits
        if self.templated:
            notes.append(f"The chat template is already in {counted(self.templated, 'row')}, and is not added again.")
        if for_training and self.wants_thinking(template):
            notes.append(f"Every row has reasoning, so this run's template has {template.switch}=true by default.")
        elif switch := self._switch(template):
            notes.append(
                f"Answers with reasoning, in {counted(traits['trained reasoning'], 'row')}, are trained with "
                f"{switch}=true. For the model to think by default, train with --template-options {switch}=true."
            )
        if traits["untrained reasoning"] and template.drops_old_reasoning:
            rows = counted(traits["untrained reasoning"], "row")
            notes.append(
                f"The chat template leaves out the reasoning of earlier turns that are not trained, in {rows}."
            )
        if traits["text beside calls"] and template.drops_text_beside_calls:
            rows = counted(traits["text beside calls"], "row")
            notes.append(f"The chat template leaves out the text that stands beside a tool call, in {rows}.")
        return notes
