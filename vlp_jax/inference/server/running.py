"""Listens on an address, and runs the server there until it is told to stop."""

import contextlib
import socket

import uvicorn

from vlp_jax.console import log
from vlp_jax.errors import UserError
from vlp_jax.inference.server.access import Access
from vlp_jax.inference.server.app import make_app
from vlp_jax.inference.server.service import SearchService

_GRACE_SECONDS = 5  # for the requests that are under way when it stops


def listen(host: str, port: int) -> socket.socket:
    """Return a socket that takes connections. They wait until the server runs."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (")[0].rstrip(".")
        raise UserError(f"Cannot listen on {host}, port {port}: {reason}. Choose another --port or --host.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or each answer's body would wait for 40 ms.
    return listener


def make_server(service: SearchService, access: Access) -> uvicorn.Server:
    """Return the server, which keeps no log of its users' queries."""
    config = uvicorn.Config(
        make_app(service, access),
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    return uvicorn.Server(config)


def serve(service: SearchService, access: Access, listener: socket.socket) -> None:
    """Serve until Ctrl-C or SIGTERM."""
    host, port = listener.getsockname()[:2]
    address = f"[{host}]" if ":" in host else host
    log.info(f"Serving {len(service.served.index):,} images at http://{address}:{port}/ until Ctrl-C.")
    with contextlib.suppress(KeyboardInterrupt):
        make_server(service, access).run([listener])
