"""Ollama's Modelfile for a GGUF file: the trained template, the stop tokens and the sampling defaults."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from snugtune.data.chats import Chat
from snugtune.data.format import PromptFormat, template_of
from snugtune.data.templates.options import text_of
from snugtune.data.templates.template import Template
from snugtune.data.tokens import tokens_of
from snugtune.shipping.go_template import USER, GoTemplate, Render, chat_of, differs

MODELFILE = "Modelfile"
_AS_IT_STANDS = "{{ .Prompt }}"
_OLLAMA_CONTEXT = 4096  # Ollama's default on a small machine; it drops what a prompt has beyond that.
# What transformers assumes where a generation config is silent. Ollama has the same names.
_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}


class Modelfile(NamedTuple):
    """The file's text, and the ways in which Ollama's prompts will differ from those of training."""

    text: str
    limits: list[str]


def modelfile(
    gguf: str, tokenizer: Any, format: PromptFormat, stops: Sequence[int], generation: dict[str, Any], length: int,
    images: bool = False,
) -> Modelfile:  # fmt: skip
    """`generation` is the export's generation config, and `length` the most tokens that a trained row could have."""
    source, limits = (_AS_IT_STANDS, []) if format.kind == "text" else _template(tokenizer, format)
    texts = [tokenizer.decode([token]) for token in stops]
    # A Modelfile has no escapes, so a token is written only where it cannot be read as anything else.
    safe = [text for text in texts if text and text.isprintable() and '"' not in text]
    limits += [f"The stop token {text!a} cannot be written in a Modelfile." for text in texts if text not in safe]
    limits += ["With this Modelfile, Ollama takes no images. llama-server does."] * images
    parameters = [("stop", f'"{text}"') for text in safe] + list(_sampling(generation))
    if length > _OLLAMA_CONTEXT:
        parameters.append(("num_ctx", str(length)))
    lines = [
        *(f"# {limit}" for limit in limits),
        f"FROM ./{gguf}",
        f'TEMPLATE """{source}"""',
        *(f"PARAMETER {name} {value}" for name, value in parameters),
    ]
    return Modelfile("\n".join(lines) + "\n", limits)


def _sampling(generation: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Ollama's own defaults sample, and penalise repeats, which spoils answers such as JSON."""

    def number(name: str, default: float) -> str:
        value = generation.get(name)
        return str(type(default)(value if isinstance(value, int | float) else default))

    if generation.get("do_sample"):
        yield from ((name, number(name, default)) for name, default in _SAMPLING.items())
    else:
        yield "temperature", "0"
    yield "repeat_penalty", number("repetition_penalty", 1.0)


def _template(tokenizer: Any, format: PromptFormat) -> tuple[str, list[str]]:
    template = template_of(tokenizer, format)
    # Ollama's tokenizer adds the start token itself, wherever the model's own tokenizer does.
    start = tokenizer.bos_token if tokens_of(tokenizer).opening == [tokenizer.bos_token_id] else ""

    def whole(chat: Chat) -> str:
        return template.tried(*template.adapted(chat, None))

    def render(chat: Chat) -> str:
        return whole(chat).removeprefix(start)

    derived = GoTemplate.of(render)
    if derived is None or differs(derived, render, [1], 'It\'s <b> & "é",\n\nnumber {}.'.format):
        return _AS_IT_STANDS, [
            "The chat template rewrites a message's text, which Ollama's templates cannot do. Ollama will pass a "
            "prompt on as it stands, so write the trained form yourself, or use llama-server."
        ]
    limits = list(_limits(derived, render, template))
    if not whole(chat_of([USER])).startswith(start):
        limits.append("Ollama begins each prompt with the start token, which the chat template does not write.")
    return derived.source(), limits


def _limits(derived: GoTemplate, render: Render, template: Template) -> Iterator[str]:
    def thinks(index: int) -> str:
        return "<think>\nWhy.\n</think>\n\n" * (index == 1) + f"Text {index}."

    if differs(derived, render, range(2, 6), "Text {}.".format):
        yield "In a chat of several turns, Ollama's prompt differs from the trained one. A single question is exact."
    else:
        if differs(derived, render, [1, 2], " \nText {}.\n ".format):
            yield "Ollama keeps the spaces and newlines around a message, which the chat template changes."
        if template.mentions_thoughts and differs(derived, render, [2], thinks):
            yield "Ollama keeps the reasoning of earlier answers as it is, which the chat template drops or moves."
    if "strftime_now" in text_of(template.source):
        yield "Where the chat template writes today's date, Ollama's has the date of the export."
    yield "Ollama's template has no tools. For tool calls use llama-server, which reads the chat template itself."
