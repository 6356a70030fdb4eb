"""The declarations of attnc.h, for ctypes."""

import ctypes
import functools
import os
import sys
from ctypes import POINTER, c_char, c_char_p, c_double, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

SONAME = "attnc.dll" if sys.platform == "win32" else "libattnc.so.0"
MAX_RANK = 6
Sizes = c_int64 * MAX_RANK
Digest = c_uint64 * 2


class Sized(ctypes.Structure):
    """A struct that starts with its own size."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(ctypes.sizeof(self), **fields)


class Error(Sized):
    _fields_ = (("struct_size", c_uint32), ("status", c_int32), ("message", c_char * 1016))


class ContextDesc(Sized):
    _fields_ = (
        ("struct_size", c_uint32),
        ("reserved", c_uint32),
        ("device", c_char_p),
        ("cache_dir", c_char_p),
        ("bundles", POINTER(c_char_p)),
        ("bundle_count", c_uint32),
        ("no_compile", c_int32),
        ("hip_library", c_char_p),
    )


class DeviceInfo(Sized):
    _fields_ = (
        ("struct_size", c_uint32),
        ("simulated", c_int32),
        ("device", c_char_p),
        ("target", c_char_p),
        ("product", c_char_p),
        ("memory_bytes", c_int64),
        ("units", c_int32),
        ("reserved", c_int32),
    )


class Tensor(Sized):
    _fields_ = (
        ("struct_size", c_uint32),
        ("dtype", c_int32),
        ("name", c_char_p),
        ("data", c_void_p),
        ("rank", c_int32),
        ("strided", c_int32),
        ("shape", Sizes),
        ("strides", Sizes),
    )


class Scalar(Sized):
    _fields_ = (
        ("struct_size", c_uint32),
        ("is_integer", c_int32),
        ("name", c_char_p),
        ("real", c_double),
        ("integer", c_int64),
    )


class Args(Sized):
    _fields_ = (
        ("struct_size", c_uint32),
        ("tensor_count", c_uint32),
        ("tensors", POINTER(Tensor)),
        ("scalar_count", c_uint32),
        ("reserved", c_uint32),
        ("scalars", POINTER(Scalar)),
    )


class TensorInfo(Sized):
    _fields_ = (
        ("struct_size", c_uint32),
        ("dtype", c_int32),
        ("name", c_char_p),
        ("is_output", c_int32),
        ("optional", c_int32),
        ("rank", c_int32),
        ("is_updated", c_int32),
        ("shape", Sizes),
    )


# The result, then the parameters. A function whose result is a status also takes an error, which is left out here.
_STATUS = object()
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "version": (c_char_p,),
    "dtype_name": (c_char_p, c_int32),
    "options_create": (_STATUS, POINTER(c_void_p)),
    "options_destroy": (None, c_void_p),
    "options_set": (_STATUS, c_void_p, c_char_p, c_char_p),
    "options_parse": (_STATUS, c_void_p, c_char_p, c_size_t, c_char_p),
    "options_problem": (c_void_p, c_void_p),
    "problem_check": (_STATUS, c_void_p, c_char_p),
    "context_digest": (_STATUS, c_void_p, c_void_p, Digest),
    "problem_digest": (_STATUS, c_void_p, c_char_p, Digest),
    "context_create": (_STATUS, POINTER(ContextDesc), POINTER(c_void_p)),
    "context_destroy": (None, c_void_p),
    "context_device": (_STATUS, c_void_p, POINTER(DeviceInfo)),
    "plan_create": (_STATUS, c_void_p, c_void_p, POINTER(c_void_p)),
    "plan_destroy": (None, c_void_p),
    "plan_tensor_count": (c_uint32, c_void_p),
    "plan_tensor": (_STATUS, c_void_p, c_uint32, c_void_p, POINTER(TensorInfo)),
    "plan_workspace": (_STATUS, c_void_p, c_void_p, POINTER(c_size_t)),
    "plan_launch": (_STATUS, c_void_p, c_void_p, c_void_p, c_size_t, c_void_p),
    "memory_register": (_STATUS, c_void_p, c_void_p, c_size_t),
    "memory_unregister": (None, c_void_p, c_void_p),
    "stream_synchronize": (_STATUS, c_void_p, c_void_p),
}


def library_folder() -> Path:
    package = Path(__file__).resolve().parent
    named = os.environ.get("ATTNC_LIBRARY_DIR")
    folders = [Path(named).absolute()] if named else [package / "lib", package.parent.parent / "build" / "lib"]
    for folder in folders:
        if (folder / SONAME).exists():
            return folder
    places = " or ".join(str(folder) for folder in folders)
    raise ImportError(f"{SONAME} is not in {places}: run `make build`, or name its folder in ATTNC_LIBRARY_DIR")


@functools.cache
def library() -> ctypes.CDLL:
    """The C library, opened at its first use."""
    opened = ctypes.CDLL(str(library_folder() / SONAME))
    for name, (result, *parameters) in _SIGNATURES.items():
        function = getattr(opened, f"attnc_{name}")
        function.restype = c_int32 if result is _STATUS else result
        function.argtypes = [*parameters, c_void_p] if result is _STATUS else parameters
    return opened
