"""Write docs/options.md from the config schema, and docs/api.md from the public docstrings."""

import argparse
import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Collection
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import yolo4
from yolo4.config.options import OptionInfo

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
MAX_LINE_LENGTH = 100
# The classes outside `yolo4.__all__` that its functions return, with their public methods.
RESULT_CLASSES = {
    "yolo4.inference.detector:Detector": ("predict", "stream"),
    "yolo4.structures.detections:Detections": ("names", "draw"),
    "yolo4.training.launch:TrainingResult": (),
    "yolo4.studies.analysis:AblationResult": (),
    "yolo4.studies.analysis:Effect": (),
    "yolo4.studies.tuning:TuningResult": (),
    "yolo4.reports.data_check:DatasetReport": ("usable",),
    "yolo4.diagnostics:DoctorReport": ("to_json",),
    "yolo4.config.options:OptionInfo": (),
}
LIST_SECTIONS = ("Args", "Attributes", "Raises")
CODE_SECTIONS = ("Example", "Examples")
SECTION_PATTERN = re.compile(r"^([A-Z]\w+):\n((?: {4}.*\n|\n(?= {4}))+)", re.MULTILINE)

OPTIONS_INTRODUCTION = """\
# Options

Generated from the schema by `tools/write_docs.py`. `yolo4 options [SECTION]` prints the same.

An import path is `package.module:Name`, and names a class or function of your own: see
[Extending](extending.md)."""
API_INTRODUCTION = """\
# Python API

Generated from the signatures and docstrings by `tools/write_docs.py`.

`StrPath` is a string or a path-like object. `Overrides` sets [options](options.md): it is a mapping
such as `{"train.epochs": 50}`, or a list of strings such as `"train.epochs=50"`.
`yolo4.__version__` is the installed version."""


def format_options_page() -> str:
    """Return the Markdown of docs/options.md: one table for each config section."""
    blocks = [OPTIONS_INTRODUCTION]
    for section, options in groupby(yolo4.options(), _get_section_name):
        rows = ["| Key | Default | Values | Meaning |", "|---|---|---|---|"]
        for option in options:
            cells = (f"`{option.key}`", f"`{option.default}`", option.expects, option.meaning)
            rows.append(f"| {' | '.join(cell.replace(' | ', ', ') for cell in cells)} |")
        blocks += [f"## {section}", "\n".join(rows)]
    return _join_blocks(blocks) + "\n"


def format_api_page() -> str:
    """Return the Markdown of docs/api.md: `yolo4.__all__`, then RESULT_CLASSES."""
    functions, classes = [], []
    for name in yolo4.__all__:
        value = getattr(yolo4, name)
        if inspect.isclass(value):
            classes.append(_format_class(f"yolo4.{name}", value.__module__, value.__name__))
        elif inspect.isfunction(value):
            definition, _ = _find_definition(value.__module__, value.__name__)
            assert isinstance(definition, ast.FunctionDef)
            functions += [f"### yolo4.{name}", _format_function(definition, f"yolo4.{name}")]
    for import_path, method_names in RESULT_CLASSES.items():
        module_name, name = import_path.split(":")
        if name not in yolo4.__all__:
            classes.append(_format_class(name, module_name, name, method_names))
    return (
        _join_blocks([API_INTRODUCTION, "## Functions", *functions, "## Classes", *classes]) + "\n"
    )


def _get_section_name(option: OptionInfo) -> str:
    section, separator, _ = option.key.partition(".")
    return section if separator else "general"


def _join_blocks(blocks: list[str]) -> str:
    return "\n\n".join(filter(None, blocks))


def _find_definition(module_name: str, name: str) -> tuple[ast.stmt, list[str]]:
    """Return the syntax tree of a module's class or function, and the module's source lines.

    The source has annotations as they were written, and reading it does not import torch.
    """
    spec = find_spec(module_name)
    if spec and spec.origin:
        source = Path(spec.origin).read_text(encoding="utf-8")
        for node in ast.parse(source).body:
            if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name:
                return node, source.splitlines()
    raise LookupError(f"{module_name} does not define {name}")


