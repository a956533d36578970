"""ORPO, SimPO and KTO against TRL's trainers, which take the update whole while snugtune splits it unevenly."""

from dataclasses import replace

import pytest
import stock
import tiny
import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

from snugtune.objectives.reference_free import orpo_loss
from snugtune.spec.plan import Plan

UNEVEN = Plan(tokens=125, chunk=16, recomputed=2)
PAIRS = tiny.rows("dpo")
RATED = [replace(pair, branches=pair.branches[:1], label=row % 2) for row, pair in enumerate(PAIRS)]
QUIET = {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False}
TEXTS = Dataset.from_list([{"prompt": "a", "chosen": " b", "rejected": " c"}] * 2)  # TRL needs some to start
EXHAUSTIVE = pytest.mark.exhaustive


def assert_equals_trl(trainer, rows, metrics, gradients):
    trainer.model.train()
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(rows))
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    tiny.assert_same(gradients, stock.gradients(trainer.model))


def as_trl_has(pair):
    row = {}
    for side, (tokens, trained) in zip(("chosen", "rejected"), tiny.sequences(pair), strict=True):
        row[f"{side}_input_ids"], row[f"{side}_attention_mask"] = tokens[0].tolist(), [1] * tokens.shape[1]
        row[f"{side}_labels"] = torch.where(trained, tokens, -100)[0].tolist()
    return row


@pytest.mark.parametrize(("family", "tune"), [("llama", "lora"), pytest.param("lfm2", "full", marks=EXHAUSTIVE)])
def test_orpo_equals_trl(family, tune, tiny_model, tmp_path):
    learner = tiny.learner(tiny_model(family), "orpo", UNEVEN, beta=0.7, tune=tune)
    settings = ORPOConfig(str(tmp_path), beta=0.7, remove_unused_columns=False, **QUIET)
    model = stock.twin(learner.network, tmp_path)
    trainer = ORPOTrainer(model, settings, train_dataset=TEXTS, processing_class=tiny.tokenizer())
    assert_equals_trl(trainer, list(map(as_trl_has, PAIRS)), *tiny.gradient(learner, PAIRS))


def test_orpo_stays_finite_on_an_answer_that_the_model_is_sure_of():
    chosen = torch.zeros(1, requires_grad=True)
    orpo_loss(chosen, torch.zeros(1)).backward()
    assert chosen.grad.isfinite().all()


@pytest.mark.parametrize("sft_weight", [0.3, pytest.param(0.0, marks=EXHAUSTIVE)])
def test_simpo_equals_trl(sft_weight, tiny_model, tmp_path):
    learner = tiny.learner(tiny_model(), "simpo", UNEVEN, simpo_gamma=0.8, sft_weight=sft_weight)
    options = {"loss_type": "simpo", "beta": 2.0, "simpo_gamma": 0.8, "cpo_alpha": sft_weight}
    settings = CPOConfig(str(tmp_path), remove_unused_columns=False, **options, **QUIET)
    model = stock.twin(learner.network, tmp_path)
    trainer = CPOTrainer(model, settings, train_dataset=TEXTS, processing_class=tiny.tokenizer())
    assert_equals_trl(trainer, list(map(as_trl_has, PAIRS)), *tiny.gradient(learner, PAIRS))


@pytest.mark.parametrize(("rows", "tune"), [(RATED, "lora"), (PAIRS, "full")], ids=["rated", "pairs"])
def test_kto_equals_trl(rows, tune, tiny_model, tmp_path):
    weights = {"beta": 0.3, "desirable_weight": 1.4, "undesirable_weight": 0.8}
    learner = tiny.learner(tiny_model(), "kto", UNEVEN, tune=tune, **weights)
    if learner.objective.remembers_start(streaming=False):
        learner.network.start.remember()
    # A step towards every answer makes the mismatched ones likelier too, so that the KL is not clamped to 0.
    tiny.gradient(learner, [replace(row, branches=(answer,), label=1) for row in rows for answer in row.branches])
    learner.apply(1.0, 5e-3)
    metrics, gradients = tiny.gradient(learner, rows)
    assert metrics["kl"] > 0.1

    model = stock.twin(learner.network, tmp_path)
    reference = AutoModelForCausalLM.from_pretrained(tiny_model(), attn_implementation="eager")
    settings = trl.KTOConfig(str(tmp_path), max_length=None, **weights, **QUIET)
    trainer = trl.KTOTrainer(model, reference, settings, train_dataset=TEXTS, processing_class=tiny.tokenizer())
    theirs = [
        {
            "prompt_ids": row.trunk.tokens.tolist(),
            "completion_ids": answer.tokens.tolist(),
            "KL_completion_ids": rows[number - 1].branches[side].tokens.tolist(),
            "label": side == 0 and row.label != 0,
        }
        for number, row in enumerate(rows)
        for side, answer in enumerate(row.branches)
    ]
    assert_equals_trl(trainer, theirs, metrics, gradients)
