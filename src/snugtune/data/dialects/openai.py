"""OpenAI's preference pairs, its older functions, and the items of its Responses API."""

from snugtune.data.reading.cells import Cells, Fields, fields, renamed, structured


def preference(cells: Cells) -> Cells:
    """{"input": {"messages", "tools"}, "preferred_output": [...], "non_preferred_output": [...]}"""
    request = structured(cells.get("input"))
    if not isinstance(request, dict):
        return cells
    return {key: cell for key, cell in cells.items() if key != "input"} | fields(request, 'the "input" cell')


def functions(cells: Cells) -> Cells:
    """The schemas are bare, which the reader of tools takes as well."""
    return renamed(cells, functions="tools")


def item(given: Fields) -> list[Fields] | None:
    """In the Responses API, a call and its result are items beside the messages."""
    kind, rest = given.get("type"), {key: value for key, value in given.items() if key not in ("type", "status")}
    if kind == "function_call" and "role" not in given:
        return [{"role": "function_call", "content": rest | {"id": rest.pop("call_id", None), "call_id": None}}]
    if kind == "function_call_output":
        return [renamed(rest, call_id="tool_call_id", output="content") | {"role": "tool"}]
    if kind == "message" and "role" in given:
        return [rest]
    if "refusal" in given and not given.get("content"):
        return [renamed(given, refusal="content")]
    return None


def block(given: Fields) -> Fields | None:
    if given.get("type") in ("input_text", "output_text", "refusal"):
        return renamed(given, refusal="text") | {"type": "text"}
    return None
