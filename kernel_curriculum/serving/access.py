"""Decides who may use the server, which runs the code that it receives."""

import base64
import hmac
import ipaddress
import socket
from collections.abc import Mapping
from http import HTTPStatus
from urllib.parse import urlsplit

from fastapi import HTTPException

from ..errors import UnavailableError, UsageError
from ..grading.protocol import TOKEN_VARIABLE

_CONNECTION_BACKLOG = 2048


def open_listening_socket(host: str, port: int, token: str) -> socket.socket:
    """Return a socket that listens on `host`, which must be a loopback address unless there is a token.

    Raises:
        UsageError: `host` or `port` is invalid, or `host` requires a token.
        UnavailableError: The port is in use, or the address does not belong to this machine.
    """
    if not 0 <= port < 2**16:
        raise UsageError(f"--port must be from 0 to 65535, got {port}.")
    try:
        # IPv4 sorts first, so that `localhost` means 127.0.0.1.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    except (OSError, UnicodeError) as error:
        raise UsageError(f"--host must be an address of this machine, got {host!r}: {error}.") from None
    if not token and not _is_loopback(str(address[0])):
        raise UsageError(
            f"--host {host} would let other machines run code on this one. Set {TOKEN_VARIABLE} to a secret, "
            "such as the output of `openssl rand -hex 16`, and give the same token to the clients."
        )
    try:
        listener = socket.create_server(address, family=family, backlog=_CONNECTION_BACKLOG)
    except OSError as error:
        raise UnavailableError(f"Cannot listen: {error.strerror}. Pass another --host or --port.") from None
    # Accepted sockets inherit this. Without it, each response on a persistent connection is delayed by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def check_request_origin(headers: Mapping[str, str], token: str) -> None:
    """Raise `HTTPException` if a web page sent the request.

    Browsers add `Origin` to every POST and DELETE. A page whose domain resolves to a loopback address could
    still read results with GET, but `Host` then names that domain.
    """
    if "origin" in headers:
        raise HTTPException(HTTPStatus.FORBIDDEN, "Requests from web pages are not accepted.")
    if not token and not _is_loopback(_parse_host_name(headers.get("host", ""))):
        raise HTTPException(
            HTTPStatus.FORBIDDEN,
            f"Without {TOKEN_VARIABLE}, the host in the URL must be localhost or a loopback address.",
        )


def check_authorization(headers: Mapping[str, str], token: str) -> None:
    """Raise `HTTPException` unless `token` is empty, the request's bearer token or its password."""
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    received_token = credentials.strip().encode()
    if scheme.lower() == "basic":
        try:
            received_token = base64.b64decode(received_token).partition(b":")[2]
        except ValueError:
            received_token = b""
    if token and not hmac.compare_digest(received_token, token.encode()):
        raise HTTPException(
            HTTPStatus.UNAUTHORIZED,
            f"The token is missing or incorrect. Send the server's {TOKEN_VARIABLE} as a bearer token, or as "
            "the password in the URL: http://kcur:TOKEN@HOST:PORT.",
            # A Basic challenge would make a browser ask for the token, and then send it automatically.
            headers={"WWW-Authenticate": "Bearer"},
        )


def _parse_host_name(host_header: str) -> str:
    try:
        return urlsplit(f"//{host_header}").hostname or ""
    except ValueError:
        return ""


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
