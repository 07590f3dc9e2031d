"""Serve an index: a page for searching it in a browser, and a JSON API."""

import argparse
import os

from vlp_jax import extras


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("index", metavar="INDEX", help="a folder made by `vlp-jax index`")
    parser.add_argument("--port", metavar="N", type=int, default=8000, help="(default: 8000; 0 takes a free one)")
    parser.add_argument(
        "--host",
        metavar="ADDRESS",
        default="127.0.0.1",
        help="where to listen; any but a loopback address needs a token in VLP_JAX_TOKEN (default: 127.0.0.1)",
    )
    parser.add_argument(
        "--allow-host",
        metavar="NAME",
        action="append",
        default=[],
        help="a name under which others reach the server, as through a proxy; it needs a token, and may be repeated",
    )
    parser.add_argument(
        "--images", "--videos", metavar="DIR", help="the folder of the indexed pictures, if it has moved"
    )
    parser.add_argument("--data", metavar="PATH", help="the indexed data set, if it has moved")


def run(args: argparse.Namespace) -> None:
    for module in ("starlette", "uvicorn"):
        extras.require(module, "serve", "vlp-jax serve")
    from vlp_jax.inference.server.access import TOKEN_VARIABLE, Access
    from vlp_jax.inference.server.running import listen, serve
    from vlp_jax.inference.server.service import SearchService
    from vlp_jax.train.distributed.mesh import tune_process

    access = Access(args.host, args.allow_host, os.environ.get(TOKEN_VARIABLE, ""))
    tune_process()
    with listen(args.host, args.port) as listener:  # First, since the model takes long to load.
        serve(SearchService(args.index, data=args.data, images=args.images), access, listener)
