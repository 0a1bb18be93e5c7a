"""Dataclasses of settings, read from their source.

Importing `TrainingArguments`, or `HfArgumentParser`, takes seconds. Help and the check of a command line must not wait
for that. So a field's help has to be literal text, and a test holds what is read here to the real classes.
"""

import ast
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path

TRAINING_ARGUMENTS = "transformers.training_args"


@dataclass(frozen=True)
class Flag:
    """One field. `annotation` is source text, and `default` is None unless it is a literal."""

    annotation: str
    default: object
    help: str


def declared(module: str, ending: str) -> dict[str, Flag]:
    """Return the fields, inherited ones too, of the classes with this ending in a module and its `*_config` module."""
    flags: dict[str, Flag] = {}
    for found in parsed(module).body:
        if isinstance(found, ast.ImportFrom) and str(found.module).endswith("_" + ending.lower()):
            flags |= declared(str(found.module), ending)
        if isinstance(found, ast.ClassDef) and found.name.endswith(ending):
            for base in map(ast.unparse, found.bases):
                flags |= declared(_home(module, base), base)
            for line in found.body:
                if isinstance(line, ast.AnnAssign) and isinstance(line.value, ast.Call):
                    name, flag = ast.unparse(line.target), _flag(line.annotation, line.value)
                    flags[name] = replace(flag, help=flag.help or flags.get(name, flag).help)
    return flags


@cache
def parsed(module: str) -> ast.Module:
    """Return a module's syntax tree, without importing even its package."""
    top, *rest = module.split(".")
    origin = Path(getattr(find_spec(top), "origin", ""))
    return ast.parse((origin.parent.joinpath(*rest).with_suffix(".py") if rest else origin).read_bytes())


def _home(module: str, name: str) -> str:
    imports = (line for line in parsed(module).body if isinstance(line, ast.ImportFrom))
    home = next((str(line.module) for line in imports if name in (one.name for one in line.names)), module)
    return TRAINING_ARGUMENTS if home == "transformers" else home


def _flag(annotation: ast.expr, call: ast.Call) -> Flag:
    """Read a call of `field`, `setting` or `new_default`."""
    order = ("name", "default") if ast.unparse(call.func) == "new_default" else ("default", "text")
    given = dict(zip(order, map(_literal, call.args), strict=False)) | {k.arg: _literal(k.value) for k in call.keywords}
    metadata = given.get("metadata")
    text = metadata.get("help", "") if isinstance(metadata, dict) else given.get("text") or ""
    return Flag(ast.unparse(annotation), given.get("default", given.get("default_factory")), str(text))


def _literal(node: ast.expr) -> object:
    if isinstance(node, ast.Dict):
        return {_literal(key): _literal(value) or "" for key, value in zip(node.keys, node.values, strict=True) if key}
    try:
        return ast.literal_eval(node.body if isinstance(node, ast.Lambda) else node)
    except ValueError:
        return None