def _format_class(
    title: str, module_name: str, name: str, method_names: Collection[str] | None = None
) -> str:
    """Document a class with `method_names`, or by default with all of its public methods."""
    definition, source_lines = _find_definition(module_name, name)
    assert isinstance(definition, ast.ClassDef)
    docstring = ast.get_docstring(definition) or ""
    blocks = [f"### {title}", _format_docstring(docstring)]
    if "\nAttributes:\n" not in docstring:
        blocks.append(_format_fields(definition, source_lines))
    methods = {node.name: node for node in definition.body if isinstance(node, ast.FunctionDef)}
    if method_names is None:
        method_names = [method_name for method_name in methods if not method_name.startswith("_")]
    for method_name in method_names:
        qualified_name = f"{name}.{method_name}"
        blocks += [f"#### {qualified_name}", _format_function(methods[method_name], qualified_name)]
    return _join_blocks(blocks)


def _format_fields(definition: ast.ClassDef, source_lines: list[str]) -> str:
    """List the public annotated fields of a class, each with its trailing comment."""
    items = []
    for node in definition.body:
        if isinstance(node, ast.AnnAssign) and not ast.unparse(node.target).startswith("_"):
            item = f"- `{ast.unparse(node.target)}: {ast.unparse(node.annotation)}`"
            _, _, comment = source_lines[node.lineno - 1].partition("  # ")
            items.append(f"{item}: {comment}" if comment else item)
    return "\n".join(items)


def _format_function(definition: ast.FunctionDef, qualified_name: str) -> str:
    return_type = ast.unparse(definition.returns) if definition.returns else "None"
    if "property" in map(ast.unparse, definition.decorator_list):
        signature = f"{qualified_name}: {return_type}"
    else:
        parameters = _format_parameters(definition.args)
        signature = f"{qualified_name}({', '.join(parameters)}) -> {return_type}"
        if len(signature) > MAX_LINE_LENGTH:
            lines = "".join(f"    {parameter},\n" for parameter in parameters)
            signature = f"{qualified_name}(\n{lines}) -> {return_type}"
    docstring = _format_docstring(ast.get_docstring(definition) or "")
    return _join_blocks([f"```python\n{signature}\n```", docstring])


def _format_parameters(arguments: ast.arguments) -> list[str]:
    def format_parameter(parameter: ast.arg, default: ast.expr | None) -> str:
        text = ast.unparse(parameter)
        return f"{text} = {ast.unparse(default)}" if default else text

    positional = [*arguments.posonlyargs, *arguments.args]
    required_count = len(positional) - len(arguments.defaults)
    defaults = [*[None] * required_count, *arguments.defaults]
    parameters = list(map(format_parameter, positional, defaults))
    if arguments.vararg:
        parameters.append(f"*{ast.unparse(arguments.vararg)}")
    elif arguments.kwonlyargs:
        parameters.append("*")
    parameters += map(format_parameter, arguments.kwonlyargs, arguments.kw_defaults)
    if arguments.kwarg:
        parameters.append(f"**{ast.unparse(arguments.kwarg)}")
    return [parameter for parameter in parameters if parameter != "self"]


def _format_docstring(docstring: str) -> str:
    """Convert a Google-style docstring to Markdown."""

    def format_section(match: re.Match[str]) -> str:
        title, body = match[1], textwrap.dedent(match[2])
        if title in LIST_SECTIONS:
            body = re.sub(r"^(\S[^:\n]*):", r"- `\1`:", body, flags=re.MULTILINE)
        elif title in CODE_SECTIONS:
            body = f"```python\n{body}```\n"
        return f"**{title}**\n\n{body}"

    return SECTION_PATTERN.sub(format_section, docstring + "\n").strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", nargs="?", type=Path, default=DOCS_DIRECTORY)
    parser.add_argument(
        "--check", action="store_true", help="write nothing, and fail if a page is stale"
    )
    arguments = parser.parse_args()
    stale_paths = []
    for name, text in {"options.md": format_options_page(), "api.md": format_api_page()}.items():
        path = arguments.directory / name
        if not arguments.check:
            path.write_text(text, encoding="utf-8")
        elif not path.exists() or path.read_text(encoding="utf-8") != text:
            stale_paths.append(str(path))
    if stale_paths:
        sys.exit(f"error: stale pages: {', '.join(stale_paths)}. Run: python tools/write_docs.py")


if __name__ == "__main__":
    main()
