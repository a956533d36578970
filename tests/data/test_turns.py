"""Which tokens of a chat are trained, its reasoning and options, and the cost of a long one."""

from functools import partial

import pytest
import transformers
from data.samples import assistant, only, opened, sequences, system, text, tokenizer, user
from data.shipped import PATHS, shipped
from data.test_preamble import CALL, RESULT, SOURCES, with_template
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from snugtune.data.chats import is_trained
from snugtune.data.cuts import Limits
from snugtune.data.dataset import open_data
from snugtune.data.encode import RowEncoder
from snugtune.data.format import PromptFormat, dialogue_format, standalone, template_of
from snugtune.data.records import BadRow
from snugtune.data.rows import Row
from snugtune.data.templates.turns import texts_of, turn_by_turn
from snugtune.spec.errors import InputError
from snugtune.spec.job import Job
from snugtune.spec.tasks import SFT

CHAT = [system("S"), user("q1"), assistant("a1"), user("q2"), assistant("a2")]
needs_trl = pytest.mark.skipif(not PATHS, reason="needs TRL")
EXCHANGES = {
    "plain": lambda n: [user(f"q{n}"), assistant(f"a{n}")],
    "untrained": lambda n: [user(f"q{n}"), assistant(f"a{n}", weight=0)],
    "reasoned": lambda n: [user(f"q{n}"), assistant(f"a{n}", reasoning_content=f"r{n}")],
    "calling": lambda n: [user(f"q{n}"), assistant("", tool_calls=[CALL]), RESULT, assistant(f"a{n}")],
}


def long_chat(kinds):
    return [system("S"), *(message for n, kind in enumerate(kinds) for message in EXCHANGES[kind](n))]


def with_trl(name, rows, **fields):
    return open_data(Job(model="m", data=rows, eval_fraction=0, **fields), shipped(name), context=4096)


@settings(max_examples=12)
@given(
    st.sampled_from([*SOURCES, *(name for name in ("deepseekv3", "gemma4", "glm5_1", "gptoss") if name in PATHS)]),
    st.lists(st.sampled_from(["plain"] * 4 + list(EXCHANGES)), min_size=10, max_size=14),
)
def test_a_long_chat_gives_what_rendering_each_turn_after_its_whole_history_does(style, kinds):
    made = with_template(SOURCES[style]) if style in SOURCES else shipped(style)
    template = template_of(made, dialogue_format(made))
    chat, turn = template.adapted(long_chat(kinds), None)[0], partial(template.turn, tools=None)
    trained = [index for index, message in enumerate(chat) if is_trained(message)]
    assert texts_of(chat, turn) == turn_by_turn(chat, trained, turn)


@pytest.mark.parametrize("style", ["chatml", "gemma", "base"])
def test_the_messages_rendered_grow_in_step_with_the_chat(style):
    template, rendered = template_of(tokenizer(style), dialogue_format(tokenizer(style))), []

    def turn(history, message):
        rendered.append(len(history))
        return template.turn(history, message, None)

    chat = template.adapted(long_chat(["plain"] * 200), None)[0]
    ((_, ranges),) = texts_of(chat, turn)
    assert len(ranges) == 200
    assert sum(rendered) < 6 * len(chat)


@pytest.mark.parametrize("style", ["chatml", "mistral", "qwen", "base"])
def test_everything_trains_the_whole_chat_once(style):
    ((whole, trained),) = sequences(example := only({"messages": CHAT}, style, train_on="everything"))
    assert whole == sequences(only({"messages": CHAT}, style))[-1][0]
    assert example.trunk.trained.tolist() == [False] + [True] * (len(example) - 1)
    assert "q1" in trained


def test_everything_keeps_flags_reasoning_and_a_last_question():
    everything = partial(only, train_on="everything")
    for style in ("chatml", "qwen"):
        trained = text(everything([user("q1"), assistant("a1", weight=0), *CHAT[3:]], style).trunk, trained=True)
        assert "q1<|im_end|>\n<|im_start|>assistant\n\n<|im_start|>user\nq2" in trained
    assert "a1<|im_end|>" in text(everything({"prompt": CHAT[:4], "completion": "a2"}).trunk, trained=True)
    assert text(everything(CHAT[:4]).trunk, trained=True).endswith("q2<|im_end|>")
    first, second = sequences(everything([user("q1"), assistant("a1", reasoning_content="why"), *CHAT[3:]], "qwen"))
    assert first[1] == "<think>why</think>a1<|im_end|>"
    assert "q1" in second[1]
    with pytest.raises(InputError, match="everything is for sft"):
        opened([{"prompt": "q", "chosen": "a", "rejected": "b"}], train_on="everything")


