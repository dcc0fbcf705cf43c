"""Pins the date that a template reads through `strftime_now`."""

from datetime import datetime

from outrider.chat.request import JsonObject

# transformers lets only plain data into a template, so a macro shadows its function. The last newline is trimmed.
PINNED_CLOCK = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    "{% for code, value in pinned_clock %}{% set date.text = date.text.replace(code, value) %}{% endfor %}"
    "{{ date.text }}{% endmacro %}\n"
)
_CODES = [f"%{letter}" for letter in "aAbBcCdDeFfgGhHIjklmMpPrRSTuUVwWxXyYzZ"] + [f"%-{letter}" for letter in "dHIjmMS"]


def clock_variables(now: datetime) -> JsonObject:
    return {"pinned_clock": [("%%", "\0"), *((code, now.strftime(code)) for code in _CODES), ("\0", "%")]}
