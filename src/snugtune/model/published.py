"""The files that a publisher ships beside the weights, changed only where training changed what they say.

transformers writes these files in the form of its own version, which older versions and other programs refuse or
misread. So they are copied, and edited as JSON.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
import transformers

from snugtune.model.blueprint import Blueprint
from snugtune.model.transforms import adapt, build
from snugtune.spec.errors import InputError
from snugtune.storage.layout import Layout
from snugtune.storage.source import CONFIG, Source

GENERATION = "generation_config.json"
_TOKENIZER_CONFIG, _TEMPLATE, _TEMPLATES = "tokenizer_config.json", "chat_template.jinja", "additional_chat_templates"
# A local folder may hold anything, the user's data too, so only these are taken.
_TOKENIZER_FILES = (
    *("tokenizer.json", _TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("tokenizer.model", "tokenizer.model.v*", "sp*.model", "sentencepiece*.model", "*.tiktoken"),
    *("vocab.json", "vocab.txt", "merges.txt", _TEMPLATE, "chat_template.json", f"{_TEMPLATES}/*.jinja"),
)
_MODEL_FILES = (CONFIG, GENERATION, "*processor_config.json")
# These are copied, and never run.
_CODE = ("configuration_*.py", "modeling_*.py", "tokenization_*.py", "*processing_*.py")
_FLAGS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


class Files(dict[str, bytes]):
    """Contents by name."""

    def fields(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self.get(name, b"{}")))
        except (ValueError, TypeError) as error:
            raise InputError(f"The base model's {name} cannot be read: {error}") from None

    @contextmanager
    def edited(self, name: str, create: bool = False) -> Iterator[dict[str, Any]]:
        """A file whose fields stay as they were keeps its bytes."""
        fields = self.fields(name)
        yield fields
        if (create or name in self) and fields != self.fields(name):
            self[name] = (json.dumps(fields, indent=2, ensure_ascii=False) + "\n").encode()


class Published:
    """The form in which `blueprint`'s model is written whole: its base's, with `tokenizer`'s new tokens.

    The small files are read at once, so that a checkpoint needs neither the hub nor the base's folder for them.
    """

    def __init__(self, blueprint: Blueprint, tokenizer: Any) -> None:
        self.blueprint, source = blueprint, blueprint.source
        with torch.device("meta"):
            self._model = build(blueprint, until=adapt).model if blueprint.full else blueprint.stock()
        self.layout = Layout(source.weight_files(), self._model, self.keeps_class)
        own = (*_TOKENIZER_FILES, *tokenizer.vocab_files_names.values())
        wanted = (*own, *_MODEL_FILES, *(_CODE if getattr(source.config, "auto_map", None) else ()))
        paths = {name: source.files.file(name) for name in source.files.names() if _matches(name, wanted)}
        # Loading a large tokenizer a second time takes seconds, so it is only done if this one may differ.
        if source.adapter or blueprint.job.add_tokens or blueprint.classifier:
            before = None
            with suppress(InputError):
                before = replace(source, adapter=None).tokenizer()
            if source.adapter and not (before and before.get_vocab().items() <= tokenizer.get_vocab().items()):
                before = source.tokenizer()  # The adapter came with another vocabulary.
                found = {path.relative_to(source.adapter).as_posix(): path for path in source.adapter.rglob("*")}
                paths = {name: path for name, path in paths.items() if not _matches(name, own)}
                paths |= {name: path for name, path in found.items() if _matches(name, own)}
        else:
            before = tokenizer
        self._files = Files({name: path.read_bytes() for name, path in paths.items() if path})
        _add_tokens(self._files, before, tokenizer)
        if blueprint.job.max_image_size:  # Whoever loads it then scales images as training did.
            changes = source.processor(blueprint.job.max_image_size).changes
            with self._files.edited("preprocessor_config.json") as fields:
                fields |= changes
            with self._files.edited("processor_config.json") as fields:
                fields.get("image_processor", {}).update(changes)
        for name in list(self._files):
            if name.endswith("config.json"):
                with self._files.edited(name) as fields:
                    _drop_paths(fields)

    def layout_from(self, copy: Path) -> Layout:
        """The same, reading what it carries over from a copy of the base."""
        return Layout(Source(str(copy), None).weight_files(), self._model, self.keeps_class)

    @property
    def keeps_class(self) -> bool:
        """Whether a language model was made of a language model. The publisher's class may hold more than ours."""
        names = self.blueprint.source.config.architectures or ()
        classes = [getattr(transformers, name, None) for name in names]
        return not self.blueprint.classifier and all(each is None or each.can_generate() for each in classes)

    def write(self, tokenizer: Any, end_tokens: Sequence[int], folder: Path) -> None:
        """Everything but the weights. `tokenizer` has the chat template to write."""
        files = Files(self._files)
        with files.edited(CONFIG) as fields:
            self._update_config(fields, tokenizer)
        if self.blueprint.classifier:
            files.pop(GENERATION, None)
        else:
            _add_stops(files, self._model.config, end_tokens)
        _set_template(files, tokenizer.chat_template)
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)

    def _update_config(self, fields: dict[str, Any], tokenizer: Any) -> None:
        blueprint, config = self.blueprint, self.blueprint.config()
        if blueprint.classifier:
            # A decoder's classifier finds each row's last token by this id, so it must be one that no text ends with.
            config.get_text_config().pad_token_id = tokenizer.pad_token_id
            fields["id2label"] = config.id2label  # It gives the head's size, even where the names are the defaults.
            fields.pop("num_labels", None)
        _apply_changes(fields, blueprint.source.config.to_dict(), config.to_dict())
        fields.pop("quantization_config", None)
        if not self.keeps_class or not fields.get("architectures"):
            fields["architectures"] = [type(self._model).__name__]
        dtype = str(blueprint.dtype).removeprefix("torch.")
        if not _set_dtype(fields, dtype) and dtype != "float32":
            fields["torch_dtype"] = dtype  # Every version reads this name.


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) and name.count("/") == pattern.count("/") for pattern in patterns)


