"""Decides from a request's headers whether it may reach the application."""

import hashlib
import hmac
import re

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from bayesian_transformer._workflow.serving.address import TOKEN_VARIABLE, is_loopback

# Health probes, and a browser that opens the docs, send no token.
_PUBLIC = ("/health", "/docs", "/openapi.json")
_HOST = re.compile(r"(?:\[(?P<bracketed>.+)\]|(?P<plain>[^:]+))(?::\d*)?")


class Guard:
    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app = app
        self._token = None if token is None else _digest(token)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        if self._token is None:
            # A web page can point its own name at loopback, but the browser still sends that name.
            host = _HOST.fullmatch(headers.get("host", ""))
            if host and is_loopback(host["bracketed"] or host["plain"]):
                return None
            detail = f"the Host header is not loopback, which needs {TOKEN_VARIABLE} on the server"
            return JSONResponse({"detail": detail}, 403)
        scheme, _, given = headers.get("authorization", "").partition(" ")
        valid = hmac.compare_digest(_digest(given.strip()), self._token)
        if (valid and scheme.lower() == "bearer") or scope["path"] in _PUBLIC:
            return None
        detail = "expected the header 'Authorization: Bearer TOKEN', with the server's token"
        return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})


def _digest(token: str) -> bytes:
    """Of one length, so that the comparison's time does not tell the token's."""
    return hashlib.sha256(token.encode()).digest()
