"""A borrowed template, its options and an untrained end token, from training to export."""

import json
import shutil
from pathlib import Path

import pytest
import runs
import stock
import tiny
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

import snugtune
from snugtune.api import training
from snugtune.api.chat_template import check_same_template
from snugtune.api.setup import open_inputs
from snugtune.data.templates import template as template_module
from snugtune.spec.errors import InputError, SnugtuneError
from snugtune.spec.job import Job
from snugtune.storage import listing

TEMPLATE = (
    "{{ mood | default('calm') }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}<|stop|>"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
ASK = [{"role": "user", "content": "q"}]
QUICK = {"max_steps": 1, "eval_fraction": 0}


def prompt_of(folder, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(ASK, add_generation_prompt=True, tokenize=False, **options)


def first_text(model, **fields):
    inputs = open_inputs(Job.read(model=str(model), data=runs.ROWS["sft"][:1], **fields))
    return inputs.tokenizer.decode(next(iter(inputs.data.whole)).trunk.tokens)


def test_a_template_file_is_kept_with_the_run(tiny_model, tmp_path):
    file = tmp_path / "mine.jinja"
    file.write_text(TEMPLATE)
    fields = {"chat_template": str(file), "template_options": {"mood": 'so "glad"\n'}} | QUICK
    run = runs.train(tiny_model(), tmp_path, **fields)
    file.write_text(TEMPLATE + " ")
    with pytest.raises(InputError, match=r"mine\.jinja has changed"):
        runs.train(tiny_model(), tmp_path, **fields | {"max_steps": 2})
    with pytest.raises(InputError, match="is now the model's own"):
        runs.train(tiny_model(), tmp_path, **QUICK)
    file.unlink()
    assert runs.train(tiny_model(), tmp_path, **fields | {"max_steps": 2}).summary["steps"] == 2

    run.export(tmp_path / "out")
    assert prompt_of(tmp_path / "out") == 'so "glad"\n<|user|>q<|stop|><|assistant|>'
    assert prompt_of(tmp_path / "out", mood="x") == "x<|user|>q<|stop|><|assistant|>"
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    (stop,) = tokenizer.encode("<|stop|>")
    assert tokenizer.decode([stop], skip_special_tokens=True) == ""
    assert stop in transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id
    for path in (*(tmp_path / "out").iterdir(), run.path / "report.html"):
        assert str(tmp_path).encode() not in path.read_bytes()

    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    tokenizer.eos_token = "<|stop|>"
    rows = runs.ROWS["sft"][:2]
    assert run.evaluate(rows)["loss"] == pytest.approx(runs.sft_loss(model, tokenizer, rows), rel=1e-4)
    assert run.predict("q", max_new_tokens=4)["text"] == runs.greedy(model, tokenizer, "q", 4)
    assert first_text(run.path) == 'so "glad"\n<|user|>red 0?<|stop|><|assistant|>red!<|stop|>'
    assert first_text(run.path, template_options="mood=new").startswith("new<|user|>")


def test_a_template_is_known_past_a_damaged_record_and_without_reading_weights(tiny_model, tmp_path, monkeypatch):
    (file := tmp_path / "mine.jinja").write_text(TEMPLATE)
    run = runs.train(tiny_model(), tmp_path, **QUICK | {"chat_template": file, "max_steps": 2, "save_every": 1})
    (run.path / "checkpoints/step-00000002/model/snugtune.json").write_text('{"job": ')
    monkeypatch.setattr(listing, "checksum", lambda path: pytest.fail(f"{path} was read."))
    job = Job.read(run.path / "job.yaml")
    check_same_template(job, TEMPLATE)
    with pytest.raises(InputError, match="has changed"):
        check_same_template(job, TEMPLATE + " ")


def test_a_template_is_another_models_or_plain_or_beside_the_job_file(tiny_model, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(tmp_path / "other")
    assert first_text(tiny_model(), chat_template=tmp_path / "other").startswith("calm<|user|>")
    assert first_text(tiny_model(), chat_template="plain") == "User: red 0?\n\nAssistant: red!<|im_end|>"
    tokenizer.chat_template, tokenizer.bos_token = "{{ bos_token + 'x' }}" + TEMPLATE, None
    tokenizer.save_pretrained(shutil.copytree(tiny_model(), tmp_path / "no-start"))
    assert first_text(tmp_path / "no-start", chat_template=tmp_path / "no-start").startswith("xcalm")
    (tmp_path / "plain").touch()
    for name, recorded in (("other", str(tmp_path / "other")), ("plain", "plain")):
        (tmp_path / "job.yaml").write_text(f"model: m\nchat_template: {name}\n")
        assert Job.read(tmp_path / "job.yaml").record()["chat_template"] == recorded


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        (TEMPLATE, {"mod": 1}, r'never reads the option "mod" \(did you mean "mood"\?\)'),
        (TEMPLATE, {"messages": []}, 'never reads the option "messages"'),
        ("\n{% for m in %}", {}, r"not valid Jinja \(line 2"),
        ("hello", {}, "does not write out a question with its answer"),
        (None, {}, "There is no such file"),
    ],
)
def test_a_bad_template_or_option_is_named(source, options, cause, tiny_model, tmp_path):
    if source:
        (tmp_path / "t.jinja").write_text(source)
    with pytest.raises(InputError, match=cause):
        first_text(tiny_model(), chat_template=tmp_path / "t.jinja", template_options=options)


def test_the_check_sees_arguments_that_are_quoted_a_second_time(tiny_model, tmp_path, monkeypatch):
    (tmp_path / "t.jinja").write_text(TEMPLATE)
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"a":1}'}}]}
    fields = {"chat_template": tmp_path / "t.jinja", "out": tmp_path / "run", **QUICK}
    run = snugtune.train(model=tiny_model(), data=[{"messages": [*ASK, call]}], **fields)
    run.export(tmp_path / "right")
    whole = template_module.with_preamble
    monkeypatch.setattr(
        template_module, "with_preamble", lambda *a, **k: whole(*a, **k).replace("json.value is string", "false")
    )
    with pytest.raises(SnugtuneError, match="its chat template or tokenizer gives"):
        run.export(tmp_path / "wrong")


