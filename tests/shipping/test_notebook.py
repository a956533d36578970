"""Every cell of the Colab notebook, on a tiny model and with a stand-in for llama.cpp's converter."""

import json
import re
import shutil
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_cells_lead_from_a_file_to_a_gguf(tiny_model, llama_cpp, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(EXAMPLES / "orders.jsonl", tmp_path)
    cells, scope = json.loads((EXAMPLES / "colab.ipynb").read_text(encoding="utf-8"))["cells"], {}
    for cell in cells:
        if cell["cell_type"] == "code":
            exec(compile("".join(cell["source"]), cell["id"], "exec"), scope)
        if cell["id"] == "settings":
            scope |= {"MODEL": tiny_model(), "LLAMA_CPP": llama_cpp}
            scope["OPTIONS"] |= {"max_steps": 2, "max_new_tokens": 4, "eval_every": 0}
    assert re.search(r"loss: \S+ before, \S+ after.*\nexact: 0.000 before", capsys.readouterr().out)
    assert [message["role"] for message in scope["chat"].messages] == ["user", "assistant"]
    (file,) = (tmp_path / "gguf").glob("*.gguf")
    assert f"-m {file.name} " in "".join(cells[-1]["source"]) and (tmp_path / "gguf" / "Modelfile").is_file()
