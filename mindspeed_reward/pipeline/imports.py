"""The modules that a user's Python file imports, found by reading it. Nothing is run."""

import ast
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

_INSTALLED = {"site-packages", "dist-packages"}
_PATH_LOADERS = {"spec_from_file_location", "SourceFileLoader", "run_path", "addsitedir"}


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
        importer = unread.pop()
        nodes = _syntax_nodes(importer)
        named_paths = _named_paths(importer, nodes)
        search_path += [str(path) for path in named_paths if path.is_dir()]
        for path in named_paths:
            if path.is_file() and path != source and path.name not in found:
                found[path.name] = path
                unread.append(path)
        for name in _imported_names(importer, nodes):
            top = name.partition(".")[0]
            if name in found or top in sys.stdlib_module_names or top == "mindspeed_reward":
                continue
            if module := _module_file(name, search_path):
                found[name] = module
                if top == own_package or _INSTALLED.isdisjoint(module.parts):
                    unread.append(module)
    return found


def _syntax_nodes(path: Path) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(path.read_bytes())))
    except (SyntaxError, ValueError):  # a compiled module, or an error that importing it will report
        return []


def _named_paths(importer: Path, nodes: list[ast.AST]) -> list[Path]:
    """For a file that changes `sys.path` or loads code by its path: the folders and Python files that it may mean."""
    attributes = {ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute) and node.attr == "path"}
    called = {ast.unparse(node.func).rpartition(".")[2] for node in nodes if isinstance(node, ast.Call)}
    if "sys.path" not in attributes and called.isdisjoint(_PATH_LOADERS):
        return []
    texts = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    names = sorted(text for text in texts if text.isprintable() and 0 < len(text) < 256 and text.strip("/"))
    paths = dict.fromkeys([*importer.parents[:3], Path.cwd()])
    for _ in range(2):  # a path may be joined from two names
        joined = (Path(os.path.normpath(folder / name)) for folder in list(paths) for name in names)
        paths |= dict.fromkeys(filter(_is_folder_or_source, joined))
    return list(paths)


def _is_folder_or_source(path: Path) -> bool:
    return os.path.isdir(path) or (path.suffix == ".py" and os.path.isfile(path))


def _import_root(path: Path) -> Path:
    """The folder above a file's outermost package."""
    return next((folder for folder in path.parents if not (folder / "__init__.py").is_file()), path.parent)


def _imported_names(path: Path, nodes: list[ast.AST]) -> Iterator[str]:
    """Also those imported inside functions, and each one's parent packages."""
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
    for depth, part in enumerate(name.split(".")):
        if not part.isidentifier():
            return None
        spec = PathFinder.find_spec(part, search_path)
        if spec is None and depth == 0:
            with suppress(ValueError, ImportError):
                spec = find_spec(part)  # an editable install may have a finder of its own
        if spec is None:
            return None
        search_path = list(spec.submodule_search_locations or ())
    return Path(spec.origin).absolute() if spec and spec.origin and Path(spec.origin).is_file() else None
