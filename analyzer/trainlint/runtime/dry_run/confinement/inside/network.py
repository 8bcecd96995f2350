"""Refuse every connection and name lookup that would leave this machine, before a packet is sent."""

from __future__ import annotations

import errno
import ipaddress
import os
import socket
from typing import Any

from .notes import SCRATCH, refusal, system, within
from .patching import wrap


def on_loopback(host: Any) -> Any:
    """`host`, or the loopback address for this machine's own name."""
    name = os.fsdecode(host or "localhost").lower()
    if name in (own := socket.gethostname().lower(), own.partition(".")[0]):
        return "127.0.0.1"
    try:
        address = ipaddress.ip_address(name)
        address = getattr(address, "ipv4_mapped", None) or address
        if address.is_loopback or address.is_unspecified:
            return host
    except ValueError:
        if name == "localhost":
            return host
    raise refusal(f"reaching {name}", errno.ENETUNREACH)


def _checked(handle: socket.socket, address: Any) -> Any:
    if handle.family in (socket.AF_INET, socket.AF_INET6):
        return (on_loopback(address[0]), *address[1:])
    if handle.family == socket.AF_UNIX:
        path = os.fsdecode(address)
        if path[:1] not in ("", "\0") and not within(system.path.realpath(path), SCRATCH):
            raise refusal(f"using the socket {path}")
    return address


def _connect(original: Any, handle: socket.socket, address: Any) -> Any:
    try:
        address = _checked(handle, address)
    except OSError as error:
        if original.__name__ == "connect_ex":
            return error.errno
        if handle.type != socket.SOCK_DGRAM or handle.family != socket.AF_INET:
            raise
        # Scripts learn their own address in this way. The socket is connected to itself.
        if not handle.getsockname()[1]:
            handle.bind(("127.0.0.1", 0))
        address = handle.getsockname()
    return original(handle, address)


def _bind(original: Any, handle: socket.socket, address: Any) -> Any:
    return original(handle, _checked(handle, address) if handle.family == socket.AF_UNIX else address)


def _send_to(original: Any, handle: socket.socket, *args: Any) -> Any:
    if original.__name__ == "sendto" or args[3:]:
        args = (*args[:-1], _checked(handle, args[-1]))
    return original(handle, *args)


def _look_up(original: Any, host: Any, *args: Any, **kwargs: Any) -> Any:
    return original(on_loopback(host), *args, **kwargs)


def _meet_here(original: Any, store: Any, *args: Any, **kwargs: Any) -> Any:
    """torch connects from C++, to whatever host the script names. All ranks of a rehearsal are on this machine."""
    kwargs.pop("host_name", None)
    return original(store, "127.0.0.1", *args[1:], **kwargs)


def _remote_files(original: Any, *args: Any, **kwargs: Any) -> None:
    raise refusal(f"reaching the network through {original.__name__}", errno.ENETUNREACH)


def install() -> None:
    wrap("torch", "_C._distributed_c10d.TCPStore.__init__", _meet_here)
    wrap("pyarrow.fs", "S3FileSystem GcsFileSystem AzureFileSystem HadoopFileSystem", _remote_files)
    wrap("socket", "socket.connect socket.connect_ex", _connect)
    wrap("socket", "socket.bind", _bind)
    wrap("socket", "socket.sendto socket.sendmsg", _send_to)
    wrap("socket", "getaddrinfo gethostbyname gethostbyname_ex gethostbyaddr", _look_up)
