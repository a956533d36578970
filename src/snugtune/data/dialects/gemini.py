"""Google's Gemini and Vertex AI tuning format."""

from typing import Any

from snugtune.data.reading.cells import Cells, Fields, fields, is_empty, objects, renamed, structured
from snugtune.data.records import BadRow


def contents(cells: Cells) -> Cells:
    """The chat is `contents`, and a pair is two `completions` with scores."""
    chat = structured(cells["contents"])
    if not isinstance(chat, list) or not all(isinstance(each, dict) for each in chat):
        return cells
    chat = [
        each | {"role": each.get("role") or "user"} if "parts" in each else each for each in chat
    ]  # as the API does
    cells = renamed(cells | {"contents": chat}, contents="messages")
    if is_empty(cells.get("completions")):
        return cells
    both = [fields(each, "a completion") for each in objects(cells.pop("completions"), 'the "completions" cell')]
    scores = [each.pop("score", None) for each in both]
    if scores not in ([1, 0], [0, 1]):
        raise BadRow('its "completions" are not one with a score of 1 and one with a score of 0')
    answers = [[{"role": "model"} | fields(each.pop("completion", None), "a completion") | each] for each in both]
    return cells | {"chosen": answers[scores.index(1)], "rejected": answers[scores.index(0)]}


def block(given: Fields) -> Fields | None:
    """A part has no type; its keys tell what it is."""
    if "type" in given:
        return None
    rest = dict(given)
    if call := rest.pop("function_call", None):
        return rest | renamed(fields(call, '"functionCall"'), args="input") | {"type": "tool_use"}
    if result := rest.pop("function_response", None):
        result = renamed(fields(result, '"functionResponse"'), id="tool_use_id", response="content")
        return rest | result | {"type": "tool_result"}
    if "text" not in rest:
        return None
    if rest.pop("thought", False):
        return renamed(rest, text="thinking") | {"type": "thinking"}
    return rest | {"type": "text"}


def tool(given: Fields) -> list[Fields] | None:
    if "function_declarations" not in given:
        return None
    rest = {key: value for key, value in given.items() if key != "function_declarations"}
    declared = [fields(each, "a function") for each in objects(given["function_declarations"], "a function")]
    return [_json_schema(renamed(each, parameters_json_schema="parameters")) for each in declared] + [rest] * bool(rest)


def _json_schema(value: Any) -> Any:
    """Google writes types in capitals, which templates that look for "string" or "array" would miss."""
    if isinstance(value, dict):
        return {k: v.lower() if k == "type" and isinstance(v, str) else _json_schema(v) for k, v in value.items()}
    return [_json_schema(item) for item in value] if isinstance(value, list) else value
