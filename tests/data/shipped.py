"""The chat templates that TRL ships, each on a tokenizer that has its markup as tokens."""

import importlib.util
import re
from functools import cache
from pathlib import Path

import pytest
import tiny
from tokenizers import AddedToken

_TRL = importlib.util.find_spec("trl")
PATHS = {p.stem: p for p in sorted(Path(_TRL.origin).parent.glob("chat_templates/*.jinja"))} if _TRL else {}
_MARKUP = re.compile(r"<[|｜][^<>\s'\"]+>|<[^<>\s|｜'\"]+\|>|<(?:start|end)_of_\w+>|</s>|</assistant>|\[/?[A-Z_]{4,}\]")
# The end-of-sequence token, where the template spells it out.
_EOS = ("<|END_OF_TURN_TOKEN|>", "<｜end▁of▁sentence｜>", "<|return|>")
# One of each kind of template.
SAMPLE = (
    *("deepseek_r1_distill", "deepseekv3_v5", "gemma4_v7", "glm4_7", "gptoss", "idefics3"),
    *("mistral_nemo", "nemotron_3_nano", "qwen3"),
)
NAMES = [pytest.param(name, marks=() if name in SAMPLE else pytest.mark.exhaustive) for name in PATHS]


@cache
def shipped(name):
    source, made = PATHS[name].read_text(encoding="utf-8"), tiny.tokenizer(chat=False)
    made.add_tokens(sorted(set(_MARKUP.findall(source))), special_tokens=True)
    made.add_tokens([AddedToken("<think>", normalized=False), AddedToken("</think>", normalized=False)])
    made.eos_token = next((token for token in _EOS if token in source), "</s>")
    made.chat_template = source
    return made
