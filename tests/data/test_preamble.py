"""The template that a model is saved with renders, in transformers alone, what training rendered."""

import copy
import json
from pathlib import Path

import pytest
from data.samples import QWEN, TEMPLATES, THINKER, assistant, system, tokenizer, user
from hypothesis import example, given
from hypothesis import strategies as st

from snugtune.data.dataset import open_data
from snugtune.data.format import PromptFormat, dialogue_format, end_tokens, standalone, template_of
from snugtune.data.reading.messages import ChatReader
from snugtune.data.records import BadRow
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job

FUNCTION = {"name": "add", "description": "sums <é>", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": FUNCTION}] * 2
CALL = {"id": "call00001", "type": "function", "function": {"name": "add", "arguments": {"x": "é", "a": [1]}}}
RESULT = {"role": "tool", "content": "four", "tool_call_id": "call00001", "name": "add"}
CALLING = [user("q"), assistant("", tool_calls=[CALL, CALL]), RESULT, RESULT, assistant("a")]
CHATS = [
    ([user("q"), assistant("a"), user("r"), assistant("b")], None),
    ([system("S"), user("q"), assistant("a")], None),
    ([user("q"), assistant("a", reasoning_content="why"), user("r"), assistant("<think>\nso\n</think>\n\nb")], None),
    (CALLING, TOOLS),
    ([system("S"), user("q"), assistant("so", tool_calls=[CALL], reasoning_content="why"), RESULT, user("r")], TOOLS),
    ([user("q"), assistant("<think>why</think>", tool_calls=[CALL]), RESULT, assistant("a")], None),
]
SOURCES = TEMPLATES | {
    "thinker": THINKER,
    "spaced": "\n  {% if true %}" + THINKER + "{% endif %}",
    "strings": QWEN.replace("{{ c.function.arguments | tojson }}", "{{ '' + c.function.arguments }}"),
    "parts": TEMPLATES["chatml"].replace("{{ m.content }}", "{% for p in m.content %}{{ p.text }}{% endfor %}"),
    "named": {"default": THINKER, "tool_use": QWEN},
}


def with_template(source):
    made = copy.copy(tokenizer())
    made.chat_template = source
    return made


def compare(made):
    """Returns how many texts were compared."""
    format, compared = dialogue_format(made), 0
    template = template_of(made, format)
    template.adapts = True
    saved = standalone(made, template)
    assert template_of(saved, format).standalone() == saved.chat_template  # A later run keeps it, and only once.
    for whole, tools in CHATS:
        for chat in (whole[:end] for end in range(2 if whole[0]["role"] == "system" else 1, len(whole) + 1)):
            asks = chat[-1]["role"] != "assistant"
            try:
                trained = template.render(
                    *template.adapted(ChatReader((), False, print).read(chat), tools), generate=asks
                )
            except BadRow:
                continue
            assert saved.apply_chat_template(chat, tools=tools, add_generation_prompt=asks, tokenize=False) == trained
            compared += 1
    return compared


@pytest.mark.parametrize("style", SOURCES)
def test_the_saved_template_renders_what_was_trained(style):
    assert compare(with_template(SOURCES[style])) >= 20


@pytest.mark.exhaustive
def test_so_does_every_template_that_trl_ships():
    paths = sorted(Path(pytest.importorskip("trl").__file__).parent.glob("chat_templates/*.jinja"))
    compared, differing = 0, []
    for path in paths:
        try:
            compared += bool(compare(with_template(path.read_text())))
        except InputError:
            continue  # It does not write an answer as text.
        except AssertionError:
            differing.append(path.name)
    assert not differing
    assert compared > len(paths) / 2


@pytest.mark.parametrize(
    ("style", "row", "changes"),
    [
        ("chatml", {"messages": CHATS[1][0]}, False),
        ("gemma", {"messages": CHATS[1][0]}, True),
        ("qwen", {"messages": CHATS[0][0], "tools": TOOLS}, False),
        ("qwen", {"messages": CALLING, "tools": TOOLS}, True),
        ("chatml", {"messages": CHATS[0][0], "tools": TOOLS}, True),
        ("chatml", {"messages": [user("q"), assistant("a", reasoning_content="why")]}, True),
    ],
)
def test_a_template_changes_only_if_some_row_needed_it(style, row, changes):
    rows = [{"messages": [user("a long question"), assistant("answer " * 40)]}] * 400
    data = open_data(Job(model="tiny", data=[*rows[:101], row, *rows[101:]]), tokenizer(style), context=2048)
    assert (standalone(tokenizer(style), data.template).chat_template != TEMPLATES[style]) == changes


def test_the_token_that_ends_a_tool_call_ends_an_answer():
    made = with_template(
        QWEN.replace("{% endfor %}<|im_end|>", "{% endfor %}{{ '<|eot|>' if m.tool_calls else '<|im_end|>' }}")
    )
    assert made.convert_ids_to_tokens(end_tokens(made, PromptFormat("chat"))) == ["<|im_end|>", "</s>", "<|eot|>"]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text('ab u"\\/{}[],:\n\t\x01é😀'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('k"\\é', max_size=2), inner, max_size=3),
    max_leaves=8,
)


def calling(arguments):
    return [user("q"), assistant(None, tool_calls=[CALL | {"function": {"name": "add", "arguments": arguments}}])]


@pytest.mark.parametrize("style", ["qwen", "chatml", "strings"])
@given(st.dictionaries(st.text(max_size=3), VALUES, max_size=3), st.booleans(), st.sampled_from([None, 2]))
@example({"path": "C:\\new\\u0041", "n": [1e-7, -0.0, 10**30, {}, []], "": '"', "items": "😀"}, True, None)
def test_arguments_are_rendered_as_trained_from_a_dict_or_any_json_string(style, arguments, escaped, indent):
    made = with_template(SOURCES[style])
    template = template_of(made, PromptFormat("chat"))
    trained = template.render(*template.adapted(ChatReader((), False, print).read(calling(arguments)), None))
    assert json.dumps(arguments, ensure_ascii=False) in trained
    written = json.dumps(arguments, ensure_ascii=escaped, indent=indent, separators=(",", ":"))
    for form in (arguments, written):
        assert standalone(made, template).apply_chat_template(calling(form), tokenize=False) == trained


@pytest.mark.parametrize("broken", ['{"a": ', "[1]", "{'a': 1}", '{"a": 1}}', '{"a"}', "{[1]: 2}", "words"])
def test_a_string_that_is_no_json_object_reaches_the_template_as_it_is(broken):
    made = with_template(SOURCES["strings"])
    template = template_of(made, PromptFormat("chat"))
    template.adapts = True
    assert f"CALL add {broken}<" in standalone(made, template).apply_chat_template(calling(broken), tokenize=False)
