"""Where the server listens, and the token that an address beyond loopback needs."""

import errno
import ipaddress
import os
import re
import socket

from bayesian_transformer._data.errors import DataError

TOKEN_VARIABLE = "BAYESIAN_TRANSFORMER_TOKEN"


def is_loopback(host: str) -> bool:
    """By its spelling alone: whoever owns a name chooses what it resolves to."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def read_token(host: str) -> str | None:
    token = os.environ.get(TOKEN_VARIABLE)
    if token is None:
        if is_loopback(host):
            return None
        raise DataError(
            f"the host {host!r} is not loopback, so it needs a bearer token; set {TOKEN_VARIABLE}"
        )
    if not re.fullmatch(r"[!-~]+", token := token.strip()):
        raise DataError(
            f"{TOKEN_VARIABLE} is empty, or has characters that a header cannot carry; expected "
            "printable ASCII without spaces"
        )
    return token


def listen(host: str, port: int) -> socket.socket:
    if not 0 <= port < 2**16:
        raise DataError(f"the port is {port}; expected 0 to 65535")
    name = "127.0.0.1" if host.lower() == "localhost" else host
    try:
        family, *_, address = socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)[0]
    except (OSError, ValueError):
        raise DataError(f"cannot find the host {host!r}; expected a name or an address") from None
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise DataError(f"port {port} of {host} is in use; choose another port") from None
        cause = os.strerror(error.errno) if error.errno else error
        raise DataError(f"cannot listen on port {port} of {host!r}: {cause}") from None
    # Connections inherit this. Without it, a body waits for its headers' delayed acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