def is_path_note(name: str, value: Any) -> bool:
    """transformers notes where it loaded a model from, and never reads that again."""
    return name.endswith(("_path", "_file", "_dir")) and isinstance(value, str) and bool(PureWindowsPath(value).anchor)


def _drop_paths(fields: dict[str, Any]) -> None:
    for name, value in list(fields.items()):
        if isinstance(value, dict):
            _drop_paths(value)
        elif is_path_note(name, value):
            del fields[name]


def _apply_changes(fields: dict[str, Any], before: dict[str, Any], after: dict[str, Any]) -> None:
    for name, value in after.items():
        if value != before.get(name):
            if name.endswith("_config") and isinstance(value, dict):
                _apply_changes(fields.setdefault(name, {}), before.get(name) or {}, value)
            else:
                fields[name] = value


def _set_dtype(fields: dict[str, Any], dtype: str) -> bool:
    """Under the names that the publisher used. Returns whether the top level has one."""
    for name, value in fields.items():
        if name.endswith("_config") and isinstance(value, dict):
            _set_dtype(value, dtype)
    names = [name for name in ("dtype", "torch_dtype") if fields.get(name)]
    fields |= dict.fromkeys(names, dtype)
    return bool(names)


def _add_stops(files: Files, config: Any, end_tokens: Sequence[int]) -> None:
    # Without the file, transformers takes these settings from the config.
    settings = files.fields(GENERATION)
    if GENERATION not in files:
        settings = transformers.GenerationConfig.from_model_config(config).to_diff_dict()
    stops = stop_tokens(settings.get("eos_token_id"))
    if not set(end_tokens) <= set(stops):
        with files.edited(GENERATION, create=True) as fields:
            fields |= settings | {"eos_token_id": list(dict.fromkeys([*end_tokens, *stops]))}
            fields.pop("_from_model_config", None)  # It would let the config's stop token override these.


def stop_tokens(setting: int | list[int] | None) -> list[int]:
    return [setting] if isinstance(setting, int) else setting or []


def _add_tokens(files: Files, before: Any, after: Any) -> None:
    """Write the tokens that `after` has gained, and their roles, into each file that lists such things."""
    known = before.added_tokens_decoder
    new = {
        index: {flag: getattr(token, flag) for flag in _FLAGS}
        for index, token in sorted(after.added_tokens_decoder.items())
        if index not in known
    }
    roles = {role: text for role, text in after.special_tokens_map.items() if text != getattr(before, role, None)}
    if new and "tokenizer.json" in files:
        with files.edited("tokenizer.json") as fields:
            # Ids go by the order of this list, so it must also have the tokens that only the other files named.
            listed = {token["id"]: token for token in fields["added_tokens"]}
            earlier = {index: {flag: getattr(token, flag) for flag in _FLAGS} for index, token in known.items()}
            fields["added_tokens"] = [{"id": i} | token for i, token in sorted((earlier | listed | new).items())]
    with files.edited("added_tokens.json", create="tokenizer.json" not in files) as fields:
        fields |= {token["content"]: index for index, token in new.items()}
    with files.edited("special_tokens_map.json") as fields:
        fields |= roles
    with files.edited(_TOKENIZER_CONFIG, create=True) as fields:
        fields |= roles
        if "added_tokens_decoder" in fields:
            fields["added_tokens_decoder"] |= {str(index): token for index, token in new.items()}


def _set_template(files: Files, template: str | dict[str, str] | None) -> None:
    """Wherever the publisher keeps one, since programs differ in which place they read."""
    named = _by_name(template)
    own_files = {"default" if name == _TEMPLATE else Path(name).stem: name for name in files if name.endswith(".jinja")}
    in_config = _by_name(files.fields(_TOKENIZER_CONFIG).get("chat_template"))
    in_files = {name: files[file].decode().replace("\r\n", "\n") for name, file in own_files.items()}
    if not named or named == (in_files or in_config):
        return
    if in_config:
        listed = [{"name": name, "template": text} for name, text in named.items()]
        with files.edited(_TOKENIZER_CONFIG) as fields:
            fields["chat_template"] = template if isinstance(template, str) else listed
    if own_files or not in_config:
        for file in own_files.values():
            del files[file]
        files |= {
            _TEMPLATE if n == "default" else f"{_TEMPLATES}/{Path(n).name}.jinja": t.encode() for n, t in named.items()
        }
    if "default" in named:
        with files.edited("chat_template.json") as fields:
            fields["chat_template"] = named["default"]


def _by_name(template: Any) -> dict[str, str]:
    if isinstance(template, list):
        return {each["name"]: each["template"] for each in template}
    return {"default": template} if isinstance(template, str) else template or {}
