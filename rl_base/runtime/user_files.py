"""Gives the user's files names that any process can import, as pickle and multiprocessing need."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType
from urllib.parse import quote, unquote

__path__: list[str] = []  # a file whose own name is taken becomes a submodule of this one


def spec_of(path: Path) -> ModuleSpec:
    """Under its own name if `import` would find it so. Two reward.py files, or a user's math.py, displace nothing."""
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # the file may import its neighbours
    importlib.invalidate_caches()
    if path.stem in sys.modules:
        found = getattr(sys.modules[path.stem], "__file__", None)
    else:
        found = getattr(importlib.util.find_spec(path.stem), "origin", None) if "." not in path.stem else None
    if found and Path(found).resolve() == path:
        return _spec(path.stem, str(path))
    return _spec(f"{__name__}.{quote(bytes(path)).replace('.', '%2E')}", str(path))


def _spec(name: str, path: str) -> ModuleSpec:
    spec = importlib.util.spec_from_file_location(name, path, loader=_SourceOnlyLoader(name, path))
    assert spec is not None
    return spec


class _SourceOnlyLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """No stale bytecode after a quick edit."""
        return self.source_to_code(self.get_data(self.path), self.path)


class _Finder:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        parent, _dot, path = name.rpartition(".")
        return _spec(name, unquote(path, errors="surrogateescape")) if parent == __name__ else None


sys.meta_path.append(_Finder())
