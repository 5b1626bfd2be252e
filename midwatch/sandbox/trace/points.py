"""Which of gVisor's trace points are switched on, and how their messages are read."""

import platform
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from midwatch.sandbox.runtime import NO_TRACE

HANDSHAKE = b"\x08\x01"  # Version 1 of the remote sink's protocol.
START, EXEC, RAW, OPEN, CONNECT = 1, 3, 6, 7, 10  # The kinds of message.

# gVisor has no point that names the file in these calls, so they are traced by their numbers.
_ARM = platform.machine() == "aarch64"
EXECS = {221, 281} if _ARM else {59, 322}
REMOVALS = {35} if _ARM else {84, 87, 263}
_ALL_CALLS = range(512)

_Field = descriptor_pb2.FieldDescriptorProto
_NUMBER, _BYTES = _Field.TYPE_INT64, _Field.TYPE_BYTES
_CALL = {"context": (1, "Context"), "exit": (2, "Exit")}
# Only the fields that are used. The process environment is left out, so it is never decoded.
_MESSAGES: dict[str, dict[str, tuple[int, Any]]] = {
    "Context": {"pid": (4, _NUMBER), "container": (6, _BYTES), "cwd": (8, _BYTES)},
    "Exit": {"result": (1, _NUMBER), "errno": (2, _NUMBER)},
    "Start": {"context": (1, "Context")},
    "Exec": {"context": (1, "Context"), "program": (2, _BYTES), "argv": (3, _BYTES)},
    "Raw": {**_CALL, "number": (4, _NUMBER)},
    "Open": {**_CALL, "folder": (5, _BYTES), "path": (6, _BYTES), "flags": (7, _NUMBER)},
    "Connect": {**_CALL, "address": (6, _BYTES)},
}


def session(level: str, endpoint: str = "") -> dict[str, object]:
    """What runsc reads through --pod-init-config as a sandbox starts."""
    if level == "off":
        return NO_TRACE
    pid, cwd = {"context_fields": ["group_id"]}, {"context_fields": ["group_id", "cwd"]}
    numbers = _ALL_CALLS if level == "all" else sorted(EXECS | REMOVALS)
    points = [
        {"name": "container/start", "context_fields": ["container_id"]},
        {"name": "sentry/execve", **pid},
        {"name": "syscall/connect/exit", **pid},
        {"name": "syscall/creat/exit", **cwd},
        {"name": "syscall/open/exit", **cwd},
        {"name": "syscall/openat/exit", "optional_fields": ["fd_path"], **cwd},
        # gVisor gives a numbered call's exit the context that was asked for on its entry.
        *({"name": f"syscall/sysno/{n}/{at}", **pid} for n in numbers for at in ("enter", "exit")),
    ]
    # If the reader lags, a system call waits about 0.2 s, and then its event is dropped.
    config = {"endpoint": endpoint, "retries": 28}
    sink = {"name": "remote", "config": config, "ignore_setup_error": True}
    return {
        "trace_session": {
            "name": "Default",
            "ignore_missing": True,
            "points": points,
            "sinks": [sink],
        }
    }


def readers() -> dict[int, Any]:
    """A protobuf class for each kind of message."""
    file = descriptor_pb2.FileDescriptorProto(name="trace.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field, (number, kind) in fields.items():
            label = _Field.LABEL_REPEATED if field == "argv" else _Field.LABEL_OPTIONAL
            typed: dict[str, Any] = {"type_name": kind} if kind in _MESSAGES else {"type": kind}
            message.field.add(name=field, number=number, label=label, **typed)
    classes = message_factory.GetMessages([file], descriptor_pool.DescriptorPool())
    kinds = {START: "Start", EXEC: "Exec", RAW: "Raw", OPEN: "Open", CONNECT: "Connect"}
    return {number: classes[name] for number, name in kinds.items()}
