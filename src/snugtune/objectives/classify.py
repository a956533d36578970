"""Classification: cross-entropy over the rows' labels."""

from collections import Counter
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.functional import cross_entropy

from snugtune.data.pack import Pack
from snugtune.objectives.objective import Objective, Term
from snugtune.spec.tasks import CLASSIFY


def classify_loss(logits: Tensor, labels: Tensor, reduction: str = "none") -> Tensor:
    """logits: (rows, classes). labels: (rows,). Returns (rows,), or with "sum" their sum."""
    return cross_entropy(logits, labels, reduction=reduction)


class Classify(Objective):
    """Learns each row's label. Held out, it also gives macro F1 and the confusion matrix."""

    task = CLASSIFY

    def terms(self, pack: Pack) -> dict[str, Term]:
        return self._terms(pack, self.network.scores(pack))

    def _terms(self, pack: Pack, logits: Tensor) -> dict[str, Term]:
        labels = self.network.device.put(np.array([example.label for example in pack.examples], dtype=np.int64))
        return {
            "loss": Term(classify_loss(logits, labels, "sum"), "rows", 1.0),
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
        mentions: Counter[int] = Counter()
        for (label, answer), count in sorted(cells.items()):
            confusion.setdefault(names[label], {})[names[answer]] = count
            mentions[label] += count
            mentions[answer] += count
        f1 = [2 * cells.get((label, label), 0) / count for label, count in mentions.items()]
        return {
            "loss": means["loss"],
            "accuracy": means["accuracy"],
            "macro_f1": sum(f1) / len(f1),
            "confusion": confusion,
        }
