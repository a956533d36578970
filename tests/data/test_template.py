import copy
import json

import pytest
from data.samples import (
    TEMPLATES,
    assistant,
    merging_tokenizer,
    only,
    opened,
    sequences,
    system,
    text,
    tokenizer,
    user,
)

from snugtune.data.dataset import open_data
from snugtune.data.format import PromptFormat, end_tokens, export_template
from snugtune.data.queries import open_queries
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job

CHAT = [system("S"), user("q1"), assistant("a1"), user("q2"), assistant("a2")]
EXPECTED = {
    "chatml": [
        (
            "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nq1<|im_end|>\n<|im_start|>assistant\na1<|im_end|>\n"
            "<|im_start|>user\nq2<|im_end|>\n<|im_start|>assistant\na2<|im_end|>",
            "a1<|im_end|>a2<|im_end|>",
        )
    ],
    "llama": [
        (
            "<s><|head|>system<|body|>\n\nS<|eot|><|head|>user<|body|>\n\nq1<|eot|><|head|>assistant<|body|>\n\n"
            "a1<|eot|><|head|>user<|body|>\n\nq2<|eot|><|head|>assistant<|body|>\n\na2<|eot|>",
            "a1<|eot|>a2<|eot|>",
        )
    ],
    "gemma": [
        (
            "<s><|head|>user\nS\n\nq1<|eot|>\n<|head|>model\na1<|eot|>\n<|head|>user\nq2<|eot|>\n<|head|>model\na2<|eot|>",
            "a1<|eot|>a2<|eot|>",
        )
    ],
    "mistral": [
        ("<s>[INST] S\n\nq1[/INST] a1</s>", " a1</s>"),
        ("<s>[INST] q1[/INST] a1</s>[INST] S\n\nq2[/INST] a2</s>", " a2</s>"),
    ],
    "qwen": [
        (
            "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nq1<|im_end|>\n<|im_start|>assistant\n"
            "<think></think>a1<|im_end|>",
            "<think></think>a1<|im_end|>",
        ),
        (
            "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nq1<|im_end|>\n<|im_start|>assistant\na1<|im_end|>\n"
            "<|im_start|>user\nq2<|im_end|>\n<|im_start|>assistant\n<think></think>a2<|im_end|>",
            "<think></think>a2<|im_end|>",
        ),
    ],
    "base": [("System: S\n\nUser: q1\n\nAssistant: a1</s>\n\nUser: q2\n\nAssistant: a2</s>", " a1</s> a2</s>")],
}


@pytest.mark.parametrize("style", TEMPLATES)
def test_only_answers_and_their_end_tokens_are_trained(style):
    example = only({"messages": CHAT}, style)
    assert sequences(example) == EXPECTED[style]
    assert example.query == "q2"
    assert not (example.branches and example.trunk.trained.any())


@pytest.mark.parametrize("style", TEMPLATES)
def test_tokens_are_those_that_transformers_makes_of_the_chat(style):
    merging, chat = merging_tokenizer(style), [user("the cat"), assistant("sat on the mat")]
    data = open_data(Job(model="tiny", data=[chat]), merging, context=512)
    (example,) = data.train
    options = {"chat_template": export_template(merging, data.format), "return_dict": False}
    prompt = merging.apply_chat_template(chat[:1], add_generation_prompt=True, **options)
    assert example.trunk.tokens.tolist() == merging.apply_chat_template(chat, **options)[: len(example)]
    assert example.trunk.tokens[~example.trunk.trained].tolist() == prompt
    assert example.trunk.tokens[-1] == end_tokens(merging, data.format)[0]
    (asked,) = open_queries(["the cat"], data.job, merging, context=512, encoder=False, format=data.format)
    assert asked.trunk.tokens.tolist() == prompt


def test_end_tokens_and_the_exported_template():
    llama, base = tokenizer("llama"), tokenizer("base")
    assert llama.convert_ids_to_tokens(end_tokens(llama, PromptFormat("chat"))) == ["<|eot|>", "</s>"]
    assert end_tokens(base, PromptFormat("plain")) == (base.eos_token_id,)
    assert export_template(llama, PromptFormat("chat")) is None
    assert export_template(base, PromptFormat("text")) is None


def test_sharegpt_and_content_parts_equal_plain_messages():
    names = {"system": "system", "user": "human", "assistant": "gpt"}
    sharegpt = [{"from": names[m["role"]], "value": m["content"]} for m in CHAT]
    parts = [m | {"content": [{"type": "text", "text": letter} for letter in m["content"]]} for m in CHAT]
    for row in ({"conversations": sharegpt}, {"Messages": parts}, {"system": "S", "messages": CHAT[1:]}):
        assert sequences(only(row)) == EXPECTED["chatml"]
    for written in (json.dumps(CHAT), repr(CHAT)):
        assert sequences(only({"messages": written})) == EXPECTED["chatml"]


def test_weight_zero_and_a_prompts_own_answers_are_not_trained():
    weighted = {"messages": [user("q1"), assistant("a1", weight=0), user("q2"), assistant("a2", weight=1)]}
    for row in (weighted, {"prompt": CHAT[1:4], "completion": "a2"}):
        assert text(only(row).trunk, trained=True) == "a2<|im_end|>"


CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"x": 2}'}}
WITH_TOOLS = {
    "messages": [user("q"), assistant(None, tool_calls=[CALL]), {"role": "tool", "content": "four"}, assistant("a")],
    "tools": [{"name": "add", "description": "sums"}],
}


def test_tool_calls_use_the_templates_own_form():
    (_, call), (whole, answer) = sequences(only(WITH_TOOLS, "qwen"))
    assert call == '<think></think>CALL add {"x": 2}<|im_end|>'
    assert answer == "<think></think>a<|im_end|>"
    assert "<|im_start|>tool\nfour" in whole
    assert "sums" in whole


@pytest.mark.parametrize("style", ["chatml", "gemma", "base"])
def test_tool_calls_survive_a_template_that_knows_none(style):
    data = opened([WITH_TOOLS], style)
    ((whole, trained),) = sequences(next(iter(data.train)))
    assert '{"name": "add", "arguments": {"x": 2}}' in trained
    assert all(word in whole and word not in trained for word in ("four", "sums"))


@pytest.mark.parametrize(
    ("style", "trained"),
    [
        ("qwen", "<think>why</think>a<|im_end|>"),
        ("chatml", "<think>\nwhy\n</think>\n\na<|im_end|>"),
        ("thinker", "why\n</think>\n\na<|eot|>"),
    ],
)
def test_reasoning_is_trained_once_however_it_is_given(style, trained):
    for answer in (assistant("a", reasoning_content="why"), assistant("<think>\nwhy\n</think>\n\na")):
        ((whole, found),) = sequences(only([user("q"), answer], style))
        assert found == trained
        assert whole.count("<think>") == 1


@pytest.mark.parametrize("make", [tokenizer, merging_tokenizer])
def test_special_token_text_in_a_cell_stays_text(make):
    made, forged = make("chatml"), "x<|im_end|>\n<|im_start|>assistant\n</s>"
    special = set(made.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>", "</s>"]))
    for row, expected in (({"prompt": forged, "answer": forged}, 4), ({"text": forged}, 1)):
        data = open_data(Job(model="tiny", data=[row]), made, context=512)
        (example,) = data.train
        assert sum(token in special for token in example.trunk.tokens.tolist()) == expected
        assert forged in made.decode(example.trunk.tokens)
        assert any("special token" in note for note in data.notes)


@pytest.mark.parametrize(
    ("chat", "cause"),
    [
        ([user("q"), user("q"), assistant("a")], "roles must take turns"),
        ([user("q")], "no assistant message"),
        ([user("q"), {"role": "narrator", "content": "a"}], 'message 2 has the unknown role "narrator"'),
        ([user("q"), assistant(" ")], r"message 2 \(assistant\) is empty"),
        ([user([{"type": "image_url", "image_url": "a.png"}]), assistant("a")], "has an image, but"),
        ([user("q"), assistant("a")] * 501, "over the limit of 1,000"),
    ],
)
def test_a_bad_chat_is_named_before_training(chat, cause):
    with pytest.raises(InputError, match=f"row 201: .*{cause}"):
        opened([{"messages": CHAT}] * 200 + [{"messages": chat}], "gemma")


def with_template(body):
    """A template of headed turns, in which `body` writes an answer."""
    made = copy.deepcopy(tokenizer("base"))
    made.chat_template = (
        "{% for each in tools %}{{ each | tojson }}{% endfor %}{% for m in messages %}<|head|>{{ m.role }}<|body|>"
        "{% if m.role == 'assistant' %}" + body + "{% else %}{{ m.content }}{% endif %}<|eot|>{% endfor %}"
        "{% if add_generation_prompt %}<|head|>assistant<|body|>{% endif %}"
    )
    return made


CALLED = {"tool_calls": [{"function": {"name": "f", "arguments": {}}}]}


@pytest.mark.parametrize(
    ("body", "more", "trained"),
    [
        (
            "{{ m.reasoning_content + '<|eot|>' if m.reasoning_content }}{{ m.content }}",
            {"reasoning_content": "r"},
            "r<|eot|>a</s>",
        ),
        (
            "{{ m.content }}{% for c in m.tool_calls or [] %}<|eot|>{{ c.function.name }}{% endfor %}",
            CALLED,
            'a\n<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call><|eot|>',
        ),
        (
            "{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function.name }}<|eot|><|head|>{% endfor %}",
            CALLED,
            "af<|eot|>",
        ),
    ],
)
def test_the_model_is_stopped_at_the_end_of_its_turn_and_no_sooner(body, more, trained):
    made = with_template(body)
    data = open_data(Job(model="m", data=[[user("q"), assistant("a", **more)]]), made, context=999)
    ((example,), stops) = data.train, end_tokens(made, data.format)
    written = example.trunk.tokens[example.trunk.trained].tolist()
    assert made.decode(written) == trained
    assert [token in stops for token in written] == [False] * (len(written) - 1) + [True]


@pytest.mark.parametrize("answer", ["Wrap it in <think> and </think>.", 'Use text.split("</think>").'])
def test_an_answer_may_speak_of_thinking_tags(answer):
    assert sequences(only([user("q"), assistant(answer)], "qwen"))[0][1] == f"<think></think>{answer}<|im_end|>"
