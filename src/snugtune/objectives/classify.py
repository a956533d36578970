"""Classification: cross-entropy over the rows' labels."""

from collections import Counter
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.functional import cross_entropy

from snugtune.data.pack import Pack
from snugtune.objectives.class_scores import class_scores
from snugtune.objectives.objective import Objective, Term
from snugtune.spec.tasks import CLASSIFY


def classify_loss(logits: Tensor, labels: Tensor, reduction: str = "none") -> Tensor:
    """logits: (rows, classes). labels: (rows,). Returns (rows,), or with "sum" their sum."""
    return cross_entropy(logits, labels, reduction=reduction)


class Classify(Objective):
    """Learns each row's label. Held out, it also gives each class's scores and the confusion matrix."""

    task = CLASSIFY
    options = ("balance_classes",)

    def terms(self, pack: Pack) -> dict[str, Term]:
        """To balance classes, each logit is raised by the log of its class's rows (Menon et al., 2021).

        That accounts for how common a class is, so the model's own logits are left to tell what the text says.
        """
        logits, rows = self.network.scores(pack), self.network.blueprint.label_rows
        balances = self.job.balance_classes and rows
        return self._terms(pack, logits, self.network.device.put(np.log(rows, dtype=np.float32)) if balances else 0)

    def _terms(self, pack: Pack, logits: Tensor, log_rows: Tensor | float = 0) -> dict[str, Term]:
        labels = self.network.device.put(np.array([example.label for example in pack.examples], dtype=np.int64))
        return {
            "loss": Term(classify_loss(logits + log_rows, labels, "sum"), "rows", 1.0),
            "accuracy": Term((logits.argmax(-1) == labels).sum(), "rows"),
        }

    def evaluation_terms(self, pack: Pack) -> dict[str, Term]:
        """Each cell of the confusion matrix that is not empty is a term too, named "label>answer"."""
        logits = self.network.scores(pack)
        answers = zip(pack.examples, logits.argmax(-1).tolist(), strict=True)
        cells = Counter(f"{example.label}>{answer}" for example, answer in answers)
        counts = self.network.device.put(np.array(list(cells.values())))
        return self._terms(pack, logits) | {cell: Term(count, "") for cell, count in zip(cells, counts, strict=True)}

    def summarise(self, means: dict[str, Any]) -> dict[str, Any]:
        cells = {tuple(map(int, name.split(">"))): round(count) for name, count in means.items() if ">" in name}
        names = self.network.blueprint.labels
        confusion: dict[str, dict[str, int]] = {}
        right, rows, said = ([0] * len(names) for _ in range(3))
        for (label, answer), count in sorted(cells.items()):
            confusion.setdefault(names[label], {})[names[answer]] = count
            rows[label] += count
            said[answer] += count
            right[label] += count * (label == answer)
        overall = {"loss": means["loss"], "accuracy": means["accuracy"], "majority_accuracy": max(rows) / sum(rows)}
        return overall | class_scores(names, right, rows, said) | {"confusion": confusion}
