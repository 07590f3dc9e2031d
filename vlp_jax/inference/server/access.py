"""Who may ask the server: the Host header, other sites' pages, and the token.

A server on loopback is still within reach of every page in its user's browser. Such a page can send requests from
its own site, or have its own name resolve to loopback. The first shows in Origin or Sec-Fetch-Site, and the second in
Host.
"""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Sequence

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vlp_jax.errors import UserError

TOKEN_VARIABLE = "VLP_JAX_TOKEN"
HEALTH = "/api/health"
_TOKEN = re.compile(r"[!-~]{16,}")
_NEW_TOKEN = f"export {TOKEN_VARIABLE}=$(python -c 'import secrets; print(secrets.token_urlsafe())')"
_HOST = re.compile(r"(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<name>[\w.-]+))(?::\d{1,5})?", re.ASCII)
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob:; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Access:
    """The rules of a server that listens on `host`, and that others may reach under the names `allowed_hosts`."""

    def __init__(self, host: str, allowed_hosts: Sequence[str] = (), token: str = "") -> None:
        self._is_local = _is_loopback(host.lower())
        self._names = {host.lower(), *(_name_in(name) for name in allowed_hosts)}
        if "" in self._names:
            raise UserError("--host and --allow-host each take a name or an address, such as photos.example.org.")
        if not token and (allowed_hosts or not self._is_local):
            flag = f"--allow-host {allowed_hosts[0]}" if self._is_local else f"--host {host}"
            raise UserError(f"{flag} lets other machines see the pictures, so it needs a token. Run: {_NEW_TOKEN}")
        if token and not _TOKEN.fullmatch(token):
            raise UserError(f"{TOKEN_VARIABLE} must be 16 or more ASCII characters without spaces. Run: {_NEW_TOKEN}")
        self._token = token
        # A browser keeps this in place of the token. Cookies ignore ports, so each token's has a name of its own.
        self.cookie_value = hmac.new(token.encode(), b"cookie", hashlib.sha256).hexdigest()
        self.cookie_name = f"vlp_jax_{hashlib.sha256(self.cookie_value.encode()).hexdigest()[:8]}"

    def refusal(self, request: Request) -> tuple[int, str] | None:
        """Return the status and the reason if a request must not pass."""
        host = request.headers.get("host", "")
        if not self._knows(_name_in(host)):
            return 400, "This server does not answer to that name. Start it with --allow-host NAME."
        path = request.scope["path"]
        if not path.startswith("/api/") or path == HEALTH:  # The page itself holds nothing of the index.
            return None
        origin = request.headers.get("origin", f"//{host}").partition("//")[2]
        if origin != host or request.headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            return 403, "Pages of other sites may not ask this server. Ask it from your site's own server."
        if self._token and not self._has_token(request):
            return 401, "This server needs its token. Send it as the header Authorization: Bearer TOKEN."
        return None

    def _knows(self, name: str) -> bool:
        """Tell whether the server has this name. Nobody can make an address resolve to another."""
        return name in self._names or _is_loopback(name) or (not self._is_local and _address(name) is not None)

    def _has_token(self, request: Request) -> bool:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return hmac.compare_digest(token.strip().encode(), self._token.encode())
        return hmac.compare_digest(request.cookies.get(self.cookie_name, "").encode(), self.cookie_value.encode())


class Guard:
    """The ASGI middleware that applies the rules, and tells browsers to keep the page apart from other sites."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                headers.setdefault("Cache-Control", "no-cache")
            await send(message)

        app = self._app
        if scope["type"] == "http" and (refusal := self._access.refusal(Request(scope))):
            status, reason = refusal
            app = JSONResponse({"error": reason}, status, {"WWW-Authenticate": "Bearer"} if status == 401 else None)
        await app(scope, receive, send_with_headers)


def _name_in(host: str) -> str:
    """Return the name or address in a Host header, or "" if it is malformed."""
    match = _HOST.fullmatch(host.lower())
    return match["v6"] or match["name"] if match else ""


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_loopback(name: str) -> bool:
    address = _address(name)
    return address.is_loopback if address else name == "localhost"
