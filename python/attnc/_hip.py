"""Finding PyTorch's HIP runtime. A process may hold several, and each knows only its own memory and streams."""

import ctypes
import importlib.util
import os
import sys
from pathlib import Path


class _LinkMap(ctypes.Structure):
    """The loader's record of a library. The records are linked in the order of loading."""

    _fields_ = (
        ("base", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("dynamic", ctypes.c_void_p),
        ("next", ctypes.c_void_p),
    )


def _runtime_in(scope: ctypes.CDLL) -> _LinkMap | None:
    if not hasattr(scope, "hipInit"):
        return None
    info, record, wants_link_map = (ctypes.c_void_p * 4)(), ctypes.POINTER(_LinkMap)(), 2
    ctypes.CDLL(None).dladdr1(scope.hipInit, info, ctypes.byref(record), wants_link_map)
    return record.contents


def _precedes(first: _LinkMap, second: _LinkMap) -> bool:
    while first.next and first.next != ctypes.addressof(second):
        first = _LinkMap.from_address(first.next)
    return bool(first.next)


def bound_runtime(extension: str) -> str | None:
    """The runtime that a loaded library calls: the one that it links, unless an earlier one had global symbols."""
    if sys.platform == "win32":  # where an import and a bare name both lead to the first library of that name
        find = ctypes.WinDLL("kernel32").GetModuleHandleW
        find.restype = ctypes.c_void_p
        return next((name for name in ("amdhip64_7.dll", "amdhip64_6.dll") if find(name)), None)
    linked, shared = _runtime_in(ctypes.CDLL(extension, os.RTLD_NOLOAD)), _runtime_in(ctypes.CDLL(None))
    bound = shared if shared and (not linked or _precedes(shared, linked)) else linked
    return os.fsdecode(bound.name) if bound else None


def _package_files(package: str, pattern: str) -> list[Path]:
    spec = importlib.util.find_spec(package)
    folders = spec.submodule_search_locations if spec else None
    return [path for folder in folders or () for path in sorted(Path(folder).glob(pattern))]


def installed_runtime() -> Path | None:
    """A library that is, or links, the runtime that PyTorch would load. Importing PyTorch would take seconds."""
    if sys.platform == "win32":
        return next(iter(_package_files("_rocm_sdk_core", "bin/amdhip64_*.dll")), None)
    bundled = _package_files("torch", "lib/libamdhip64.so*")
    # A build that calls this module preloads ROCm from AMD's own wheels. Any other links the system's.
    linking = [] if _package_files("torch", "_rocm_init.py") else _package_files("torch", "lib/libc10_hip.so")
    return next(iter(bundled or linking or _package_files("_rocm_sdk_core", "lib/libamdhip64.so*")), None)
