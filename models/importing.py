"""Imports the user's own class, and keeps the text of the files that it came from."""

import ast
import pkgutil
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import invalidate_caches
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import NamedTuple

from torch import nn

from handgrad.errors import UserError


class SourceFile(NamedTuple):
    path: Path
    content: bytes


_IMPORTED_HERE: dict[str, SourceFile] = {}  # by module, as each file was at its import
_IMPORTED_ALONG: dict[str, list[str]] = {}  # what a module's import brought, by whatever means


def import_class(name: str, folders: Sequence[Path] = ()) -> type[nn.Module]:
    """`name` is MODULE:CLASS or FILE.py:CLASS. Importing it runs the user's code."""
    return import_with_source(name, folders)[0]


def import_with_source(
    name: str, folders: Sequence[Path] = ()
) -> tuple[type[nn.Module], dict[str, bytes]]:
    """The class, and the user's files that it imports, by paths such as `my_package/net.py`."""
    target, places = name, [str(folder) for folder in (*folders, Path.cwd())]
    if ".py:" in name:
        file, _, attribute = name.rpartition(":")
        target, places = f"{Path(file).stem}:{attribute}", [str(Path(file).resolve().parent)]
    module = target.partition(":")[0] if ":" in target else target.rpartition(".")[0]
    _forget_outdated(places)
    known, before = set(sys.modules), (sys.path[:], sys.dont_write_bytecode)
    sys.path[:0] = places
    sys.dont_write_bytecode = True  # Python would trust it after a second edit in the same second
    try:
        if _is_hidden(module, places):
            raise ImportError(f"another module named {module} is already in use: rename the file")
        kind = pkgutil.resolve_name(target)
        along = _IMPORTED_ALONG.setdefault(module, [])
        along += [other for other in sys.modules if other not in known]
        files = _own_files(module, along)
    except Exception as error:
        if module not in known:  # or it would hide its own file, once that has been mended
            sys.modules.pop(module, None)
        form = "FILE.py:CLASS" if ".py:" in name else "MODULE:CLASS"
        raise UserError(f"cannot load {name}, given as {form}: {error}") from error
    finally:
        sys.path[:], sys.dont_write_bytecode = before
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise UserError(f"{name} is not a subclass of torch.nn.Module")
    _IMPORTED_HERE.update({key: file for key, file in files.items() if key not in known})
    return kind, {_relative_path(key, file.path): file.content for key, file in files.items()}


def trusted_folders(name: str, trust: Sequence[str]) -> list[Path]:
    """Where to look for a stored run's model, if the user trusts its module or its file."""
    if ":" not in name:
        return []
    if name.count(":") > 1 or "/" in name or ".py:" in name:
        raise UserError(f"the run's model {name!r} is not named as MODULE:CLASS")
    module = name.partition(":")[0]
    parts = tuple(module.split("."))
    folders = []
    for file in (Path(word).expanduser().absolute() for word in trust if word.endswith(".py")):
        stem = file.parent if file.name == "__init__.py" else file.with_suffix("")
        if stem.parts[-len(parts) :] == parts:
            folders.append(stem.parents[len(parts) - 1])
    if module not in trust and not folders:
        raise UserError(
            f"the run's model {name!r} is not handgrad's, and loading it runs its code: "
            f"if you trust that, add --trust {module} or --trust FOLDER/{'/'.join(parts)}.py"
        )
    return folders


def _forget_outdated(places: list[str]) -> None:
    """Python imports a name once, even if its file has changed or `places` hold another one."""
    invalidate_caches()
    if any(
        _is_hidden(module, places) or not path.is_file() or path.read_bytes() != content
        for module, (path, content) in _IMPORTED_HERE.items()
    ):
        for module in _IMPORTED_HERE:
            sys.modules.pop(module, None)
            package, _, name = module.rpartition(".")
            if package in sys.modules:
                vars(sys.modules[package]).pop(name, None)
        _IMPORTED_HERE.clear()
        _IMPORTED_ALONG.clear()


def _is_hidden(module: str, places: list[str]) -> bool:
    """Whether `places` have this module, while another file of its name has been imported."""
    loaded, stem = getattr(sys.modules.get(module), "__file__", None), module.replace(".", "/")
    files = [Path(place, stem + ending) for place in places for ending in ("/__init__.py", ".py")]
    found = next(filter(Path.is_file, files), None)
    return bool(loaded and found and found.resolve() != Path(loaded).resolve())


def _own_files(first: str, along: list[str]) -> dict[str, SourceFile]:
    """The module's file, and those that it imports in turn, without the installed libraries."""
    files: dict[str, SourceFile] = {}
    waiting, seen = [first, *along], set()
    while waiting:
        module = waiting.pop()
        if not module or module in seen:
            continue
        seen.add(module)
        parent = module.rpartition(".")[0]
        waiting.append(parent)
        path = _file_of(module)
        if path is None or (module != first and _is_library(module, path)):
            continue
        files[module] = _IMPORTED_HERE.get(module) or SourceFile(path, path.read_bytes())
        package = module if path.name == "__init__.py" else parent
        waiting += _imported_names(files[module].content, package)
    return files


def _file_of(module: str) -> Path | None:
    """Imports nothing, so a module that only a function imports is found without being run."""
    parent = module.rpartition(".")[0]
    if not parent or parent in sys.modules:
        with suppress(ImportError, ValueError, AttributeError):
            spec = find_spec(module)
            if spec and spec.origin and spec.origin.endswith(".py"):
                return Path(spec.origin).resolve()
    return None


def _is_library(module: str, path: Path) -> bool:
    standard = path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
    installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return standard or installed or module.partition(".")[0] == "handgrad"


def _imported_names(content: bytes, package: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(content)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def _relative_path(module: str, path: Path) -> str:
    ending = "/__init__.py" if path.name == "__init__.py" else ".py"
    return module.replace(".", "/") + ending
