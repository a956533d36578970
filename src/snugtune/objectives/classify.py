"""Classification: cross-entropy over a row's class, or binary cross-entropy over each of its labels."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from snugtune.data.example import Example
from snugtune.data.pack import Pack
from snugtune.objectives.class_scores import class_scores, label_set_scores
from snugtune.objectives.head_start import fit_head
from snugtune.objectives.objective import Objective, Passes, Term
from snugtune.spec.tasks import CLASSIFY


def classify_loss(logits: Tensor, labels: Tensor, reduction: str = "none") -> Tensor:
    """logits: (rows, classes). labels: (rows,). Returns (rows,), or with "sum" their sum."""
    return cross_entropy(logits, labels, reduction=reduction)


def label_set_loss(logits: Tensor, flags: Tensor) -> Tensor:
    """logits, flags: (rows, labels), with a flag of 1 where the row has the label. Returns (rows,)."""
    return binary_cross_entropy_with_logits(logits, flags, reduction="none").mean(1)


def flags_of(label_sets: Sequence[Sequence[int]], labels: int) -> NDArray[np.float32]:
    """(rows, labels), from the indices of each row's labels."""
    flags = np.zeros((len(label_sets), labels), np.float32)
    for row, own in zip(flags, label_sets, strict=True):
        row[list(own)] = 1
    return flags


class Classify(Objective):
    """Learns each row's class, or its labels. Held out, it also gives each class's scores."""

    task = CLASSIFY
    options = ("balance_classes",)

    def begin(self, batches: Iterable[Sequence[Example]], passes: Passes) -> None:
        fit_head(self.network, batches, passes)

    def terms(self, pack: Pack) -> dict[str, Term]:
        """To balance classes, each logit is raised by the log of its class's rows (Menon et al., 2021).

        That accounts for how common a class is, so the model's own logits are left to tell what the text says.
        """
        logits, rows = self.network.scores(pack), self.network.blueprint.label_rows
        balances = self.job.balance_classes and rows
        return self._terms(pack, logits, self.network.device.put(np.log(rows, dtype=np.float32)) if balances else 0)

    def _terms(self, pack: Pack, logits: Tensor, log_rows: Tensor | float = 0) -> dict[str, Term]:
        if self.job.multi_label:
            flags = self.network.device.put(flags_of([example.label for example in pack.examples], logits.shape[1]))
            return {
                "loss": Term(label_set_loss(logits, flags).sum(), "rows", 1.0),
                "accuracy": Term(((logits > 0) == (flags > 0)).all(1).sum(), "rows"),
            }
        labels = self.network.device.put(np.array([example.label for example in pack.examples], dtype=np.int64))
        return {
            "loss": Term(classify_loss(logits + log_rows, labels, "sum"), "rows", 1.0),
            "accuracy": Term((logits.argmax(-1) == labels).sum(), "rows"),
        }

    def evaluation_terms(self, pack: Pack) -> dict[str, Term]:
        """Each cell of the confusion matrix that is not empty is a term too, named "label>answer", or "0,2>2"."""
        logits = self.network.scores(pack)
        if self.job.multi_label:
            pairs = zip(pack.examples, (logits > 0).cpu().numpy(), strict=True)
            cells = Counter(f"{_named(example.label)}>{_named(np.flatnonzero(said))}" for example, said in pairs)
        else:
            answers = zip(pack.examples, logits.argmax(-1).tolist(), strict=True)
            cells = Counter(f"{example.label}>{answer}" for example, answer in answers)
        counts = self.network.device.put(np.array(list(cells.values())))
        return self._terms(pack, logits) | {cell: Term(count, "") for cell, count in zip(cells, counts, strict=True)}

    def summarise(self, means: dict[str, Any]) -> dict[str, Any]:
        cells = {tuple(map(_indices, name.split(">"))): round(count) for name, count in means.items() if ">" in name}
        names = self.network.blueprint.labels
        if self.job.multi_label:
            return {"loss": means["loss"], "accuracy": means["accuracy"]} | label_set_scores(names, cells)
        confusion: dict[str, dict[str, int]] = {}
        right, rows, said = ([0] * len(names) for _ in range(3))
        for ((label,), (answer,)), count in sorted(cells.items()):
            confusion.setdefault(names[label], {})[names[answer]] = count
            rows[label] += count
            said[answer] += count
            right[label] += count * (label == answer)
        overall = {"loss": means["loss"], "accuracy": means["accuracy"], "majority_accuracy": max(rows) / sum(rows)}
        return overall | class_scores(names, right, rows, said) | {"confusion": confusion}


def _named(indices: Iterable[Any]) -> str:
    return ",".join(map(str, indices))


def _indices(name: str) -> tuple[int, ...]:
    return tuple(int(index) for index in name.split(",") if index)
