"""Several labels a row, and regression, against transformers' own losses and against scores written out."""

from dataclasses import replace

import numpy as np
import pytest
import stock
import tiny
import torch

from snugtune.model.blueprint import Spread
from snugtune.spec.plan import Plan

UNEVEN = Plan(tokens=125, recomputed=1)
SETS = [(0,), (0, 2), (), (1, 2), (0,)]
PRICES = [1200.0, 950.0, 3100.0, 400.0, 1800.0]


def labelled(labels):
    return [replace(row, label=label) for row, label in zip(tiny.rows("classify"), labels, strict=True)]


def stock_loss(model, examples, labels):
    tokens = torch.nn.utils.rnn.pad_sequence([tiny.sequences(row)[0][0][0].long() for row in examples], True)
    return model(input_ids=tokens, attention_mask=tokens != 0, labels=torch.tensor(labels)).loss


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_several_labels_equal_transformers_under_an_uneven_split(family, tiny_model, tmp_path):
    learner = tiny.learner(tiny_model(family), "classify", UNEVEN, multi_label=True, tune="full")
    metrics, gradients = tiny.gradient(learner, labelled(SETS))
    model = stock.twin(learner.network, tmp_path)
    assert model.config.problem_type == "multi_label_classification"
    loss = stock_loss(model, labelled(SETS), [[float(label in own) for label in range(3)] for own in SETS])
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    tiny.assert_same(gradients, stock.gradients(model))


def test_labels_that_are_rightly_left_out_flatter_no_score(tiny_model):
    learner = tiny.learner(tiny_model("bert"), "classify", multi_label=True)
    said = torch.tensor([[1, -1, -1], [1, -1, -1], [-1, -1, -1], [-1, -1, 1], [1, -1, 1.0]])
    learner.network.scores = lambda pack: said[[row.row for row in pack.examples]]
    metrics = learner.runner.evaluate(learner.objective, [labelled(SETS)[:2], labelled(SETS)[2:]])
    assert metrics["accuracy"] == metrics["majority_accuracy"] == pytest.approx(2 / 5)
    assert metrics["micro_f1"] == pytest.approx(2 * 4 / (6 + 5))
    assert metrics["macro_f1"] == pytest.approx((1 + 0 + 1 / 2) / 3)
    assert metrics["per_class"]["c"] == {"precision": 0.5, "recall": 0.5, "f1": 0.5, "rows": 2}


def regressor(model, **fields):
    learner = tiny.learner(model, "regress", UNEVEN, **fields)
    learner.network.blueprint = replace(learner.network.blueprint, own_spread=Spread(1500, 900))
    return learner


@pytest.mark.parametrize(("family", "tune"), [("roberta", "lora"), ("llama", "full")])
def test_regression_equals_transformers_in_standard_deviations(family, tune, tiny_model, tmp_path):
    learner = regressor(tiny_model(family), tune=tune)
    metrics, gradients = tiny.gradient(learner, labelled(PRICES))
    model = stock.twin(learner.network, tmp_path)
    loss = stock_loss(model, labelled(PRICES), PRICES) / 900**2
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    # The saved last layer is in the user's units, and the trained one in units of 1,024.
    last = ("score.weight", "out_proj.weight", "out_proj.bias")
    expected = {name: grad * (1024 if name.endswith(last) else 1) for name, grad in stock.gradients(model).items()}
    tiny.assert_same(gradients, expected)


def test_regression_is_scored_in_the_users_units_beside_the_mean(tiny_model):
    learner, said, true = regressor(tiny_model("bert")), np.array([1000, 1100, 2500, 900, 1500.0]), np.array(PRICES)
    learner.network.scores = lambda pack: torch.tensor(said / 1024).float()[[row.row for row in pack.examples], None]
    metrics = learner.runner.evaluate(learner.objective, [labelled(PRICES)[:2], labelled(PRICES)[2:]])
    assert metrics == pytest.approx(
        {
            "loss": np.mean((said - true) ** 2) / 900**2,
            "mae": np.abs(said - true).mean(),
            "rmse": np.mean((said - true) ** 2) ** 0.5,
            "correlation": np.corrcoef(said, true)[0, 1],
            "baseline_mae": np.abs(1500 - true).mean(),
            "baseline_rmse": np.mean((1500 - true) ** 2) ** 0.5,
        },
        rel=1e-5,
    )
