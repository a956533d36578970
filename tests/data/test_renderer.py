"""The direct way to a chat template, against transformers' own apply_chat_template."""

import copy
import datetime

import pytest
from data.samples import assistant, tokenizer, user
from data.shipped import NAMES, shipped
from data.test_shipped_templates import CHATS, TOOLS

from snugtune.data.templates import renderer
from snugtune.data.templates.renderer import Renderer


def outcome(render, *arguments, **options):
    try:
        return render(*arguments, **options)
    except Exception as error:
        return repr(error)


def with_template(source):
    made = copy.copy(tokenizer())
    made.chat_template = source
    return made


@pytest.mark.parametrize("name", NAMES)
def test_it_writes_or_refuses_what_transformers_does(name, monkeypatch):
    monkeypatch.setattr(renderer, "COMPARED", 0)
    stock = shipped(name)
    for chat in CHATS.values():
        for end in range(1, len(chat) + 1):
            for tools in (None, TOOLS):
                asks = chat[end - 1]["role"] != "assistant"
                options = {"tools": tools, "add_generation_prompt": asks, "tokenize": False}
                expected = outcome(stock.apply_chat_template, chat[:end], **options)
                assert outcome(Renderer(stock), chat[:end], tools, asks, None) == expected


@pytest.mark.parametrize(
    "more", [{"name": None}, {"reasoning_content": "r"}, {"tool_calls": [{"on": datetime.date(2020, 1, 2)}]}]
)
def test_what_is_not_plain_goes_through_transformers(more, monkeypatch):
    monkeypatch.setattr(renderer, "COMPARED", 0)
    stock, chat = with_template("{{ messages }}"), [user("a"), assistant("b", **more)]
    assert Renderer(stock)(chat, None, False, None) == stock.apply_chat_template(chat, tokenize=False)


@pytest.mark.parametrize(("added", "calls"), [("", 2), ("!", 5)])
def test_transformers_is_left_out_only_once_both_ways_have_agreed(added, calls, monkeypatch):
    monkeypatch.setattr(renderer, "COMPARED", 2)
    stock, seen = with_template({"default": "{{ messages[0].content + eos_token }}", "tool_use": "no"}), []
    apply = stock.apply_chat_template
    stock.apply_chat_template = lambda *a, **k: seen.append(1) or apply(*a, **k) + added
    render = Renderer(stock)
    assert [render([user(text)], None, False, None) for text in "abcde"] == [f"{t}</s>{added}" for t in "abcde"]
    assert len(seen) == calls
