"""Amazon Bedrock's Converse format."""

from snugtune.data.chats import as_json
from snugtune.data.reading.cells import Cells, Fields, fields, is_empty, objects, renamed, structured
from snugtune.data.records import BadRow


def tool_config(cells: Cells) -> Cells:
    cells = dict(cells)
    for key in ("toolconfig", "tool_config"):
        config = structured(cells.get(key))
        if isinstance(config, dict) and "tools" in config and is_empty(cells.get("tools")):
            cells["tools"], cells[key] = config.pop("tools"), config
    return cells


def candidates(cells: Cells) -> Cells:
    """A pair is a last message with two `candidates`."""
    chat = cells.get("messages")
    if not isinstance(chat, list) and (not isinstance(chat, str) or "candidates" in chat):
        chat = structured(chat)
    last = chat[-1] if isinstance(chat, list) and chat else None
    if not isinstance(last, dict) or "candidates" not in last or is_empty(last["candidates"]):
        return cells
    both = [fields(each, "a candidate") for each in objects(last["candidates"], '"candidates"')]
    labels = [str(each.pop("preference_label", "")).lower() for each in both]
    if sorted(labels) != ["non-preferred", "preferred"]:
        raise BadRow('its "candidates" are not one preferred and one non-preferred')
    rest = {key: value for key, value in last.items() if key != "candidates"}
    chosen, rejected = both if labels[0] == "preferred" else reversed(both)
    return cells | {"messages": chat[:-1], "chosen": [rest | chosen], "rejected": [rest | rejected]}


def block(given: Fields) -> Fields | None:
    """A block has no type; its one key tells what it is."""
    if len(given) != 1:
        return None
    ((kind, value),) = given.items()
    if kind == "json":
        return {"type": "text", "text": as_json(value)}
    if kind == "tool_use":
        return renamed(fields(value, '"toolUse"'), tool_use_id="id") | {"type": "tool_use"}
    if kind == "tool_result":
        result = fields(value, '"toolResult"')
        failed = result.pop("status", None) == "error"
        return result | {"type": "tool_result", "is_error": failed}
    if kind == "reasoning_content":
        thought = fields(value, '"reasoningContent"')
        thought = fields(thought.pop("reasoning_text", {}), '"reasoningText"') | thought
        return renamed(thought, text="thinking") | {"type": "thinking"}
    return {"type": "text", "text": "", "cache_control": value} if kind == "cache_point" else None


def tool(given: Fields) -> list[Fields] | None:
    if "tool_spec" not in given:
        return None
    spec = {key: value for key, value in given.items() if key != "tool_spec"} | fields(given["tool_spec"], '"toolSpec"')
    if isinstance(schema := spec.get("input_schema"), dict) and list(schema) == ["json"]:
        spec["input_schema"] = schema["json"]
    return [renamed(spec, input_schema="parameters")]
