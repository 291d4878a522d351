"""Escaping that keeps a user's text from being evaluated by a spreadsheet, a config or Markdown."""

import html
import re

from common.base.validation import CONFIG_SYNTAX_PREFIXES


def escape_spreadsheet_cell(text: str) -> str:
    """Prefix `text` with a quote if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@")) else text


def escape_config_value(value: object) -> object:
    """Prefix a `value` that MONAI would evaluate (it begins with $, @ or %) with a space, which settings strip."""
    if isinstance(value, list):
        return list(map(escape_config_value, value))
    return f" {value}" if isinstance(value, str) and value.startswith(CONFIG_SYNTAX_PREFIXES) else value


def replace_unprintable(text: str) -> str:
    """Replace the line breaks and control characters in `text` with spaces."""
    return "".join(character if character.isprintable() else " " for character in text)


def escape_markdown(text: str) -> str:
    """Return `text` as one line that Markdown renders literally, also in a table cell."""
    text = html.escape(" ".join(replace_unprintable(text).split()), quote=False)
    # An underscore inside a word means nothing to Markdown, and is easier to read without a backslash.
    text = re.sub(r"[\\`*\[\]|]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
    return text.replace("~", "&#126;").replace("$", "&#36;")
