"""The system calls that the standard library lacks."""

import ctypes
import os

_BIND, _REMOUNT, _READ_ONLY = 4096, 32, 1
_libc = ctypes.CDLL(None, use_errno=True)


def bind(source: bytes, target: bytes, *, read_only: bool) -> None:
    """Bind-mount `source` at `target`, without its submounts."""
    _checked(_libc.mount(source, target, None, ctypes.c_ulong(_BIND), None))
    if read_only:
        flags = ctypes.c_ulong(_BIND | _REMOUNT | _READ_ONLY)
        _checked(_libc.mount(None, target, None, flags, None))


def inotify_init() -> int:
    return _checked(_libc.inotify_init1(os.O_CLOEXEC))


def inotify_add_watch(inotify: int, path: bytes, mask: int) -> int:
    return _checked(_libc.inotify_add_watch(inotify, path, ctypes.c_uint32(mask)))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
