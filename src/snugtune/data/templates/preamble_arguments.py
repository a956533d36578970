"""Jinja that brings each tool call's arguments to the form that was trained, from a dict or from a string of JSON.

Jinja has no JSON parser, and its macros return only text, so this parses in a loop, with a stack of open containers.
Every escape is first spelt as a code point, after which the text splits at its quotes into structure and strings.
"""

# `parsed.messages` is the result. A string that is not a JSON object is passed on as it is. Arguments that came
# as a dict are not compared, since to some builds of llama.cpp equal dicts differ, and those builds have no `dict()`.
ARGUMENTS = r"""
{%- macro adapted_unescaped(text) -%}
    {%- set pair = namespace(high=0) -%}
    {%- for piece in text.split('\\u') -%}
        {%- set code = 0 if loop.first else piece[:4] | int(0, 16) -%}
        {%- if loop.first -%}
            {{- piece -}}
        {%- elif code >= 55296 and code < 56320 -%}
            {%- set pair.high = code - 55296 -%}
        {%- elif code >= 56320 and code < 57344 -%}
            {{- '%c' % (65536 + pair.high * 1024 + code - 56320) + piece[4:] -}}
        {%- else -%}
            {{- '%c' % code + piece[4:] -}}
        {%- endif -%}
    {%- endfor -%}
{%- endmacro -%}
{%- set parsed = namespace(messages=[], calls=[], changed=false) -%}
{%- for given in messages -%}
    {%- set parsed.calls = [] -%}
    {%- set parsed.changed = false -%}
    {%- for item in given['tool_calls'] or [] -%}
        {%- set function = item['function'] if 'function' in item else item -%}
        {%- set json = namespace(value=function['arguments'] or {}, text='', items=[], stack=[], sound=true) -%}
        {%- if json.value is string -%}
            {%- set json.text = json.value -%}
            {%- for escape in [['\\', '5c'], ['"', '22'], ['/', '2f'], ['n', '0a'], ['r', '0d'], ['t', '09'],
                ['b', '08'], ['f', '0c']] -%}
                {%- set json.text = json.text.replace('\\' + escape[0], '\\u00' + escape[1]) -%}
            {%- endfor -%}
            {%- for piece in json.text.split('"') -%}
                {%- if loop.index0 % 2 == 1 -%}
                    {%- set json.items = json.items + [adapted_unescaped(piece)] -%}
                {%- else -%}
                    {%- for word in piece.replace(',', ' ').replace(':', ' ').replace('{', ' { ').replace('}', ' } ')
                        .replace('[', ' [ ').replace(']', ' ] ').split() -%}
                        {%- if word in ['{', '['] -%}
                            {%- set json.stack = json.stack + [json.items] -%}
                            {%- set json.items = [] -%}
                        {%- elif json.stack and (word == ']' or (word == '}' and json.items | length % 2 == 0
                            and json.items[::2] | reject('string') | list | length == 0)) -%}
                            {%- set json.items = json.stack[-1]
                                + [json.items if word == ']' else dict(json.items | batch(2) | list)] -%}
                            {%- set json.stack = json.stack[:-1] -%}
                        {%- elif word in ['true', 'false', 'null'] -%}
                            {%- set json.items = json.items + [none if word == 'null' else word == 'true'] -%}
                        {%- elif word | float(none) is not none -%}
                            {%- set json.items = json.items
                                + [word | int if word.lstrip('-').isdigit() else word | float] -%}
                        {%- else -%}
                            {%- set json.sound = false -%}
                        {%- endif -%}
                    {%- endfor -%}
                {%- endif -%}
            {%- endfor -%}
            {%- if json.sound and not json.stack and json.items | length == 1 and json.items[0] is mapping -%}
                {%- set json.value = json.items[0] -%}
            {%- endif -%}
        {%- endif -%}
        {%- if base_has.string_arguments and json.value is mapping -%}
            {%- set json.value = json.value | tojson -%}
        {%- endif -%}
        {%- if (json.value is mapping and function['arguments'] is mapping) or json.value == function['arguments'] -%}
            {%- set parsed.calls = parsed.calls + [item] -%}
        {%- else -%}
            {%- set parsed.changed = true -%}
            {%- set parsed.calls = parsed.calls
                + [dict(item, function={'name': function['name'], 'arguments': json.value})] -%}
        {%- endif -%}
    {%- endfor -%}
    {%- if parsed.changed or (parsed.calls and (given['content'] is not defined or given['content'] is none)) -%}
        {%- set parsed.messages = parsed.messages
            + [dict(given, tool_calls=parsed.calls, content=given['content'] or '')] -%}
    {%- else -%}
        {%- set parsed.messages = parsed.messages + [given] -%}
    {%- endif -%}
{%- endfor -%}
"""
