from dataclasses import replace

import pytest
import stock
import tiny
import torch

from snugtune.spec.plan import Plan


@pytest.mark.parametrize("tune", ["lora", "full"])
@pytest.mark.parametrize("family", [*tiny.ENCODERS, "gemma", "gemma2", "falcon", "gpt2"])
def test_loss_and_gradients_equal_transformers_classifiers_under_an_uneven_split(family, tune, tiny_model, tmp_path):
    learner = tiny.learner(tiny_model(family), "classify", Plan(tokens=125, recomputed=1), tune=tune)
    assert learner.network.blueprint.packed
    examples = tiny.rows("classify")
    metrics, gradients = tiny.gradient(learner, examples)

    model = stock.twin(learner.network, tmp_path)
    tokens = torch.nn.utils.rnn.pad_sequence([tiny.sequences(row)[0][0][0].long() for row in examples], True)
    output = model(input_ids=tokens, attention_mask=tokens != 0, labels=torch.tensor([row.label for row in examples]))
    output.loss.backward()
    assert metrics["loss"] == pytest.approx(output.loss.item(), rel=1e-5)
    tiny.assert_same(gradients, stock.gradients(model))


def test_evaluation_gives_accuracy_macro_f1_and_the_confusion_table(tiny_model):
    learner, examples = tiny.learner(tiny_model("bert"), "classify"), tiny.rows("classify", range(5, 11))
    answers = torch.tensor([0, 1, 1, 0, 0, 2])  # the labels are 0, 1, 2, 0, 1, 2
    learner.network.scores = lambda pack: torch.eye(3)[answers[[row.row for row in pack.examples]]]
    metrics = learner.runner.evaluate(learner.objective, [examples[:4], examples[4:]])
    assert metrics["accuracy"] == pytest.approx(4 / 6)
    assert metrics["macro_f1"] == pytest.approx((4 / 5 + 1 / 2 + 2 / 3) / 3)
    assert metrics["majority_accuracy"] == pytest.approx(2 / 6)
    assert metrics["per_class"]["a"] == pytest.approx({"precision": 2 / 3, "recall": 1, "f1": 4 / 5, "rows": 2})
    assert metrics["confusion"] == {"a": {"a": 2}, "b": {"a": 1, "b": 1}, "c": {"b": 1, "c": 1}}


def test_a_class_that_no_row_has_and_the_model_never_names_counts_against_macro_f1(tiny_model):
    learner = tiny.learner(tiny_model("bert"), "classify")
    examples = [row for row in tiny.rows("classify", range(5, 11)) if row.label < 2]
    learner.network.scores = lambda pack: torch.eye(3)[[row.label for row in pack.examples]]
    metrics = learner.runner.evaluate(learner.objective, [examples])
    assert metrics["accuracy"] == 1 and metrics["macro_f1"] == pytest.approx(2 / 3)
    assert metrics["per_class"]["c"] == {"precision": 0, "recall": 0, "f1": 0, "rows": 0}


def test_balanced_classes_train_on_adjusted_logits_and_are_evaluated_on_plain_ones(tiny_model, tmp_path):
    learner = tiny.learner(tiny_model("bert"), "classify", Plan(tokens=125), balance_classes=True)
    learner.network.blueprint = replace(learner.network.blueprint, label_rows=(150.0, 40.0, 8.0))
    examples = tiny.rows("classify")
    metrics, gradients = tiny.gradient(learner, examples)

    model, labels = stock.twin(learner.network, tmp_path), torch.tensor([row.label for row in examples])
    tokens = torch.nn.utils.rnn.pad_sequence([tiny.sequences(row)[0][0][0].long() for row in examples], True)
    output = model(input_ids=tokens, attention_mask=tokens != 0, labels=labels)
    odds = output.logits.exp() * torch.tensor([150, 40, 8])
    loss = -(odds[range(len(labels)), labels] / odds.sum(1)).log().mean()
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-5) and abs(loss - output.loss) > 0.1
    tiny.assert_same(gradients, stock.gradients(model))
    assert learner.runner.evaluate(learner.objective, [examples])["loss"] == pytest.approx(output.loss.item(), rel=1e-5)
