import numpy as np
import pytest
from data.samples import TEMPLATES, assistant, only, opened, sequences, system, text, tokenizer, user
from hypothesis import given, settings
from hypothesis import strategies as st

from snugtune.data import lengths
from snugtune.spec.errors import InputError

OPENING, HEADER = "<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n"  # 6 and 13 tokens


def test_plain_text_trains_all_but_its_first_token():
    assert sequences(only({"Prompt": "hello"})) == [("hello</s>", "ello</s>")]


def test_alpaca_joins_instruction_and_input():
    rows = [{"instruction": "Add", "input": "1 2", "output": 3}, {"instruction": "Hi", "input": "", "output": "Yo"}]
    first, second = opened(rows).train
    assert sequences(first) == [(f"{OPENING}Add\n\n1 2{HEADER}3<|im_end|>", "3<|im_end|>")]
    assert (second.query, second.row) == ("Hi", 2)


def test_token_ids_pass_as_they_are():
    example = only(
        {"input_ids": np.array([9, 8, 7, 6, 0]), "labels": [-100, -100, 7, 6, 0], "attention_mask": [1] * 4 + [0]}
    )
    assert (example.trunk.tokens.tolist(), example.trunk.trained.tolist()) == ([9, 8, 7, 6], [False, False, True, True])
    assert only({"input_ids": [9, 8, 7]}).trunk.trained.tolist() == [False, True, True]
    pair = only({"prompt_ids": [9, 8], "chosen_ids": [7], "rejected_ids": [7, 5]})
    assert [span.tokens.tolist() for span in (pair.trunk, *pair.branches)] == [[9, 8], [7], [7, 5]]
    with pytest.raises(InputError, match="other tokens"):
        only({"input_ids": [9, 8, 7], "labels": [1, 1, 1]})


@pytest.mark.parametrize("task", ["dpo", "reward"])
@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "chosen": "yes", "rejected": "yet"},
        {"prompt": [user("q")], "chosen": [assistant("yes")], "rejected": [assistant("yet")]},
        {"chosen": [user("q"), assistant("yes")], "rejected": [user("q"), assistant("yet")]},
        {"prompt": "q", "chosen": [user("q"), assistant("yes")], "rejected": [user("q"), assistant("yet")]},
    ],
)
def test_a_pair_shares_its_prompt(task, row):
    example = only(row, task=task)
    assert text(example.trunk) == f"{OPENING}q{HEADER}"
    assert [text(branch, trained=True) for branch in example.branches] == ["yes<|im_end|>", "yet<|im_end|>"]


def test_strings_with_no_prompt_share_their_common_start():
    assert sequences(only({"chosen": "Q: up", "rejected": "Q: down"})) == [
        ("Q: up</s>", "up</s>"),
        ("Q: down</s>", "down</s>"),
    ]
    assert text(only({"chosen": "up", "rejected": "down"}).trunk) == "<s>"


def test_an_encoder_gets_its_own_special_tokens_even_when_cut():
    pair = only({"prompt": "q" * 50, "chosen": "a", "rejected": "b" * 50}, "encoder", max_length=16)
    assert [whole for whole, _ in sequences(pair)] == ["<s>q\n\na</s>", "<s>q\n\n" + "b" * 11 + "</s>"]
    data = opened([{"text": "abcdefgh", "label": 1}, {"text": "ab", "label": 2}], "encoder", max_length=6)
    assert [text(example.trunk) for example in data.train] == ["<s>abcd</s>", "<s>ab</s>"]
    with pytest.raises(InputError, match="encoder"):
        opened(["a"], "encoder", task="sft")


def test_identical_pairs_are_reported():
    same, late = {"prompt": "q", "chosen": "a", "rejected": "a"}, "x" * 99
    notes = " ".join(opened([same, {"prompt": "q", "chosen": late + "a", "rejected": late + "b"}], max_length=64).notes)
    assert "identical in 1 pair" in notes
    assert "the cut made 1 pair identical" in notes


def test_prompts_for_sampling_keep_the_other_cells():
    example = only({"Question": "q", "answer": "4", "tests": (1, 2)}, task="grpo")
    assert (text(example.trunk), example.trained_tokens) == (f"{OPENING}q{HEADER}", 0)
    assert (example.query, example.columns) == ("q", {"answer": "4", "tests": [1, 2]})
    assert text(only([user("q"), assistant("a")], task="ppo").trunk) == f"{OPENING}q{HEADER}"
    assert text(only({"start": "Once"}, task="ppo", text_column="start").trunk) == "Once"
    assert len(only({"prompt": "q" * 99}, task="ppo", context=64, max_new_tokens=24)) == 40
    with pytest.raises(InputError, match="leaves no room"):
        opened(["q"], task="ppo", context=64)


