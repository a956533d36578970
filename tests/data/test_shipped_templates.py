"""Every template that TRL ships, against transformers' own apply_chat_template."""

import json
import re

import pytest
from data.samples import assistant, system, user
from data.shipped import NAMES, shipped
from jinja2 import TemplateError

from snugtune.data.dataset import open_data
from snugtune.data.format import end_tokens, standalone
from snugtune.spec.job import Job

PARAMETERS = {"type": "object", "properties": {"unit": {"type": "string", "description": "Which."}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "heat", "description": "Reads.", "parameters": PARAMETERS}}]
CALL = {"id": "call00001", "type": "function", "function": {"name": "heat", "arguments": {"unit": "KILN é"}}}
RESULT = {"role": "tool", "content": "RESULT", "tool_call_id": "call00001", "name": "heat"}
CHATS = {
    "plain": [user("ASK1"), assistant("SAY1")],
    "turns": [system("RULE"), user("ASK1"), assistant("SAY1"), user("ASK2"), assistant("SAY2")],
    "thinking": [user("ASK1"), assistant("SAY1", reasoning_content="WHY1")],
    "inline": [user("ASK1"), assistant("<think>\nWHY1\n</think>\n\nSAY1")],
    "mixed": [
        *(user("ASK1"), assistant("SAY1", reasoning_content="WHY1"), user("ASK2"), assistant("SAY2")),
        *(user("ASK3"), assistant("SAY3", reasoning_content="WHY3")),
    ],
    "tools": [
        user("ASK1"),
        assistant("", tool_calls=[CALL]),
        RESULT,
        assistant("SAY1"),
        user("ASK2"),
        assistant("SAY2"),
    ],
    "thinking tools": [
        *(user("ASK1"), assistant("", tool_calls=[CALL], reasoning_content="WHY1")),
        *(RESULT, assistant("SAY2", reasoning_content="WHY2")),
    ],
}
WORDS = re.compile(r"(?:ASK|SAY|WHY)\d|RULE|RESULT\b|KILN")
BLOCKS = ("<think>", "</think>"), ("<|channel>", "<channel|>"), ("[THINK]", "[/THINK]")
# The tokens on which each family's generation_config.json stops, where that is not the last that it writes.
STOPS = {"glm": ("<|user|>", "<|observation|>"), "phi": ("<|end|>", "<|im_end|>"), "llama3": ("<|eot_id|>",)}


def turns_of(example, made):
    """Each trained stretch of tokens, as the text before it, its own text, and its last token."""
    for branch in example.branches or [None]:
        spans = [example.trunk, *([branch] if branch else [])]
        tokens, trained = (
            [each for s in spans for each in getattr(s, part).tolist()] for part in ("tokens", "trained")
        )
        edges = [at for at, flag in enumerate([*trained, False]) if at and flag != trained[at - 1]]
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            yield made.decode(tokens[:start]), made.decode(tokens[start:end]), tokens[end - 1]


def as_strings(chat):
    def written(call):
        return call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}

    return [m | {"tool_calls": list(map(written, m["tool_calls"]))} if "tool_calls" in m else m for m in chat]


def own_renderings(made, chat, **options):
    """What the publisher's template makes of the chat, in whichever forms it takes."""
    as_parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in chat]
    strings = json.loads(json.dumps(as_strings(chat)).replace("\\\\u00e9", "é"))
    for form in (chat, strings, as_parts):
        try:
            yield made.apply_chat_template(form, tokenize=False, **options)
        except (TemplateError, TypeError):
            continue


def check(name, kind, run_format=2):
    made, chat = shipped(name), CHATS[kind]
    tools = TOOLS if "tools" in kind else None
    rows = [{"messages": chat, "tools": tools}, {"messages": CHATS["plain"]}]
    data = open_data(Job(model="m", data=rows, eval_fraction=0, run_format=run_format), made, context=20_000)
    saved, stops = standalone(made, data.template), end_tokens(made, data.format)
    answers = [index for index, message in enumerate(chat) if message["role"] == "assistant"]
    turns = list(turns_of(next(iter(data.whole)), made))
    assert len(turns) == len(answers)
    for index, (prompt, answer, last) in zip(answers, turns, strict=True):
        message, history = chat[index], chat[:index]
        said = WORDS.findall(json.dumps([message.get(key) for key in ("reasoning_content", "content", "tool_calls")]))
        assert WORDS.findall(answer) == said
        options = {"tools": tools}
        if "WHY" in answer and any("trained with" in note for note in data.notes):
            options[data.template.switch] = True
        for form in (history, as_strings(history)):
            assert prompt == saved.apply_chat_template(form, add_generation_prompt=True, tokenize=False, **options)
        # The publisher's own template is the reference for every chat that it writes out in full.
        wanted = set(WORDS.findall(json.dumps(history))) | ({"Reads."} if tools else set())
        own = list(own_renderings(made, history, add_generation_prompt=True, **options))
        full = [text for text in own if all(word in text for word in wanted)]
        if full and "<think>" not in json.dumps(history):
            assert prompt in full
        assert last in stops
        assert not any(made.decode([token]) in answer.removesuffix(made.decode([last])) for token in stops)
        family = next((tokens for family, tokens in STOPS.items() if name.startswith(family)), None)
        for whole in own_renderings(made, chat[: index + 1], **options):
            if whole.startswith(prompt) and WORDS.findall(whole[len(prompt) :]) == said and "{'" not in whole:
                written = whole[len(prompt) :]
                if "<think>" not in message["content"] and ("\\u00e9" not in written and '\\"' not in written):
                    assert written.startswith(answer) or written.rstrip() + made.decode([last]) == answer
                    assert made.decode([last]) in family if family else written.rstrip() == answer
                break
        this_turn = WORDS.split(prompt)[-1] + answer
        for opening, closing in BLOCKS:
            assert this_turn.count(opening) <= this_turn.count(closing) <= 1
            if "WHY" in answer and closing in this_turn:
                assert this_turn.index(opening) < this_turn.index("WHY") < this_turn.index(closing)
            if "SAY" in answer and closing in this_turn:
                assert this_turn.index(closing) < this_turn.index("SAY")


@pytest.mark.parametrize("name", NAMES)
def test_each_turn_is_what_the_model_must_write_after_the_generation_prompt(name):
    for kind in CHATS:
        check(name, kind)


@pytest.mark.parametrize(
    ("name", "kind"),
    [("deepseek_r1_distill", "plain"), ("deepseekv3_v5", "thinking"), ("gemma4_v7", "thinking"), ("glm4_7", "plain")],
)
def test_the_check_finds_the_faults_that_format_1_keeps(name, kind):
    pytest.importorskip("trl")
    with pytest.raises((AssertionError, ValueError)):
        check(name, kind, run_format=1)
