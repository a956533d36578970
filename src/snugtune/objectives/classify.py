"""Classification: cross-entropy over the rows' labels."""

from collections import ChainMap, Counter
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.functional import cross_entropy

from snugtune.data.pack import Pack
from snugtune.model.network import Network
from snugtune.objectives.objective import Objective, Term


class Classify(Objective):
    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self._answers: dict[int, tuple[int, int]] = {}  # by row, so that a pass which is redone counts once

    def terms(self, pack: Pack) -> dict[str, Term]:
        return self._terms(pack, self.network.scores(pack))

    def _terms(self, pack: Pack, logits: Tensor) -> dict[str, Term]:
        labels = self.network.device.put(np.array([example.label for example in pack.examples], dtype=np.int64))
        return {
            "loss": Term(cross_entropy(logits, labels, reduction="sum"), "rows", 1.0),
            "accuracy": Term((logits.argmax(-1) == labels).sum(), "rows"),
        }

    def evaluation_terms(self, pack: Pack) -> dict[str, Term]:
        logits = self.network.scores(pack)
        if not logits.is_meta:
            for example, answer in zip(pack.examples, logits.argmax(-1).tolist(), strict=True):
                self._answers[example.row] = (example.label or 0, answer)
        return self._terms(pack, logits)

    def summarise(self, means: dict[str, Any]) -> dict[str, Any]:
        everyone = ChainMap(*self.network.device.group.gather(self._answers))
        pairs, self._answers = Counter(everyone.values()), {}
        names = self.network.blueprint.labels
        confusion: dict[str, dict[str, int]] = {}
        mentions: Counter[int] = Counter()
        for (label, answer), count in sorted(pairs.items()):
            confusion.setdefault(names[label], {})[names[answer]] = count
            mentions[label] += count
            mentions[answer] += count
        f1 = [2 * pairs[label, label] / count for label, count in mentions.items()]
        return means | {"macro_f1": sum(f1) / len(f1), "confusion": confusion}
