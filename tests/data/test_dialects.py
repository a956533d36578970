"""Every dialect's way of writing a chat or a pair gives the tokens that transformers makes of the plain one."""

import json
import random

import pandas as pd
import pytest
from data.samples import assistant, only, opened, sequences, system, text, tokenizer, user
from hypothesis import given
from hypothesis import strategies as st

from snugtune.spec.errors import InputError

SCHEMA = {"type": "object", "properties": {"pen": {"type": "string"}}}
FUNCTION = {"name": "count", "description": "Counts goats.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "count", "arguments": {"pen": "east"}}
BRIEF, ASKED, SAID, WRONG = "Be brief.", "How many?", "Nine.", "Lots."
EARLIER = ("Any goats?", "Yes.")


def sharegpt(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


def nova(role, *blocks):
    return {"role": role, "content": [{"text": each} if isinstance(each, str) else each for each in blocks]}


def gemini(role, *parts):
    return {"role": role, "parts": nova(role, *parts)["content"]}


def typed(words, kind="text"):
    return [{"type": kind, "text": words}]


def stock(chat, tools=None, style="qwen"):
    return tokenizer(style).apply_chat_template(chat, tools=tools, tokenize=False).removesuffix("\n")


TWO_TURNS = [system(BRIEF), user(EARLIER[0]), assistant(EARLIER[1]), user(ASKED), assistant(SAID)]
ROLES = ("user", "model", "user", "model")
CHATS = {
    "openai": {"messages": [{"role": "developer", "content": typed(BRIEF)}, *TWO_TURNS[1:]]},
    "openai log": {"messages": [*TWO_TURNS[:4], assistant(SAID, refusal=None, annotations=[], id="m-1")]},
    "sharegpt": {
        "system": BRIEF,
        "conversations": sharegpt(*zip(("human", "gpt") * 2, (*EARLIER, ASKED, SAID), strict=True)),
    },
    "alpaca": {"system": BRIEF, "instruction": ASKED, "input": "", "output": SAID, "history": [list(EARLIER)]},
    "alpaca with no instruction": {
        "system": BRIEF,
        "instruction": "",
        "input": ASKED,
        "output": SAID,
        "history": [EARLIER],
    },
    "swift query": {"system_prompt": BRIEF, "query": ASKED, "response": SAID, "history": [list(EARLIER)]},
    "swift exchanges": {
        "system": BRIEF,
        "conversation": [{"human": q, "assistant": a} for q, a in (EARLIER, (ASKED, SAID))],
    },
    "bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": BRIEF}],
        "messages": [nova(each["role"], each["content"]) for each in TWO_TURNS[1:]],
    },
    "gemini": {
        "systemInstruction": gemini("system", BRIEF),
        "contents": list(map(gemini, ROLES, (*EARLIER, ASKED, SAID))),
        "generationConfig": {"temperature": 0.5},
    },
    "anthropic": {
        "system": [{"type": "text", "text": BRIEF, "cache_control": {"type": "ephemeral"}}],
        "messages": [each | {"content": typed(each["content"])} for each in TWO_TURNS[1:]],
    },
    "authors": {"messages": [{"author": each["role"], "text": each["content"]} for each in TWO_TURNS]},
}
WITH_A_CALL = [user(ASKED), assistant("", tool_calls=[{"function": CALL}]), {"role": "tool", "content": '{"goats": 9}'}]
RESULT, ANSWER = {"goats": 9}, assistant(SAID)
AS_STRING = {"name": "count", "arguments": json.dumps(CALL["arguments"])}
CALLS = {
    "openai": {
        "tools": TOOLS,
        "parallel_tool_calls": False,
        "messages": [
            user(ASKED),
            assistant(None, tool_calls=[{"id": "c1", "type": "function", "function": AS_STRING}]),
            {"role": "tool", "tool_call_id": "c1", "content": json.dumps(RESULT)},
            ANSWER,
        ],
    },
    "openai functions": {
        "functions": [FUNCTION],
        "messages": [
            user(ASKED),
            {"role": "assistant", "function_call": AS_STRING},
            {"role": "function", "name": "count", "content": RESULT},
            ANSWER,
        ],
    },
    "openai responses": {
        "tools": [{"type": "function"} | FUNCTION],
        "messages": [
            {"type": "message", "role": "user", "content": typed(ASKED, "input_text")},
            {"type": "function_call", "call_id": "c1", "status": "completed"} | AS_STRING,
            {"type": "function_call_output", "call_id": "c1", "output": json.dumps(RESULT)},
            assistant(typed(SAID, "output_text")),
        ],
    },
    "sharegpt": {
        "tools": json.dumps([FUNCTION]),
        "conversations": sharegpt(
            ("human", ASKED), ("function_call", json.dumps(CALL)), ("observation", json.dumps(RESULT)), ("gpt", SAID)
        ),
    },
    "llama-factory blocks": {
        "tools": json.dumps(TOOLS),
        "messages": [
            {"role": role, "content": [{"type": kind, "value": value}], "loss_weight": float(role == "assistant")}
            for role, kind, value in (
                ("user", "text", ASKED),
                ("assistant", "tool_call", json.dumps(CALL)),
                ("tool", "text", json.dumps(RESULT)),
                ("assistant", "text", SAID),
            )
        ],
    },
    "swift": {
        "tools": json.dumps(TOOLS),
        "messages": [
            user(ASKED),
            {"role": "tool_call", "content": json.dumps(CALL)},
            {"role": "tool_response", "content": json.dumps(RESULT)},
            ANSWER,
        ],
    },
    "bedrock": {
        "toolConfig": {
            "tools": [{"toolSpec": {"name": "count", "description": "Counts goats.", "inputSchema": {"json": SCHEMA}}}]
        },
        "messages": [
            nova("user", ASKED),
            nova("assistant", {"toolUse": {"toolUseId": "c1", "name": "count", "input": CALL["arguments"]}}),
            nova("user", {"toolResult": {"toolUseId": "c1", "content": [{"json": RESULT}], "status": "success"}}),
            nova("assistant", SAID),
        ],
    },
    "gemini": {
        "tools": [{"functionDeclarations": [FUNCTION | {"parameters": SCHEMA | {"type": "OBJECT"}}]}],
        "contents": [
            gemini("user", ASKED),
            gemini("model", {"functionCall": {"name": "count", "args": CALL["arguments"]}, "thoughtSignature": "Eq0="}),
            {"parts": [{"functionResponse": {"name": "count", "response": RESULT}}]},
            gemini("model", SAID),
        ],
    },
    "anthropic": {
        "tools": [{"name": "count", "description": "Counts goats.", "input_schema": SCHEMA}],
        "messages": [
            user(ASKED),
            assistant([{"type": "tool_use", "id": "c1", "name": "count", "input": CALL["arguments"]}]),
            user([{"type": "tool_result", "tool_use_id": "c1", "content": typed(json.dumps(RESULT))}]),
            ANSWER,
        ],
    },
}
PROMPT = [system(BRIEF), user(ASKED)]
PAIRS = {
    "trl": {"prompt": PROMPT, "chosen": [ANSWER], "rejected": [assistant(WRONG)]},
    "openai": {
        "input": {"messages": PROMPT, "tools": [], "parallel_tool_calls": True},
        "preferred_output": [ANSWER],
        "non_preferred_output": [assistant(WRONG)],
    },
    "llama-factory": {
        "conversations": sharegpt(("system", BRIEF), ("human", ASKED)),
        "chosen": sharegpt(("gpt", SAID))[0],
        "rejected": sharegpt(("gpt", WRONG))[0],
    },
    "axolotl": {"system": BRIEF, "instruction": ASKED, "chosen_response": SAID, "rejected_response": WRONG},
    "swift": {"messages": [*PROMPT, ANSWER], "rejected_response": WRONG},
    "swift query": {"system": BRIEF, "query": ASKED, "response": SAID, "rejected_response": WRONG},
    "swift chats": {"messages": [*PROMPT, ANSWER], "rejected_messages": [*PROMPT, assistant(WRONG)]},
    "bedrock": {
        "system": [{"text": BRIEF}],
        "messages": [
            nova("user", ASKED),
            {
                "role": "assistant",
                "candidates": [
                    {"content": [{"text": WRONG}], "preferenceLabel": "non-preferred"},
                    {"content": [{"text": SAID}], "preferenceLabel": "preferred"},
                ],
            },
        ],
    },
    "gemini": {
        "system_instruction": {"parts": [{"text": BRIEF}]},
        "contents": [gemini("user", ASKED)],
        "completions": [{"score": s, "completion": gemini("model", words)} for s, words in ((0, WRONG), (1, SAID))],
    },
    "ultrafeedback": {
        "prompt": ASKED,
        "prompt_id": "9f" * 32,
        "chosen": [*PROMPT, ANSWER],
        "rejected": [*PROMPT, assistant(WRONG)],
        "messages": [*PROMPT, ANSWER],
        "score_chosen": 8.5,
        "score_rejected": 3.0,
    },
}


