"""Rows of a question and an answer: Alpaca's earlier turns, and SQuAD's answers."""

from snugtune.data.reading.cells import Cells, decoded, is_empty, structured
from snugtune.data.records import BadRow, plain_value


def history(cells: Cells) -> Cells:
    """[[question, answer], ...] becomes messages. Plain text under that name is left for the user to settle."""
    turns = cells["history"]
    if isinstance(turns, str) and turns.lstrip().startswith("["):
        turns = decoded(turns, 'the "history" cell')
    turns = plain_value(turns)
    if is_empty(turns) or not isinstance(turns, list) or isinstance(turns[0], dict):
        return cells | {"history": turns}
    if not all(isinstance(turn, list | tuple) and len(turn) == 2 for turn in turns):
        raise BadRow('the "history" cell is not a list of pairs', "Write it as [[question, answer], ...]")
    roles = ("user", "assistant")
    return cells | {"history": [{"role": r, "content": text} for t in turns for r, text in zip(roles, t, strict=True)]}


def extracted_answer(cells: Cells) -> Cells:
    """{"answers": {"text": [...], "answer_start": [...]}} lists equally right answers, of which the first is taken."""
    answers = structured(cells["answers"])
    if not isinstance(answers, dict) or set(answers) != {"text", "answer_start"}:
        return cells
    texts = answers["text"]
    return cells | {"answers": next(iter(texts), "") if isinstance(texts, list) else texts}
