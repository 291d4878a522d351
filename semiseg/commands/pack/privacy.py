"""Keeping case names and paths out of a pack: known settings are cleared, and a match elsewhere is an error."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from common.base.errors import InputError
from common.networks.pretrained import is_hub_name
from semiseg.bundle.rendering import TEMPLATE_DIRECTORY
from semiseg.config.resolution import PATH_SETTINGS
from semiseg.methods.registry import list_methods

Config = dict[str, Any]

_SETTING = r"(recipes#[^#]+#)?({})"
NAMES_KEY = re.compile(_SETTING.format("test_cases|validation_cases|patients"))
PATHS_KEY = re.compile(_SETTING.format("|".join(PATH_SETTINGS)) + r"|(train#|validate#)?dataset#data")
PATH = re.compile(
    r"""(?: (?<![\w/.)}<*!]) (?<!\+\ ['"]) /[^\s/]+/   # From the root, unless it is added to another path.
          | (?<![\w.]) (?: ~[a-z]*[\\/] | \.\.[\\/] | [a-z]:[\\/] | \\\\\w+[\w.-]*\\ )
          | \w+:///                                    # A file's URL.
          | \w+://[^\s/]+@                             # A URL with a login.
          | ^%\S+\.(?:ya?ml|json)                      # MONAI's macro for another file.
        ) [^\s'"`]*""",
    re.VERBOSE | re.IGNORECASE,
)
# Shorter names, and numbers such as 1000, occur by chance and identify nobody.
IDENTIFYING_NAME = re.compile(r"\d{6,}|(?!\d+$).{3,}")


def iterate_strings(node: object) -> Iterator[str]:
    """Yield every string in the nested lists and mappings of `node`, keys included."""
    if isinstance(node, str):
        yield node
    elif isinstance(node, Mapping | list | tuple):
        for child in node.items() if isinstance(node, Mapping) else node:
            yield from iterate_strings(child)


def clear_private_settings(config: Config, keep_case_names: bool, parent: str = "") -> dict[str, Any]:
    """Clear the paths in `config` and, unless `keep_case_names`, its case names. Return the removed values by ID."""
    removed = {}
    for key, value in list(config.items()):
        name = parent + str(key).lstrip("+").replace("::", "#")
        is_public = name.endswith("encoder_weights") and is_hub_name(value)
        if value and PATHS_KEY.fullmatch(name) and not is_public:
            removed[name], config[key] = value, [] if name == "dataset#data" else None
        elif value and NAMES_KEY.fullmatch(name) and not keep_case_names:
            removed[name] = config.pop(key)
        elif isinstance(value, dict):
            removed |= clear_private_settings(value, keep_case_names, f"{name}#")
    return removed


class CaseNames:
    """Finds case names in text, as whole words."""

    def __init__(self, names: Iterable[str]) -> None:
        spellings = {spelling.strip() for name in names for spelling in (name, name.rpartition("/")[2])}
        paths = [*TEMPLATE_DIRECTORY.rglob("*"), *list_methods().values()]
        text = " ".join(path.read_text(encoding="utf-8") for path in paths if path.is_file())
        template_words = set(re.findall(r"[^\W_]+", text.lower()))
        unique = [name for name in spellings if IDENTIFYING_NAME.fullmatch(name) and name.lower() not in template_words]
        alternatives = "|".join(map(re.escape, sorted(unique, key=len, reverse=True))) or "(?!)"
        self.pattern = re.compile(rf"(?<![^\W_])(?:{alternatives})(?![^\W_])", re.IGNORECASE)

    def redact_text(self, text: str) -> str:
        return self.pattern.sub("One case", text)


def check_for_leaks(contents: Mapping[str, object], names: CaseNames) -> None:
    """Raise `InputError` if `contents`, the text or parsed values by file, has a path or one of `names`."""
    errors = [
        f"{file} has the {kind} {match[0]}"
        for file, content in contents.items()
        for text in iterate_strings(content)
        for kind, pattern in (("path", PATH), ("case name", names.pattern))
        for match in pattern.finditer(text.replace("\\_", "_"))  # As Markdown shows it.
    ]
    if errors:
        raise InputError.from_messages("Nothing was packed. Remove this private data", [*dict.fromkeys(errors)])