def as_rows(row, folder):
    return [row]


def as_csv(row, folder):
    cells = {name: json.dumps(cell) if isinstance(cell, list | dict) else cell for name, cell in row.items()}
    pd.DataFrame([cells]).to_csv(folder / "rows.csv", index=False)
    return folder / "rows.csv"


@pytest.fixture(params=[as_rows, as_csv])
def read(request, tmp_path):
    return lambda row, *style, **fields: sequences(*opened(request.param(row, tmp_path), *style, **fields).train)


@pytest.mark.parametrize("dialect", CHATS)
def test_a_chat(dialect, read):
    assert read(CHATS[dialect]) == [(stock(TWO_TURNS, style="chatml"), "Yes.<|im_end|>Nine.<|im_end|>")]


@pytest.mark.parametrize("dialect", CALLS)
def test_a_tool_call(dialect, read):
    call, answer = read(CALLS[dialect], "qwen")
    assert call == (stock(WITH_A_CALL[:2], TOOLS), '<think></think>CALL count {"pen": "east"}<|im_end|>')
    assert answer[0] == stock([*WITH_A_CALL, ANSWER], TOOLS)


@pytest.mark.parametrize("dialect", PAIRS)
def test_a_pair(dialect, read):
    both = [(stock([*PROMPT, assistant(words)], style="chatml"), f"{words}<|im_end|>") for words in (SAID, WRONG)]
    assert read(PAIRS[dialect]) == both
    assert read(PAIRS[dialect], task="sft") == both[:1]


