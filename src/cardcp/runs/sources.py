"""A hash of the source of a user's own part, by which an edit is noticed."""

import ast
import hashlib
import re
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec, resolve_name
from pathlib import Path

INSTALLED = {"site-packages", "dist-packages"}


def source_digest(target: str, module: str) -> str:
    """Hash a part's module, and every module that it imports, except installed libraries.

    Comments and layout do not count, nor does the place of the files.
    """
    texts, waiting = dict[str, str](), [module, re.sub(r"[.:]\w+$", "", target)]
    while waiting:
        name = waiting.pop()
        if name in texts or not (name == module or _is_own(name.partition(".")[0])):
            continue
        texts[name] = ""
        with suppress(ImportError, ValueError, SyntaxError):  # an imported name may be no module
            if (spec := find_spec(name)) and str(spec.origin).endswith(".py"):
                tree = ast.parse(Path(str(spec.origin)).read_bytes())
                texts[name] = ast.unparse(tree)
                waiting += _imports(tree, spec.parent)
    return hashlib.sha256(repr([target, sorted(texts.items())]).encode()).hexdigest()[:16]


def _imports(tree: ast.AST, package: str | None) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield (base := resolve_name("." * node.level + (node.module or ""), package))
            yield from (f"{base}.{each.name}" for each in node.names)


def _is_own(package: str) -> bool:
    with suppress(ValueError):  # a module that was made in memory has no spec
        if package != "cardcp" and (spec := find_spec(package)):
            place = Path(next(iter(spec.submodule_search_locations or ()), str(spec.origin)))
            standard = place.is_relative_to(sysconfig.get_path("stdlib"))
            # A folder that pip has installed into may have any name.
            installed = set(place.parts) & INSTALLED or any(place.parent.glob("*.dist-info"))
            return place.exists() and not standard and not installed
    return False
