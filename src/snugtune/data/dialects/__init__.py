"""Other tools' formats, each rewritten into the one that `rows` and `messages` read.

That is TRL's columns, with OpenAI's messages and tools, and Anthropic's content blocks. A dialect only moves and
renames. Whatever it does not know it leaves in place, where the one reader then refuses it.

To add a dialect, write a function for each level at which it differs, and list it below.
"""

from collections.abc import Callable

from snugtune.data.dialects import alpaca, anthropic, bedrock, gemini, openai, sharegpt, swift
from snugtune.data.reading.cells import Cells, Fields

CHAT_COLUMNS = ("messages", "conversations", "conversation", "contents")
# Each is tried, in this order, on a row that has one of its columns.
ROWS: dict[Callable[[Cells], Cells], set[str]] = {
    openai.preference: {"preferred_output"},
    openai.functions: {"functions"},
    sharegpt.conversations: {"conversations", "conversation"},
    gemini.contents: {"contents"},
    bedrock.tool_config: {"toolconfig", "tool_config"},
    bedrock.candidates: {"messages"},
    swift.rejected: {"rejected_response", "rejected_messages"},
    swift.texts: {"texts"},
    alpaca.history: {"history"},
    alpaca.extracted_answer: {"answers"},
}
# Each gives the messages, the content block or the tools that its argument stands for, or None if that is not its own.
MESSAGES: tuple[Callable[[Fields], list[Fields] | None], ...] = (openai.item, swift.exchange, sharegpt.message)
BLOCKS: tuple[Callable[[Fields], Fields | None], ...] = (openai.block, sharegpt.block, bedrock.block, gemini.block)
TOOLS: tuple[Callable[[Fields], list[Fields] | None], ...] = (anthropic.tool, bedrock.tool, gemini.tool)
