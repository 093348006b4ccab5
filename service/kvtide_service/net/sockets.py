"""Helpers for connections between nodes."""

import socket

import psutil


def interface_of(address: str) -> str | None:
    """Return the name of the network interface that has this address."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    return None


def close_if_unreachable(sock: socket.socket, timeout_s: int) -> None:
    """Have the kernel close a connection, even an idle one, whose other machine acknowledges nothing for this long."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, timeout_s // 2)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_s * 1000)
