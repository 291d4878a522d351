"""The `semiseg` command. Each subcommand takes its arguments and help from the exported function that it calls."""

import ast
import re
import sys
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Collection
from pathlib import Path
from typing import Any

import semiseg
from common.base.escaping import escape_config_value
from semiseg.console import install_exception_hook

COMMANDS = (
    "select", "segment", "check", "new", "train", "evaluate", "predict", "copy",
    "download", "score", "compare", "benchmark", "pack", "serve",
)  # fmt: skip
FUNCTION_NAMES = {command: command for command in COMMANDS} | {"copy": "copy_bundle"}
# Given as --name, even where the function has no default for them.
REQUIRED_OPTIONS = ("output_dir", "studies", "count")
NAME_SETTINGS = ("test_cases", "validation_cases", "class_names")


def read_definition(command: str) -> ast.FunctionDef:
    """Parse the function of `command` from its source, because importing it could load PyTorch."""
    name = FUNCTION_NAMES[command]
    module = vars(semiseg)["_MODULE_BY_NAME"][name]
    tree = ast.parse(Path(__file__).parents[1].joinpath(*module.split(".")).with_suffix(".py").read_bytes())
    return next(node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == name)


def add_arguments(parser: ArgumentParser, function: ast.FunctionDef, given_options: Collection[str]) -> None:
    """Add the parameters of `function`. Required ones are positional, unless they are among `given_options`."""
    parser.description, _, sections = (ast.get_docstring(function) or "").partition("\nArgs:")
    descriptions = dict(re.findall(r"(?m)^ {4}\**(\w+): (.*(?:\n {5}.*)*)", sections.replace("%", "%%")))
    for name in descriptions.keys() & {"method", "methods"}:
        from semiseg.methods.registry import list_methods

        descriptions[name] += f" Choose from: {', '.join(list_methods())}."
    signature = function.args
    required = signature.args[: len(signature.args) - len(signature.defaults)]
    required += [name for name, default in zip(signature.kwonlyargs, signature.kw_defaults, strict=True) if not default]
    if signature.kwarg:
        parser.epilog = f"--SETTING VALUE: {descriptions[signature.kwarg.arg]}"
    if signature.vararg:
        parser.add_argument(signature.vararg.arg, nargs="*", help=descriptions.get(signature.vararg.arg))
    for parameter in signature.args + signature.kwonlyargs:
        name, annotation = parameter.arg, parameter.annotation and ast.unparse(parameter.annotation)
        # Every other value stays text, including paths and names that look like numbers.
        options: dict[str, Any] = {"type": int} if annotation in ("int", "int | None") else {}
        if annotation == "bool":
            options["action"] = "store_true"
        if parameter in required and parameter in signature.args and name not in (*REQUIRED_OPTIONS, *given_options):
            parser.add_argument(name, help=descriptions.get(name), **options)
        else:
            parser.add_argument(f"--{name}", required=parameter in required, help=descriptions.get(name), **options)


def parse_setting(name: str, texts: list[str]) -> object:
    """Convert the `texts` after the option `name` as MONAI's command does, but keep paths and names verbatim."""
    from fire.parser import DefaultParseValue

    if len(texts) != 1:
        return [parse_setting(name, [text]) for text in texts] or True
    is_text = name in NAME_SETTINGS or name.endswith(("weights", "_dir", "_root"))
    value = texts[0] if is_text and not texts[0].startswith("[") else DefaultParseValue(texts[0])
    return escape_config_value(value) if name in NAME_SETTINGS else value


def extract_settings(arguments: list[str], parameters: Collection[str]) -> tuple[list[str], dict[str, object]]:
    """Split `arguments` into those for `parameters`, and the other options, which are settings.

    A setting takes one value. `weights` takes all up to the next option, so that a shell pattern names an ensemble.
    """
    remaining: list[str] = []
    texts_by_name: dict[str, list[str]] = {}
    open_name = None
    for argument in arguments:
        if option := re.fullmatch(r"--([^=]+)(?:=(.*))?", argument, re.DOTALL):
            open_name = None if option[1] in (*parameters, "help") else option[1]
        if open_name and option:
            texts_by_name[open_name] = [] if option[2] is None else [option[2]]
        elif open_name and (open_name == "weights" or not texts_by_name[open_name]):
            texts_by_name[open_name].append(argument)
        else:
            remaining.append(argument)
    return remaining, {name: parse_setting(name, texts) for name, texts in texts_by_name.items()}


def parse_command_line(arguments: list[str]) -> tuple[str, dict[str, Any]]:
    """Return the command and the values given for it. Option names in `arguments` may use hyphens or underscores."""
    arguments = [re.sub(r"(?<=^--)[\w-]+", lambda name: name[0].replace("-", "_"), text) for text in arguments]
    if not arguments or arguments[0] not in COMMANDS:
        parser = ArgumentParser(prog="semiseg", description=(semiseg.__doc__ or "").partition("\n")[0])
        subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
        for command in COMMANDS:
            subparsers.add_parser(command, help=(ast.get_docstring(read_definition(command)) or "").partition("\n")[0])
        parser.parse_args(arguments[:1] or ["--help"])
        parser.error(f"expected a command, got {arguments[0]!r}")
    command, *arguments = arguments
    parser = ArgumentParser(prog=f"semiseg {command}", argument_default=SUPPRESS, allow_abbrev=False)
    given_options = [text[2:].partition("=")[0] for text in arguments if text.startswith("--")]
    function, settings = read_definition(command), dict[str, object]()
    add_arguments(parser, function, given_options)
    if function.args.kwarg:
        parameters = [parameter.arg for parameter in function.args.args + function.args.kwonlyargs]
        arguments, settings = extract_settings(arguments, parameters)
    return command, vars(parser.parse_intermixed_args(arguments)) | settings


def main() -> None:
    """Run the command in `sys.argv`, and print its result."""
    install_exception_hook()
    # On Windows, redirected output would use a code page that lacks the symbols in the tables.
    sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)  # type: ignore[union-attr]
    command, values = parse_command_line(sys.argv[1:])
    result = getattr(semiseg, FUNCTION_NAMES[command])(*values.pop("runs", ()), **values)
    match command:
        case "check":
            print(result)
            sys.exit(1 if result.faults else 0)
        case "copy" | "download" | "pack":
            print(f"Wrote {result}")
        case "select":
            print(*result, sep="\n")
        case "compare" | "benchmark":
            print(result, end="")
        case "score":
            from common.metrics.aggregation import format_summary  # Loads PyTorch.

            print(format_summary(result))


if __name__ == "__main__":
    main()
