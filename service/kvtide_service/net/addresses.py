"""Addresses of the form HOST:PORT."""

import ipaddress

DEFAULT_ADDRESS = "127.0.0.1:50051"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 65536):
        raise ValueError(f"it should be HOST:PORT, such as {DEFAULT_ADDRESS}")
    return host.strip("[]"), int(port)


def is_loopback(address: str) -> bool:
    """Judged by the text alone: a name other than localhost may resolve to anything."""
    try:
        host, _ = split_address(address)
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def with_port(address: str, port: int) -> str:
    return f"{address.rpartition(':')[0]}:{port}"
