"""Anthropic's tools. Its content blocks need no rewriting."""

from snugtune.data.reading.cells import Fields, renamed


def tool(given: Fields) -> list[Fields] | None:
    if "input_schema" not in given:
        return None
    return [renamed({key: value for key, value in given.items() if key != "cache_control"}, input_schema="parameters")]