@pytest.mark.parametrize(
    "answer",
    [
        assistant(SAID, thinking="Count."),
        assistant([{"type": "reasoning", "value": "Count."}, {"type": "text", "value": SAID}]),
        assistant([{"type": "thinking", "thinking": "Count.", "signature": "Eq0="}, *typed(SAID)]),
        nova("assistant", {"reasoningContent": {"reasoningText": {"text": "Count."}}}, SAID),
        gemini("model", {"text": "Count.", "thought": True}, SAID),
    ],
)
def test_reasoning(answer):
    expected = stock([user(ASKED), assistant(SAID, reasoning_content="Count.")])
    assert text(only({"messages": [user(ASKED), answer]}, "qwen").trunk) == expected
    assert text(only({"prompt": ASKED, "reasoning_content": "Count.", "answer": SAID}, "qwen").trunk) == expected


def test_tools_within_the_system_message():
    row = {"messages": [system(BRIEF) | {"tools": json.dumps([FUNCTION])}, user(ASKED), ANSWER]}
    assert text(only(row, "qwen").trunk) == stock([*PROMPT, ANSWER], TOOLS)


def test_calls_in_messages_of_their_own_are_one_turn():
    calls = [{"role": "tool_call", "content": json.dumps(CALL)}] * 2
    turn = assistant("Wait.", tool_calls=[{"function": CALL}] * 2)
    found = only({"messages": [user(ASKED), assistant("Wait."), *calls]}, "qwen")
    assert text(found.trunk) == stock([user(ASKED), turn])


def test_a_failed_call_says_so():
    row = CALLS["anthropic"]
    failed = user([{"type": "tool_result", "tool_use_id": "c1", "content": "no pen", "is_error": True}])
    assert '{"error": "no pen"}' in text(only({"messages": [*row["messages"][:2], failed, ANSWER]}).trunk)


FLAGS = [
    ("weight", 1, 0),
    ("weight", 1.0, 0.0),
    ("loss", True, False),
    ("train", "true", "False"),
    ("masked", False, True),
    ("loss_scale", 1, 0),
]


@given(st.sampled_from(FLAGS), st.lists(st.sampled_from([True, False, None]), max_size=4), st.booleans())
def test_flags_and_train_on_choose_the_answers(flag, wanted, last):
    (key, on, off), wanted = flag, [None, *wanted]
    chat = [
        message
        for n, trained in enumerate(wanted)
        for message in (user(f"q{n}") | {key: off}, assistant(f"a{n}") | {key: {True: on, False: off}.get(trained)})
    ]
    expected = [f"a{n}<|im_end|>" for n, trained in enumerate(wanted) if trained is not False]
    found = only({"messages": chat}, train_on="last" if last else "all")
    assert text(found.trunk, trained=True) == "".join(expected[-1:] if last else expected)


@pytest.mark.parametrize(
    "answer", [{"name": "Zoë", "role": "vet"}, {"from": "Oslo", "value": 3}, [{"kind": "goat"}], ["a", "b"]]
)
def test_an_object_as_the_answer_is_json(answer, read):
    expected = json.dumps(answer, ensure_ascii=False) + "<|im_end|>"
    assert sequences(only({"prompt": "Extract.", "completion": answer}))[0][1] == expected
    assert json.loads(read({"prompt": "Extract.", "completion": answer})[0][1].removesuffix("<|im_end|>")) == answer


def test_an_empty_list_is_an_answer_among_lists():
    rows = [{"prompt": "Names?", "completion": names} for names in (["Bo"], [])]
    assert [sequences(each)[0][1] for each in opened(rows).train] == ['["Bo"]<|im_end|>', "[]<|im_end|>"]


