"""The modules that a user's Python file imports, found by reading it. Nothing is run."""

import ast
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

_INSTALLED = {"site-packages", "dist-packages"}


def imported_files(source: Path) -> dict[str, Path]:
    """Each module's file by its name, less the standard library's and ours.

    The user's modules are followed to any depth. Of another installed package, only the imported files are listed.
    """
    root = _import_root(source)
    own_package = source.relative_to(root).parts[0]
    search_path = [*sys.path, "", str(source.parent), str(root)]
    found: dict[str, Path] = {}
    unread = [source]
    while unread:
        for name in _imported_names(unread.pop()):
            top = name.partition(".")[0]
            if name in found or top in sys.stdlib_module_names or top == "mindspeed_reward":
                continue
            if path := _module_file(name, search_path):
                found[name] = path
                if top == own_package or _INSTALLED.isdisjoint(path.parts):
                    unread.append(path)
    return found


def _import_root(path: Path) -> Path:
    """The folder above a file's outermost package."""
    return next((folder for folder in path.parents if not (folder / "__init__.py").is_file()), path.parent)


def _imported_names(path: Path) -> Iterator[str]:
    """Also those imported inside functions, and each one's parent packages."""
    try:
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
    except (SyntaxError, ValueError):  # a compiled module, or an error that importing it will report
        return
    package = path.parent.relative_to(_import_root(path)).parts
    for node in nodes:
        for parts in _names_in(node, package):
            yield from (".".join(parts[:end]) for end in range(1, len(parts) + 1))


def _names_in(node: ast.AST, package: tuple[str, ...]) -> list[list[str]]:
    if isinstance(node, ast.Import):
        return [alias.name.split(".") for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        base = package[: len(package) - node.level + 1] if node.level else ()
        module = node.module.split(".") if node.module else []
        return [[*base, *module, alias.name] for alias in node.names]
    if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
        return [str(first.value).split(".") for first in node.args[:1] if isinstance(first, ast.Constant)]
    return []


def _module_file(name: str, search_path: list[str]) -> Path | None:
    spec = None
    for part in name.split("."):
        spec = PathFinder.find_spec(part, search_path) if part.isidentifier() else None
        if spec is None:
            return None
        search_path = list(spec.submodule_search_locations or ())
    return Path(spec.origin).absolute() if spec and spec.origin and Path(spec.origin).is_file() else None
