"""The guides' commands as they are printed, on tiny models and for two updates."""

import re
import shlex
from pathlib import Path

import pytest

from snugtune import cli

ROOT = Path(__file__).parents[2]
SLOWER = [pytest.param(guide, marks=pytest.mark.exhaustive) for guide in ("chat-bot", "preferences", "rl")]


@pytest.mark.parametrize("guide", ["classifier", *SLOWER])
def test_every_command_succeeds(guide, tiny_model, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    models = {
        "HuggingFaceTB/SmolLM2-135M-Instruct": tiny_model(),
        "distilbert/distilbert-base-uncased": tiny_model("distilbert"),
    }
    text = (ROOT / "docs" / "guides" / f"{guide}.md").read_text()
    commands = re.findall(r"^snugtune (.*)", text.replace("\\\n", "").replace(" --max-steps 20", ""), re.MULTILINE)
    assert len(commands) >= 3
    for command in commands:
        words = [models.get(word, word) for word in shlex.split(command)]
        assert cli.run(words + ["--max-steps", "2"] * (words[0] == "train")) == 0, command
