"""Tokenizers, chat templates in the styles of the common families, and short ways to open and read data."""

from functools import cache

import tiny
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from snugtune.data.dataset import open_data
from snugtune.spec.job import Job

LLAMA = (
    "{{ bos_token }}{% for m in messages %}<|head|>{{ m.role }}<|body|>\n\n{{ m.content | trim }}<|eot|>{% endfor %}"
    "{% if add_generation_prompt %}<|head|>assistant<|body|>\n\n{% endif %}"
)
# No system turn, and roles must take turns.
GEMMA = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('roles must take turns') }}{% endif %}"
    "<|head|>{{ 'model' if m.role == 'assistant' else 'user' }}\n{{ m.content | trim }}<|eot|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|head|>model\n{% endif %}"
)
# The system text moves to whichever user message comes last, and is gone once that is answered.
MISTRAL = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] "
    "{{ messages[0].content + '\\n\\n' if loop.last and messages[0].role == 'system' else '' }}{{ m.content }}[/INST]"
    "{% elif m.role == 'assistant' %} {{ m.content }}</s>{% endif %}{% endfor %}"
)
# Only the last answer shows its reasoning. It knows tools.
QWEN = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}<think>{{ m.reasoning_content or '' }}</think>{% endif %}"
    "{{ m.content }}{% for c in m.tool_calls or [] %}CALL {{ c.function.name }} {{ c.function.arguments | tojson }}"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# The prompt opens a thought, and the template drops every answer's reasoning.
THINKER = (
    "{% for m in messages %}<|head|>{{ m.role }}<|body|>{{ m.content.split('</think>')[-1] }}<|eot|>{% endfor %}"
    "{% if add_generation_prompt %}<|head|>assistant<|body|><think>\n{% endif %}"
)
TEMPLATES = {"chatml": tiny.CHATML, "llama": LLAMA, "gemma": GEMMA, "mistral": MISTRAL, "qwen": QWEN, "base": None}
_SPECIALS = ["<|head|>", "<|body|>", "<|eot|>", "[INST]", "[/INST]"]


@cache
def tokenizer(style="chatml"):
    """One token a byte, so that lengths can be counted by eye."""
    made = tiny.tokenizer(chat=False, encoder=style == "encoder")
    made.add_tokens(_SPECIALS, special_tokens=True)
    made.chat_template = (TEMPLATES | {"thinker": THINKER}).get(style)
    return made


@cache
def merging_tokenizer(style):
    """As SentencePiece models have: words merge with the space before them, and a text gets a start token."""
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    alphabet = [chr(code) for code in (10, *range(33, 127))]
    trainer = trainers.BpeTrainer(special_tokens=["<unk>", *tiny.SPECIALS, *_SPECIALS], initial_alphabet=alphabet)
    backend.train_from_iterator(["the cat sat on the mat user assistant model User: Assistant:"], trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 2)])
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    made.chat_template = TEMPLATES[style]
    return made


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def system(content):
    return {"role": "system", "content": content}


def opened(data, style="chatml", context=4096, earlier=None, **fields):
    """`earlier` holds what an earlier run fixed. Nothing is held out unless a test asks."""
    fields = {"eval_fraction": 0} | fields
    job = Job.read(model="tiny", data=data, **fields)
    return open_data(job, tokenizer(style), context=context, encoder=style == "encoder", **earlier or {})


def text(span, trained=False):
    return tokenizer().decode(span.tokens[span.trained] if trained else span.tokens)


def sequences(example):
    """Each sequence's text, and its trained part."""
    trunk = example.trunk
    return [(text(trunk) + text(b), text(b, True)) for b in example.branches] or [(text(trunk), text(trunk, True))]


def only(row, style="chatml", **fields):
    (example,) = opened([row], style, **fields).train
    return example


def contents(data):
    return [(text(example.trunk), data.labels and data.labels[example.label]) for example in data.train]