def test_the_prompt_gives_way_between_its_opening_and_header():
    row = {"prompt": "abcdefghijklmnopqrstuvwxyz", "answer": "12345"}
    assert not only(row, max_length=51).cut
    assert sequences(only(row, max_length=50)) == [
        (f"{OPENING}{row['prompt'][1:]}{HEADER}12345<|im_end|>", "12345<|im_end|>")
    ]
    assert text(only(row, max_prompt_length=29).trunk) == f"{OPENING}qrstuvwxyz{HEADER}12345<|im_end|>"


def test_a_cut_answer_has_no_end_token():
    example = only({"prompt": "q", "answer": "a" * 99}, max_length=64)
    assert sequences(example) == [(f"{OPENING}q{HEADER}" + "a" * 44, "a" * 44)]
    assert sequences(only({"text": "abcdef"}, context=4, run_format=1)) == [("abcd", "bcd")]


def test_a_long_chat_loses_its_oldest_exchanges_whole():
    exchanges = [[user(f"q{n}"), assistant(f"a{n}")] for n in range(9)]
    short = only([system("S"), *exchanges[7], *exchanges[8]])
    cut = only([system("S"), *(message for two in exchanges for message in two)], max_length=len(short) + 5)
    assert cut.cut
    assert sequences(cut) == sequences(short)


words = st.text("ab é\n<|>😀", min_size=1, max_size=60).map(lambda word: f"x{word}x")
chats = st.lists(st.tuples(words, words), min_size=1, max_size=4).map(
    lambda turns: [message for q, a in turns for message in (user(q), assistant(a))]
)
ROWS = {
    "sft": st.one_of(chats, chats.map(lambda chat: [system("Be brief."), *chat])),
    "dpo": st.builds(lambda chat, no: {"prompt": chat[:-1], "chosen": chat[-1:], "rejected": no}, chats, words),
    "reward": st.fixed_dictionaries({"chosen": words, "rejected": words}),
    "grpo": chats,
}


@pytest.mark.parametrize("task", ROWS)
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.data(), st.sampled_from(list(TEMPLATES)), st.integers(3, 300), st.sampled_from([-1, 600, lengths.BUDGET]))
def test_any_rows_keep_the_engines_contract(task, draws, style, limit, budget):
    rows = draws.draw(st.lists(ROWS[task], min_size=1, max_size=5))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lengths, "BUDGET", budget)
        data = opened(rows, style, task=task, max_length=limit, max_new_tokens=1, batch_size=2)
    limit -= task == "grpo"
    examples = list(data.train)
    for example, whole in zip(examples, opened(rows, style, task=task).train, strict=True):
        longest = [len(e.trunk) + max(map(len, e.branches), default=0) for e in (example, whole)]
        assert longest[0] <= limit
        assert example.cut == (longest[1] > limit)
        assert all(len(span) for span in (example.trunk, *example.branches))
        assert not example.trunk.trained[: None if example.branches else 1].any()
        assert (example.trained_tokens > 0) == (task != "grpo")
        assert len(example.branches) == 2 or task in ("sft", "grpo")
        if not example.cut:
            assert sequences(example) == sequences(whole)
    assert data.rows_cut == sum(example.cut for example in examples)
    true = sorted(map(len, examples), reverse=True)[:2]
    stated = [sum(shape) for shape in data.sizes.largest]
    assert all(bound >= size for bound, size in zip(stated, true, strict=True))
    assert stated == true or budget != lengths.BUDGET


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(words, words, st.sampled_from(["chatml", "llama", "gemma", "mistral", "base"]), st.integers(20, 80))
def test_an_answer_that_can_fit_is_kept_whole(prompt, answer, style, spare):
    row = {"prompt": prompt * 9, "answer": answer}
    whole = only(row, style).trunk
    cut = only(row, style, max_length=int(whole.trained.sum()) + spare).trunk
    assert text(cut, trained=True) == text(whole, trained=True)
    assert answer in text(cut, trained=True)
    assert cut.tokens[0] == whole.tokens[0]


def test_the_tokenizers_own_settings_do_not_reach_the_rows():
    data = opened(["abcdef"], "base")
    assert len(tokenizer("base")("abcdef", truncation=True, max_length=2).input_ids) == 2
    assert [len(example) for example in data.train] == [7]