def with_unused_tokens(source, folder):
    """A base model in which <|im_end|> has the same output row as 30 other tokens."""
    weights = load_file(Path(shutil.copytree(source, folder), "model.safetensors"))
    head = weights.get("lm_head.weight", weights["model.embed_tokens.weight"])
    head[[4, *range(230, 260)]] = head.mean(0)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("family", ["qwen2", pytest.param("llama", marks=pytest.mark.exhaustive)])  # tied, and not
def test_an_untrained_end_token_is_learned_and_peft_loads_its_row(family, tiny_model, tmp_path):
    base = with_unused_tokens(tiny_model(family), tmp_path / "base")
    run = runs.train(base, tmp_path, max_steps=12, learning_rate=2e-2, batch_size=4, eval_fraction=0)
    model, tokenizer = runs.with_peft(run.path / "model")
    rows = runs.ROWS["sft"][:4]
    assert run.evaluate(rows)["loss"] == pytest.approx(runs.sft_loss(model, tokenizer, rows), rel=1e-4)
    # Among 31 equal rows, no model can give one of them more than a chance of 1 in 31.
    assert runs.answer_logprobs(model, tokenizer, "red 0?", "red!")[-1].exp() > 3 / 31
    assert not json.loads((run.path / "model" / "adapter_config.json").read_text())["modules_to_save"]
    run.export(tmp_path / "out")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert runs.sft_loss(merged, tokenizer, rows) == pytest.approx(runs.sft_loss(model, tokenizer, rows), rel=1e-4)
    later = runs.train(run.path, tmp_path / "later", learning_rate=0, **QUICK)
    again = runs.with_peft(later.path / "model")[0]
    assert runs.sft_loss(again, tokenizer, rows) == pytest.approx(runs.sft_loss(model, tokenizer, rows), rel=1e-4)


@pytest.mark.exhaustive
def test_dpo_is_evaluated_against_the_start_with_its_new_row(tiny_model, tmp_path):
    base = with_unused_tokens(tiny_model(), tmp_path / "base")
    run = runs.train(base, tmp_path, "dpo", max_steps=1)
    assert run.evaluate()["loss"] == pytest.approx(run.summary["eval_loss"], rel=1e-4)


def test_a_run_in_format_1_keeps_the_bases_rows(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "open_to_train", open_inputs)  # as if it were resumed
    base = with_unused_tokens(tiny_model(), tmp_path / "base")
    old = runs.train(base, tmp_path / "old", run_format=1, **QUICK)
    assert "trainable_token_indices" not in (old.path / "model" / "adapter_config.json").read_text()


@pytest.mark.parametrize(("family", "tokens"), [("qwen2", [9, 4]), ("llama", {"lm_head": [4], "embed_tokens": [3]})])
def test_pefts_own_trainable_tokens_are_read(family, tokens, tiny_model, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_model(family))
    model = get_peft_model(base, LoraConfig(target_modules=["q_proj"], trainable_token_indices=tokens)).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=0.3)
    model.save_pretrained(tmp_path)
    example = tiny.rows("sft")[0]
    example.trunk.tokens[[2, 6, 8]] = 3, 9, 4
    found = tiny.gradient(tiny.learner(tmp_path, nudged=False), [example])[0]["loss"]
    assert found == pytest.approx(stock.sft_loss(model, [example]).item(), rel=1e-4)
