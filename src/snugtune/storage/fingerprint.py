"""Fingerprints of a model's files. They depend on content alone, never on a path or a date."""

import json
from collections.abc import Sequence
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from snugtune.spec.sizes import MiB
from snugtune.storage.tensor_files import TensorFiles, stamp

# Saved runs hold fingerprints that were made with these numbers, so they can never change.
BYTES, READS, PAGE = 64 * MiB, 4096, 4096
_TOKENIZER = ("tokenizer*", "vocab.*", "merges.txt", "*_tokens*.json", "chat_template.*", "additional_chat_templates/*")
# These say where a model lies and what wrote it, and leave its outputs as they are.
_INCIDENTAL = ("_name_or_path", "transformers_version", "base_model_name_or_path", "revision", "peft_version")


def of_weights(paths: Sequence[Path]) -> str:
    """Every tensor's name, shape and dtype, with all the values of a small model or a sample of each of a large one."""
    return _of_weights(tuple((path, stamp(path)) for path in paths))


@lru_cache(32)
def _of_weights(stamped: tuple[tuple[Path, tuple[int, ...]], ...]) -> str:
    files, digest = TensorFiles([path for path, _ in stamped]), sha256()
    count = max(1, len(files.sizes))
    blocks = max(2, READS // count)
    size = max(PAGE, BYTES // (count * blocks))
    if sum(files.sizes.values()) <= BYTES:
        blocks, size = BYTES // MiB, MiB  # which covers any of its tensors whole
    for key in sorted(files.shapes):
        digest.update(f"{key}{files.shapes[key]}".encode())
        for part in files.sample(key, blocks, size):
            digest.update(part)
    return digest.hexdigest()[:32]


def of_config(fields: dict[str, Any]) -> str:
    kept = {name: value for name, value in fields.items() if name not in _INCIDENTAL}
    return sha256(json.dumps(kept, sort_keys=True).encode()).hexdigest()[:32]


def of_tokenizer(folder: Path) -> str:
    digest = sha256()
    for path in sorted({path for pattern in _TOKENIZER for path in folder.glob(pattern) if path.is_file()}):
        digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()[:32]
