"""Jinja that goes before a model's own chat template, and does there what `Template.adapted` does in training.

It keeps to the plain Jinja that publishers' templates use, since servers have interpreters of their own.
"""

from snugtune.data.templates.options import ChatTemplate, each_changed
from snugtune.data.templates.preamble_arguments import ARGUMENTS

TOOLS_HEADING = "You can call these tools:"
_END = "{#- The base model's own template follows. #}\n"
_BODY = r"""
{%- macro adapted_text(content) -%}
    {%- if content is string -%}
        {{- content -}}
    {%- elif content is mapping or content is number -%}
        {{- content | tojson -}}
    {%- elif content -%}
        {%- for part in content -%}
            {%- if part is string -%}
                {{- part -}}
            {%- elif part['text'] is string -%}
                {{- part['text'] -}}
            {%- else -%}
                {{- raise_exception('This message can only hold text.') -}}
            {%- endif -%}
        {%- endfor -%}
    {%- endif -%}
{%- endmacro -%}
ARGUMENTS
{%- set adapted = namespace(given=parsed.messages, turns=[], joins=false, text='') -%}
{%- if tools and not base_has.tools -%}
    {%- set adapted.text = 'TOOLS_HEADING' -%}
    {%- for tool in tools -%}
        {%- set adapted.text = adapted.text + '\n' + ((tool['function'] if 'function' in tool else tool) | tojson) -%}
    {%- endfor -%}
    {%- if messages[0]['role'] == 'system' -%}
        {%- set adapted.text = adapted_text(messages[0]['content']) + '\n\n' + adapted.text -%}
        {%- set adapted.given = parsed.messages[1:] -%}
    {%- endif -%}
    {%- set adapted.given = [{'role': 'system', 'content': adapted.text}] + adapted.given -%}
    {%- set tools = none -%}
{%- endif -%}
{%- for given in adapted.given -%}
    {%- set turn = namespace(role=given['role'], content=given['content'], calls=given['tool_calls'],
        thought=given['reasoning_content'], changed=false) -%}
    {%- if base_has.reasoning and turn.role == 'assistant' and turn.content is string
        and turn.content.lstrip().startswith('<think>') and '</think>' in turn.content -%}
        {%- set turn.thought = turn.content.split('</think>', 1)[0].split('<think>', 1)[1].strip('\n') -%}
        {%- set turn.content = turn.content.split('</think>', 1)[1].lstrip('\n') -%}
        {%- set turn.changed = true -%}
    {%- elif turn.thought and not base_has.reasoning -%}
        {%- set turn.content = '<think>\n' + turn.thought + '\n</think>\n\n' + adapted_text(turn.content) -%}
        {%- set turn.thought = none -%}
        {%- set turn.changed = true -%}
    {%- endif -%}
    {%- if turn.calls and not base_has.calls -%}
        {%- for item in turn.calls -%}
            {%- set function = item['function'] if 'function' in item else item -%}
            {%- set arguments = function['arguments'] or {} -%}
            {%- set before = adapted_text(turn.content) -%}
            {%- set turn.content = before + ('\n' if before else '') + '<tool_call>\n{"name": '
                + (function['name'] | tojson) + ', "arguments": '
                + (arguments if arguments is string else (arguments | tojson)) + '}\n</tool_call>' -%}
        {%- endfor -%}
        {%- set turn.calls = none -%}
        {%- set turn.changed = true -%}
    {%- endif -%}
    {%- if turn.role == 'tool' and not base_has.calls -%}
        {%- set turn.role = 'user' -%}
        {%- set turn.content = '<tool_response>\n' + adapted_text(turn.content) + '\n</tool_response>' -%}
    {%- elif turn.role == 'system' and not base_has.system -%}
        {%- set turn.role = 'user' -%}
    {%- endif -%}
    {%- set moved = turn.role != given['role'] -%}
    {%- if turn.role == 'user' and adapted.turns and adapted.turns[-1]['role'] == 'user'
        and (adapted.joins or moved) -%}
        {%- set both = adapted_text(adapted.turns[-1]['content']) + '\n\n' + adapted_text(turn.content) -%}
        {%- set adapted.turns = adapted.turns[:-1]
            + [{'role': 'user', 'content': both, 'name': adapted.turns[-1]['name']}] -%}
    {%- elif not turn.changed and not moved -%}
        {%- set adapted.turns = adapted.turns + [given] -%}
    {%- elif turn.calls and turn.thought is string -%}
        {%- set adapted.turns = adapted.turns + [{'role': turn.role, 'content': turn.content, 'name': given['name'],
            'reasoning_content': turn.thought, 'thinking': turn.thought, 'tool_calls': turn.calls}] -%}
    {%- elif turn.calls -%}
        {%- set adapted.turns = adapted.turns + [{'role': turn.role, 'content': turn.content, 'name': given['name'],
            'tool_calls': turn.calls}] -%}
    {%- elif turn.thought is string -%}
        {%- set adapted.turns = adapted.turns + [{'role': turn.role, 'content': turn.content, 'name': given['name'],
            'reasoning_content': turn.thought, 'thinking': turn.thought}] -%}
    {%- else -%}
        {%- set adapted.turns = adapted.turns
            + [{'role': turn.role, 'content': turn.content, 'name': given['name']}] -%}
    {%- endif -%}
    {%- set adapted.joins = moved -%}
{%- endfor -%}
{%- if base_has.content_parts -%}
    {%- set adapted.given = adapted.turns -%}
    {%- set adapted.turns = [] -%}
    {%- for given in adapted.given -%}
        {%- set adapted.turns = adapted.turns + [dict(given, content=[{'type': 'text', 'text': given['content']}])
            if given['content'] is string else given] -%}
    {%- endfor -%}
{%- endif -%}
{%- set messages = adapted.turns -%}
""".replace("TOOLS_HEADING", TOOLS_HEADING).replace("ARGUMENTS", ARGUMENTS.strip())


def with_preamble(template: ChatTemplate, **base_has: bool) -> ChatTemplate:
    """`base_has` says whether the template itself writes out `system`, `tools`, `calls` and `reasoning`, and whether
    it takes only `string_arguments` or `content_parts`."""
    flags = ", ".join(f"{name}={str(has).lower()}" for name, has in base_has.items())
    preamble = (
        "{#- What the base model's template has no place for is written into ordinary turns, as in training. -#}\n"
        f"{{%- set base_has = namespace({flags}) -%}}{_BODY}{_END}"
    )
    return each_changed(template, lambda text: preamble + text)


def without_preamble(template: ChatTemplate) -> ChatTemplate:
    return each_changed(template, lambda text: text.rpartition(_END)[2])
