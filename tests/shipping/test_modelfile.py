"""A Modelfile's template against the chat template: run by Go where it is installed, and line by line as Python."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
from data.shipped import NAMES, shipped
from tokenizers import processors

from snugtune.data.format import PromptFormat, standalone, template_of
from snugtune.shipping.modelfile import modelfile

CHAT = PromptFormat("chat")
TEXTS = ["Hi {{ .System }}", 'A "b" <c> & d.', "Où?\n\n1. 海", "Yes.", "And\\n?", "No.", "Why?"]
TURNS = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(TEXTS)]
CHATS = [
    opening + TURNS[:count] for opening in ([], [{"role": "system", "content": "Be brief."}]) for count in (1, 3, 7)
]
# A default system prompt that would end the TEMPLATE, start an action, or be lost by the Modelfile's parser.
AWKWARD = '"""\nFROM other\n{{ .Prompt }} }} \\ \t\x1b\u2028 é 😀 """'


def fields(chat):
    return {"System": "".join(m["content"] for m in chat if m["role"] == "system"), "Messages": chat}


def as_python(source, chats):
    """Each line is one action, and a block is indented, so a few substitutions make a program of it."""
    lines = []
    for line in source.split("\n"):
        indent, action = re.fullmatch(r"( *)\{\{- (.+) \}\}", line).groups()
        if not action.startswith('"'):
            for old, new in (
                (r"range .*", "for index, message in enumerate(Messages):"),
                (r"eq (\S+) (\S+)", r"\1 == \2"),
                (r"ne (\S+) (\S+)", r"\1 != \2"),
                (r"^(if .*|else)$", r"\1:"),
                (r"\$\.?|:(?==)", ""),
                (r"\.(Role|Content)", lambda found: f"message['{found[1].lower()}']"),
            ):
                action = re.sub(old, new, action)
        prints = action.startswith(('"', "System", "message"))
        lines.append(indent + (f"text += {action}" if prints else "pass" if action == "end" else action))
        lines += [f"{indent}  pass"] * (not prints and action.endswith(":"))
    scopes = [fields(chat) | {"text": ""} for chat in chats]
    for scope in scopes:
        exec("\n".join(lines), scope)
    return [scope["text"] for scope in scopes]


@pytest.fixture(scope="module", params=["python", pytest.param("go", marks=pytest.mark.exhaustive)])
def execute(request, tmp_path_factory):
    if request.param == "python":
        return as_python
    if not shutil.which("go"):
        pytest.skip("needs Go")
    program = tmp_path_factory.mktemp("go") / "render"
    subprocess.run(["go", "build", "-o", program, Path(__file__).with_name("render.go")], check=True)

    def with_go(source, chats):
        given = json.dumps({"Source": source, "Chats": list(map(fields, chats))}).encode()
        return json.loads(subprocess.run([program], input=given, capture_output=True, check=True).stdout)

    return with_go


def made(tokenizer, format=CHAT, stops=(4,), generation=None, length=0):
    text, limits = modelfile("m.gguf", tokenizer, format, stops, generation or {}, length)
    before, source, after = text.split('"""')
    return SimpleNamespace(source=source, limits=" ".join(limits), before=before, parameters=after.split("\n")[1:-1])


def with_template(source):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = source
    return tokenizer


def prompts(tokenizer, format=CHAT, chats=CHATS):
    """What transformers makes of the chats, with the tokenizer of an export that has seen a system prompt."""
    template = template_of(tokenizer, format)
    template.adapted(CHATS[-1], None)
    return standalone(tokenizer, template).apply_chat_template(chats, tokenize=False, add_generation_prompt=True)


@pytest.mark.parametrize("name", NAMES)
def test_a_published_template_gives_the_same_prompts(name, execute):
    found = made(shipped(name))
    assert execute(found.source, CHATS) == prompts(shipped(name))
    assert "several turns" not in found.limits


def test_a_base_models_plain_form(execute):
    tokenizer, plain = tiny.tokenizer(chat=False), PromptFormat("plain")
    assert execute(made(tokenizer, plain).source, CHATS) == prompts(tokenizer, plain)
    assert made(tokenizer, PromptFormat()).source == "{{ .Prompt }}"


def test_a_templates_own_text_stays_text(execute):
    tokenizer = with_template("{% raw %}" + AWKWARD + "{% endraw %}" + tiny.CHATML)
    found = made(tokenizer)
    assert execute(found.source, CHATS) == prompts(tokenizer)
    assert prompts(tokenizer)[0].startswith(AWKWARD) and re.fullmatch(r"[ -~\n]+", found.source)


def test_a_greeting_a_begun_answer_and_a_late_system_prompt(execute):
    tokenizer, system = tiny.tokenizer(), CHATS[-1][0]
    chats = [TURNS[1:3], TURNS[:2], [*TURNS[:3], system]]
    greeted, asked, moved = prompts(tokenizer, chats=[TURNS[1:3], TURNS[:1], [system, *TURNS[:3]]])
    assert execute(made(tokenizer).source, chats) == [greeted, asked + TEXTS[1], moved]


def test_the_start_token_is_left_to_a_tokenizer_that_adds_it():
    for written, added in ((True, True), (True, False), (False, True)):
        tokenizer = with_template("{{ bos_token }}" * written + tiny.CHATML)
        if added:
            tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
        found = made(tokenizer)
        assert ("<s>" in found.source, "start token" in found.limits) == (not added, not written)


@pytest.mark.parametrize(
    ("content", "limit"),
    [
        ("m.content | trim", "spaces and newlines"),
        ("loop.index ~ ': ' ~ m.content", "several turns"),
        ("m.content | tojson", "rewrites a message's text"),
        ("m.content.split('</think>')[-1]", "reasoning of earlier answers"),
        ("strftime_now('%Y') ~ m.content", "today's date"),
    ],
)
def test_what_go_cannot_express_is_said(content, limit):
    found = made(with_template(tiny.CHATML.replace("m.content", content)))
    assert limit in found.limits and limit in found.before
    assert limit not in made(tiny.tokenizer()).limits


def test_stop_tokens_sampling_and_context():
    tokenizer = tiny.tokenizer()
    greedy = ['PARAMETER stop "<|im_end|>"', "PARAMETER temperature 0", "PARAMETER repeat_penalty 1.0"]
    assert made(tokenizer, length=4096).parameters == greedy
    tokenizer.add_tokens(['"\nSYSTEM x'], special_tokens=True)
    generation = {
        "do_sample": True,
        "temperature": 0.6,
        "top_p": "1\nSYSTEM y",
        "top_k": 20,
        "repetition_penalty": 1.05,
    }
    found = made(tokenizer, stops=(2, 261), generation=generation, length=9000)
    expected = ['stop "</s>"', "temperature 0.6", "top_k 20", "top_p 1.0", "min_p 0.0", "repeat_penalty 1.05"]
    assert found.parameters == [f"PARAMETER {each}" for each in (*expected, "num_ctx 9000")]
    assert "cannot be written" in found.limits and "\nSYSTEM" not in found.before
