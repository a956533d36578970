"""ms-swift's pairs, and its conversations of whole exchanges."""

from snugtune.data.reading.cells import Cells, Fields, is_empty, renamed, structured
from snugtune.data.records import BadRow


def rejected(cells: Cells) -> Cells:
    """The row is an ordinary one whose last answer is the chosen one, beside `rejected_response`."""
    if any(key.startswith("chosen") for key in cells):
        return cells
    if not is_empty(cells.get("rejected_messages")):
        return renamed(cells, messages="chosen", rejected_messages="rejected")
    if is_empty(cells.get("rejected_response")):
        return cells
    cells, chat = renamed(cells, rejected_response="rejected"), structured(cells.get("messages"))
    if not isinstance(chat, list) or not chat:
        return renamed(cells, response="chosen", output="chosen", completion="chosen", answer="chosen")
    speakers = [each.get("role", each.get("from")) if isinstance(each, dict) else None for each in chat]
    asked = max((index + 1 for index, speaker in enumerate(speakers) if speaker in ("user", "human")), default=0)
    if asked in (0, len(chat)):
        raise BadRow('it has a "rejected_response", but its messages do not end with the chosen one', "Add that answer")
    return cells | {"messages": chat[:asked], "chosen": chat[asked:]}


def texts(cells: Cells) -> Cells:
    """The Cauldron and FineVision keep such exchanges under "texts"."""
    given = structured(cells.get("texts"))
    are_exchanges = isinstance(given, list) and given and isinstance(given[0], dict) and "assistant" in given[0]
    return renamed(cells, texts="messages") if are_exchanges and "messages" not in cells else cells


def exchange(given: Fields) -> list[Fields] | None:
    """{"human": ..., "assistant": ...}"""
    if "assistant" not in given or "role" in given:
        return None
    rest = renamed(given, human="user")
    turns = [{"role": role, "content": rest.pop(role)} for role in ("system", "user", "assistant") if role in rest]
    return [*turns[:-1], turns[-1] | rest]