@pytest.mark.parametrize(
    ("answer", "trained", "before"),
    [
        ("a", "</think>\n\na<|eot|>", "a<|eot|>"),
        ("why\n</think>\n\na", "why\n</think>\n\na<|eot|>", "\n\na<|eot|>"),
        ("<think>why</think>a </think> b", "why\n</think>\n\na </think> b<|eot|>", "why</think>a </think> b<|eot|>"),
    ],
)
def test_a_block_that_the_prompt_opens_is_closed_and_no_text_is_lost(answer, trained, before):
    row = {"prompt": "q", "completion": answer}
    assert text(only(row, "thinker").trunk, trained=True) == trained
    assert text(only(row, "thinker", run_format=1).trunk, trained=True) == before


def test_an_answer_that_never_closes_its_block_is_refused():
    rows = [{"prompt": "q", "completion": "a"}, {"prompt": "q", "completion": "<think>\nand then"}]
    with pytest.raises(InputError, match="row 2: an answer opens <think> and never closes it"):
        opened(rows)
    assert opened(rows, run_format=1).train.rows == 2


@needs_trl
def test_thinking_becomes_the_default_only_where_every_row_has_reasoning():
    reasoned, plain = [user("q"), assistant("a", reasoning_content="why")], [user("q"), assistant("a")]
    for rows, ending in (([reasoned], "<think>"), ([reasoned, plain], "</think>")):
        data = with_trl("deepseekv3_v5", rows)
        assert "<think>why</think>a" in shipped("deepseekv3_v5").decode(next(iter(data.whole)).trunk.tokens)
        saved = standalone(shipped("deepseekv3_v5"), data.template)
        assert saved.apply_chat_template([user("q")], add_generation_prompt=True, tokenize=False).endswith(
            "｜>" + ending
        )
        assert any("thinking=true" in note for note in data.notes)


@needs_trl
def test_what_a_template_leaves_out_is_told_or_refused():
    history = [user("q"), assistant("a", reasoning_content="why", weight=0), user("r"), assistant("b")]
    assert any("reasoning of earlier turns" in note for note in with_trl("qwen3", [history]).notes)
    beside = [user("q"), assistant("Let me see.", tool_calls=[CALL])]
    assert any("beside a tool call" in note for note in with_trl("llama3_1", [beside]).notes)
    assert not with_trl("qwen2_5", [history, beside]).notes
    with pytest.raises(InputError, match='leaves out a call of "add"'):
        with_trl("gptoss", [[user("q"), assistant("", tool_calls=[CALL, CALL])]])


def test_arguments_are_a_string_for_a_template_that_takes_no_dict():
    rows, made = [[user("q"), assistant("", tool_calls=[CALL])]], with_template(SOURCES["strings"])
    for run_format, call in ((2, 'CALL add {"x": "é", "a": [1]}'), (1, '<tool_call>\n{"name": "add"')):
        (example,) = open_data(Job(model="m", data=rows, run_format=run_format), made, context=999).train
        assert call in text(example.trunk, trained=True)


def test_a_rows_own_options_reach_the_template():
    made = with_template("{{ mood | default('calm') }}" + SOURCES["chatml"])
    coder = RowEncoder(made, SFT, PromptFormat("chat"), Limits(999, 999), encoder=False)
    for options in (None, {"mood": "x"}, {"mood": "glad " * 99}):
        row = Row(1, "q", ("a",), options=options)
        expected = made.apply_chat_template([user("q"), assistant("a")], tokenize=False, **options or {})
        assert text(coder.encode(row).trunk) == expected.rstrip()
        assert coder.check(row)[0] >= len(coder.encode(row))
    with pytest.raises(BadRow, match='never reads the option "mod"'):
        coder.check(Row(1, "q", ("a",), options={"mod": 1}))


@pytest.mark.parametrize(("style", "answer"), [("chatml", "\nsat"), ("llama", "sat")])
def test_the_newlines_that_end_a_prompt_are_tokenised_as_at_inference(style, answer):
    """As in GPT-2's tokenizer, two newlines are one token at the end of a text, and two before a word."""
    vocabulary = {token: n for n, token in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"])}
    backend = Tokenizer(models.BPE(vocabulary, [("Ċ", "Ċ")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=style == "llama")
    backend.decoder = decoders.ByteLevel()
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="<|im_end|>")
    made.add_tokens(["<|head|>", "<|body|>", "<|eot|>"], special_tokens=True)
    made.chat_template, chat = SOURCES[style], [user("q"), assistant(answer)]
    prompt = made.apply_chat_template(chat[:1], add_generation_prompt=True, return_dict=False)
    for run_format in (1, 2):
        (example,) = open_data(Job(model="m", data=[chat], run_format=run_format), made, context=99).train
        assert (example.trunk.tokens[~example.trunk.trained].tolist() == prompt) == (run_format == 2)
    assert made.decode(example.trunk.tokens[example.trunk.trained], skip_special_tokens=True) == answer
