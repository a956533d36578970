"""DPO and reward models against TRL's trainers, which take the update whole while snugtune splits it unevenly."""

import math

import pytest
import stock
import tiny
import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM

from snugtune.spec.plan import Plan

UNEVEN = Plan(tokens=125, chunk=16, recomputed=2)
PAIRS = tiny.rows("dpo")
QUIET = {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False, "max_length": None}
TEXTS = Dataset.from_list([{"prompt": "a", "chosen": " b", "rejected": " c"}])  # TRL needs some to start


def trl_loss(trainer, rows):
    trainer.model.train()
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(rows))
    loss.backward()
    return loss.item()


@pytest.mark.parametrize(
    ("family", "ours", "theirs"),
    [
        ("llama", {}, {}),
        ("gemma2", {}, {}),
        ("gemma2", {"tune": "full"}, {}),
        ("lfm2", {}, {}),
        ("olmo_hybrid", {}, {}),
        ("llama", {"dpo_loss": "ipo"}, {"loss_type": ["ipo"]}),
        ("llama", {"sft_weight": 0.3}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.3]}),
    ],
)
def test_dpo_equals_trl(family, ours, theirs, tiny_model, tmp_path):
    learner = tiny.learner(tiny_model(family), "dpo", UNEVEN, beta=0.2, **ours)
    learner.objective.begin([PAIRS], learner.runner)
    for weight in learner.network.start.replaced_weights():
        weight.data.mul_(1.02)
    metrics, gradients = tiny.gradient(learner, PAIRS)

    model = stock.twin(learner.network, tmp_path)
    reference = AutoModelForCausalLM.from_pretrained(tiny_model(family), attn_implementation="eager")
    settings = trl.DPOConfig(str(tmp_path), beta=0.2, **QUIET, **theirs)
    trainer = trl.DPOTrainer(model, reference, settings, train_dataset=TEXTS, processing_class=tiny.tokenizer())
    names = ("prompt_ids", "chosen_ids", "rejected_ids")
    rows = [
        {name: span.tokens.tolist() for name, span in zip(names, (p.trunk, *p.branches), strict=True)} for p in PAIRS
    ]
    assert metrics["loss"] == pytest.approx(trl_loss(trainer, rows), rel=1e-4)
    tiny.assert_same(gradients, stock.gradients(model))


@pytest.mark.parametrize("family", ["llama", "gemma2", "bert"])
def test_the_reward_model_equals_trl(family, tiny_model, tmp_path):
    learner = tiny.learner(tiny_model(family), "reward", UNEVEN)
    metrics, gradients = tiny.gradient(learner, PAIRS)

    model = stock.twin(learner.network, tmp_path)
    settings = trl.RewardConfig(str(tmp_path), **QUIET)
    trainer = trl.RewardTrainer(model, settings, train_dataset=TEXTS, processing_class=tiny.tokenizer())
    sides = [[tokens[0].tolist() for tokens, _ in tiny.sequences(pair)] for pair in PAIRS]
    rows = [{"chosen_ids": chosen, "rejected_ids": rejected} for chosen, rejected in sides]
    assert metrics["loss"] == pytest.approx(trl_loss(trainer, rows), rel=1e-4)
    tiny.assert_same(gradients, stock.gradients(model))


@pytest.mark.parametrize("fields", [{}, {"tune": "full"}, {"quantize": "nf4", "lora_dropout": 0.3}])
def test_the_first_dpo_loss_is_ln_2_even_on_top_of_an_earlier_run(fields, tiny_model, tmp_path):
    earlier = stock.saved(tiny.learner(tiny_model("gpt2", resid_pdrop=0.2)).network, tmp_path)
    learner = tiny.learner(earlier, "dpo", nudged=False, **fields)
    learner.objective.begin([PAIRS], learner.runner)
    metrics, _ = tiny.gradient(learner, PAIRS)
    assert metrics["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert metrics["grad_norm"] > 0


def test_with_a_stream_the_starting_weights_wait_on_the_host(tiny_model):
    def loss(streaming):
        learner = tiny.learner(tiny_model(), "dpo", tune="full")
        if learner.objective.remembers_start(streaming):
            learner.network.start.remember()
        else:
            learner.objective.begin([PAIRS], learner.runner)
        with torch.no_grad():
            learner.network.model.lm_head.weight.mul_(1.5)
        return tiny.gradient(learner, PAIRS)[0]["loss"]

    assert loss(True) == pytest.approx(loss(False)) != pytest.approx(math.log(2), abs=0.01)
