"""Chats as a run that was started under format 1 wrote them, so that it resumes with the tokens that it had."""

from functools import cached_property

from snugtune.data.chats import Chat, Message
from snugtune.data.templates.options import Options
from snugtune.data.templates.probes import ANSWER, MARK, MARKED, USER, Tools
from snugtune.data.templates.template import Template, alike
from snugtune.data.templates.thoughts import THOUGHT


class Format1Template(Template):
    """It may leave a thinking block open or drop reasoning, and never gives arguments as a string."""

    wants_strings = False
    switch = None
    _result_opener = None

    @cached_property
    def has_reasoning(self) -> bool:
        return self._shows([USER, ANSWER | {"reasoning_content": MARK}])

    @cached_property
    def has_calls(self) -> bool:
        return super(Template, self).has_calls

    def _ends_reasoning(self, token: str) -> bool:
        return False

    def _end(self) -> str | None:
        return next(iter(self._added.findall(self.render([USER, MARKED]).partition(MARK)[2])), None)

    def turn(self, history: Chat, message: Message, tools: Tools, options: Options = None) -> tuple[str, str]:
        prompt, whole = self.render(history, tools, generate=True), self.render([*history, message], tools)
        answer, content = whole[len(prompt) :], message["content"]
        follows, opened = whole.startswith(prompt), prompt.rstrip().endswith("<think>")
        # Some templates drop an answer's reasoning, or open a thought that the answer opens too.
        own_thought = (
            "tool_calls" not in message and THOUGHT.match(content) and not prompt.rstrip().endswith("</think>")
        )
        own_thought = own_thought and (content.strip() not in whole or (opened and not follows))
        if own_thought or not follows:
            before, _, after = self.render([*history, MARKED], tools).rpartition(MARK)
            start = alike(before, whole)
            if own_thought:
                answer = (content.lstrip().removeprefix("<think>").lstrip("\n") if opened else content) + after
            elif before.startswith(prompt):  # the prompt closes a thought that this answer fills
                prompt, answer = whole[:start], whole[start:]
            else:  # the prompt has something that history lacks, such as the system text
                answer = ("" if prompt[-1:].isspace() else before[len(before.rstrip()) :]) + whole[start:]
        return prompt, self._ended(answer, "tool_calls" in message)
