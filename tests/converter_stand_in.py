"""Stands in for llama.cpp's programs, at the boundary of their processes. It converts nothing.

What it writes in place of a GGUF file is a record of what it was asked, and of the folder that it was given.
"""

import json
import os
import sys
from pathlib import Path


def install(folder, quantizer=False):
    """Make `folder` look like a clone of llama.cpp. A file named `fail` there holds the converter's last words."""
    (folder / "build" / "bin").mkdir(parents=True)
    for name in ("convert_hf_to_gguf.py", *["build/bin/llama-quantize"] * quantizer):
        (folder / name).write_text(f"#!{sys.executable}\n{Path(__file__).read_text()}")
        (folder / name).chmod(0o755)
    return folder


def convert(words):
    model, file = Path(words[0]), Path(words[words.index("--outfile") + 1])
    files = {path.name: path for path in model.iterdir()}
    configs = {name: json.loads(path.read_text()) for name, path in files.items() if name.endswith("config.json")}
    seen = {"options": words[3:], "files": sorted(files), "configs": configs, "offline": os.environ["HF_HUB_OFFLINE"]}
    file.write_text(json.dumps(seen))
    if (failure := Path(__file__).with_name("fail")).exists():
        sys.exit(f"INFO:hf-to-gguf:Loading model\n{failure.read_text()}")


def quantize(words):
    if words == ["--help"]:
        sys.exit(1)
    source, file, kind = words
    Path(file).write_text(json.dumps(json.loads(Path(source).read_text()) | {"quantized": kind}))


if __name__ == "__main__":
    (convert if __file__.endswith(".py") else quantize)(sys.argv[1:])
