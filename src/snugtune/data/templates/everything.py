"""`train_on: everything`: a chat as one text, all of which is trained but for the answers that are flagged."""

from snugtune.data import cuts
from snugtune.data.chats import Chat, is_trained
from snugtune.data.example import Span
from snugtune.data.templates.options import Options
from snugtune.data.templates.template import Template, Tools, alike
from snugtune.data.templates.thoughts import split_reasoning
from snugtune.data.tokens import Marked


def whole_texts(template: Template, texts: list[Marked], chat: Chat, tools: Tools, options: Options) -> list[Marked]:
    """The whole chat comes last. The earlier `texts` stay only if they have reasoning that it lacks."""
    *earlier, (text, ranges) = texts
    if not is_trained(chat[-1]):
        whole = template.render(chat, tools, options=options).rstrip()
        if not whole.startswith(text):
            earlier, ranges = texts, [(alike(text[: ranges[-1][0]], whole), len(whole))]
        text = whole
    reasoning = (split_reasoning(message, template.mentions_thoughts)[0] for message in chat if is_trained(message))
    return [*(earlier if any(each not in text for each in reasoning) else ()), (text, ranges)]


def flagged_ranges(template: Template, text: str, chat: Chat, tools: Tools, options: Options) -> list[tuple[int, int]]:
    """Where the answers that have weight 0 lie in the whole chat's `text`."""
    ranges: list[tuple[int, int]] = []
    for index, message in enumerate(chat):
        if index and message["role"] == "assistant" and not is_trained(message):
            prompt, answer = template.turn(chat[:index], message, tools, options)
            start, end = len(prompt), len(prompt) + len(answer)
            if not text.startswith(prompt + answer):  # It reads differently as history, so go by its own words.
                question, words = chat[index - 1]["content"].strip(), split_reasoning(message)[1]["content"].strip()
                asked = max(text.find(question, ranges[-1][1] if ranges else 0), 0) + len(question)
                start = max(text.find(words, asked), asked)
                closing = text.find(template.end, start + len(words))
                end = start + len(words) if closing < 0 else closing + len(template.end)
            ranges.append((start, end))
    return ranges


def all_trained(sequence: Span, flagged: Span) -> tuple[Span, Span]:
    """The prompt of the sequence's last answer, and the rest. Every token is trained but those marked in `flagged`."""
    start = len(cuts.last_answer(sequence)[0])
    whole = cuts.untrained(Span(sequence.tokens, ~flagged.trained, sequence.images), 1)
    for image in whole.images:  # The model never writes an image.
        whole.trained[image.start : image.stop + 1] = False
    return cuts.part(whole, 0, start), cuts.part(whole, start)
