"""Text that already holds the chat template, against the same rows given as messages."""

import pytest
from data.samples import assistant, only, opened, sequences, system, text, tokenizer, user
from data.shipped import NAMES, shipped
from data.test_shipped_templates import CALL, RESULT, TOOLS, WORDS, turns_of

from snugtune.data.cuts import Limits
from snugtune.data.dataset import open_data
from snugtune.data.encode import RowEncoder
from snugtune.data.format import PromptFormat, end_tokens, standalone
from snugtune.data.queries import open_queries
from snugtune.data.rows import Row
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job
from snugtune.spec.tasks import SFT

CHAT = [user("q1"), assistant("a1"), user("q2"), assistant("a2")]
STYLES = pytest.mark.parametrize("style", ["chatml", "llama", "gemma", "mistral"])


def written(chat, style="chatml", asks=False):
    return tokenizer(style).apply_chat_template(chat, add_generation_prompt=asks, tokenize=False)


def tokens(example):
    return [(each.tokens.tolist(), each.trained.tolist()) for each in (example.trunk, *example.branches)]


@STYLES
@pytest.mark.parametrize("fields", [{}, {"max_length": 30}, {"train_on": "everything"}])
def test_a_text_column_trains_what_its_messages_would(style, fields):
    whole, expected = written(CHAT, style), tokens(only({"messages": CHAT}, style, **fields))
    bare = whole[: whole.index("a2") + 2]
    doubled = "<s>" + whole if whole.startswith("<s>") else whole
    for form in (whole, bare, whole.removeprefix("<s>"), doubled + tokenizer(style).eos_token):
        data = opened([{"text": form}], style, **fields)
        assert tokens(next(iter(data.train))) == expected
        assert data.format.kind == "chat"
        assert not any("plain text" in note for note in data.notes)


@STYLES
def test_prompts_completions_and_pairs_are_not_templated_again(style):
    prompt, whole = written(CHAT[:3], style, asks=True), written(CHAT, style)
    answer, other = whole[len(prompt) :], written([*CHAT[:3], assistant("no")], style)
    expected = tokens(only({"prompt": CHAT[:3], "completion": "a2"}, style))
    unasked = written(CHAT[:3], style)
    for start, rest in ((prompt, answer), (prompt.strip(), answer[:3].rstrip("<")), (unasked, whole[len(unasked) :])):
        assert tokens(only({"prompt": start, "completion": rest}, style)) == expected
    assert tokens(only({"text": whole}, style, train_on="last")) == expected
    pair = tokens(only({"prompt": CHAT[:3], "chosen": "a2", "rejected": "no"}, style))
    assert tokens(only({"prompt": prompt, "chosen": answer, "rejected": other[len(prompt) :]}, style)) == pair
    assert tokens(only({"chosen": whole, "rejected": other}, style)) == pair


@STYLES
def test_prompts_to_sample_from_keep_their_real_tokens(style):
    made = tokenizer(style)
    expected = made.apply_chat_template(CHAT[:3], add_generation_prompt=True, return_dict=False)
    for prompt in (written(CHAT[:3], style, asks=True), written(CHAT[:3], style)):
        for fields in ({}, {"text_column": "prompt"}):
            data = opened([{"prompt": prompt}], style, task="grpo", **fields)
            assert next(iter(data.train)).trunk.tokens.tolist() == expected
            assert data.format.kind == "chat"
        (asked,) = open_queries([prompt], data.job, made, context=999, encoder=False, format=data.format)
        assert asked.trunk.tokens.tolist() == expected


@pytest.mark.parametrize("name", NAMES)
def test_answers_are_found_in_the_text_of_every_template_that_trl_ships(name):
    made = shipped(name)
    chat = [system("RULE"), user("ASK1"), assistant("", tool_calls=[CALL]), RESULT, assistant("SAY1")]
    chat += [user("ASK2"), assistant("SAY2", reasoning_content="WHY2")]
    data = open_data(Job(model="m", data=[{"messages": chat, "tools": TOOLS}]), made, context=20_000)
    whole = standalone(made, data.template).apply_chat_template(chat, tools=TOOLS, tokenize=False)
    data = open_data(Job(model="m", data=[{"text": whole}]), made, context=20_000)
    turns = list(turns_of(next(iter(data.whole)), made))
    trained = [word for word in WORDS.findall(whole) if word[:3] in ("KIL", "SAY", "WHY")]
    assert WORDS.findall("".join(answer for _, answer, _ in turns)) == trained
    assert turns[-1][2] in end_tokens(made, data.format)


def test_a_block_that_the_prompt_opens_is_closed():
    row = {"prompt": written(CHAT[:1], "thinker", asks=True), "completion": "a"}
    assert text(only(row, "thinker").trunk, trained=True) == "</think>\n\na<|eot|>"


@pytest.mark.parametrize(
    "stray", ["<|im_start|> is a token", "<|im_start|>assistant\nx<|im_end|>", "see <|im_start|>assistant\nx<|im_end|>"]
)
def test_a_stray_token_stays_text(stray):
    coder = RowEncoder(tokenizer(), SFT, PromptFormat("chat"), Limits(99, 99), encoder=False)
    assert coder.is_plain_text(Row(1, None, (stray,)))
    assert not coder.is_plain_text(Row(1, None, (written(CHAT),)))
    assert len(only({"text": stray}).trunk) == len(stray) + 1


@pytest.mark.parametrize("style", ["chatml", "base"])
def test_another_models_template_is_refused(style):
    for row in ({"text": written(CHAT, "mistral")}, {"prompt": "<s>[INST] q [/INST]", "completion": "a"}):
        with pytest.raises(InputError, match=r"(?s)row 1: .* not this model's \(\[/INST\]\).*--chat-template"):
            opened([row], style)
    assert "[INST]" in text(only({"text": written(CHAT, "mistral")}, style, train_on="everything").trunk)


def test_text_with_no_answer_is_refused():
    with pytest.raises(InputError, match="holds no answer"):
        opened([{"text": written(CHAT[:1], asks=True)}])


def test_format_1_still_spells_the_template_out():
    whole = written(CHAT)
    data = opened([{"text": whole}], run_format=1)
    (example,) = data.train
    assert sequences(example) == [(whole + "</s>", whole[1:] + "</s>")]
    assert (len(example), data.format.kind) == (len(whole) + 1, "text")


def test_an_answer_that_speaks_of_its_end_token_is_not_cut_short():
    with pytest.raises(InputError, match="text after the token that ends an answer"):
        opened([written([user("q"), assistant("The <|im_end|> token ends a turn.")])])


def test_a_question_about_another_models_markers_is_a_question():
    assert only({"prompt": "[INST] and [/INST] mean what?", "completion": "Turns."}).query.startswith("[INST]")