def test_dialects_may_share_a_file():
    rows = [CHATS[name] for name in ("sharegpt", "alpaca", "gemini", "swift query", "bedrock")]
    for given_as in (rows, rows[1:] + rows[:1], pd.DataFrame(rows)):
        assert [text(each.trunk) for each in opened(given_as).train] == [stock(TWO_TURNS, style="chatml")] * 5


def test_swifts_documents_and_squads_answers():
    assert sequences(only({"messages": [assistant("Goats.")]})) == [("Goats.</s>", "oats.</s>")]
    squad = {"question": ASKED, "context": "Nine goats.", "answers": {"text": ["Nine"], "answer_start": [0]}}
    assert text(only(squad).trunk) == stock([user(f"{ASKED}\n\nNine goats."), assistant("Nine")], style="chatml")


def test_masks_beside_token_ids():
    assert only({"input_ids": [9, 8, 7], "completion_mask": [0, 0, 1]}).trunk.trained.tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (assistant(SAID, tone="dry"), 'message 2 has the key "tone".*\n.*--ignore-columns tone'),
        (assistant(SAID, train_detail=[{"begin_offset": 0}]), 'the key "train_detail"'),
        (assistant(SAID, weight=0.5), '"weight" of "0.5"'),
        (user(SAID) | {"train": True}, "asks to be trained"),
        (user(SAID) | {"reasoning": "Hm."}, 'the key "reasoning_content"'),
        (assistant([{"text": SAID, "lang_style": "x", "tone": "dry"}]), 'a part of message 2 has the key "tone"'),
        (assistant("", tool_calls=[CALL | {"retries": 2}]), 'the tool call of message 2 has the key "retries"'),
        (assistant(["a", "b"]), "parts or JSON"),
        (nova("user", {"image": {"format": "png"}}), "has an image, but"),
        (gemini("user", {"fileData": {"fileUri": "a.png"}}), 'a part of type "file_data"'),
        (assistant([{"type": "redacted_thinking", "data": "x"}]), 'a part of type "redacted_thinking"'),
        (user({"headline": "Goats"}), 'a part of type "headline"'),
        ({"role": "narrator", "content": SAID}, 'unknown role "narrator"'),
    ],
)
def test_what_is_not_understood_is_refused(message, cause):
    with pytest.raises(InputError, match=f"row 1: .*{cause}"):
        opened([{"messages": [user(ASKED), message, ANSWER]}])


def test_a_key_can_be_ignored_and_metadata_gets_a_note():
    data = opened(
        [{"messages": [user(ASKED), assistant(SAID, toneOfVoice="dry", timestamp="2026-01-01")]}],
        ignore_columns="toneOfVoice",
    )
    assert sequences(*data.train)[0][1] == "Nine.<|im_end|>"
    assert 'data: the key "timestamp" in messages is not used.' in data.notes


def test_format_1_reads_as_it_did():
    """The values are those that snugtune 0.1.0 gave."""
    flagged = {"messages": [user("q"), assistant("a", loss=False), user("r"), assistant([{"text": "b"}])]}
    found = only(flagged | {"context": "Some words that went unused."}, run_format=1)
    assert text(found.trunk, trained=True) == 'a<|im_end|>[{"text": "b"}]<|im_end|>'
    assert text(only(CHATS["alpaca"], run_format=1).trunk) == stock([*PROMPT, ANSWER], style="chatml")


def within(value):
    if isinstance(value, dict | list) and value:
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from within(item)


def test_a_key_added_anywhere_is_never_dropped():
    """Unknown words are put at a random place in each dialect's row. They are trained on, or the row is refused."""
    rng, outcomes = random.Random(0), set()
    for row in [*CHATS.values(), *CALLS.values(), *PAIRS.values()] * 20:
        row = json.loads(json.dumps(row))
        rng.choice([each for each in within(row) if isinstance(each, dict)])["aside"] = (
            "Mind the old grey goat, now. " * 5
        )
        try:
            found = only(row, "qwen")
        except InputError:
            outcomes.add("refused")
        else:
            assert "old grey goat" in "".join(whole for whole, _ in sequences(found)), row
            outcomes.add("trained")
    assert outcomes == {"refused", "trained"}


def test_hermes_has_its_tools_and_tags_once():
    listing = f"Use these. <tools>{json.dumps(TOOLS)}</tools>"
    results = "".join(f"<tool_response>\n{n}\n</tool_response>\n" for n in (9, 10))
    turns = sharegpt(("system", listing), ("human", ASKED), ("gpt", "<tool_call>"), ("tool", results), ("gpt", SAID))
    found = text(only({"conversations": turns, "tools": json.dumps(TOOLS)}).trunk)
    assert (found.count("Counts goats."), found.count("<tool_response>"), "\n10\n" in found) == (1, 2, True)
