"""The server's routes: reading a request, holding it to the limits, and handing it to the service.

The model answers one request at a time in a thread of its own, since it uses every core. Other threads make thumbnails.
"""

import asyncio
import contextlib
import json
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Route

from vlp_jax.errors import UserError
from vlp_jax.inference.server.access import HEALTH, Access, Guard
from vlp_jax.inference.server.service import NotFoundError, ResultRange, SearchService, ServedIndex

MAX_UPLOAD_BYTES = 20 * 2**20
MAX_QUERY_CHARACTERS = 2000
MAX_TEXTS = 64  # in one request for vectors
MAX_TOP, MAX_RANK = 1000, 10_000
MAX_WAITING = 64  # requests for the model
_UPLOAD_SECONDS = 60
_PICTURE_THREADS = 4
_STATIC = Path(__file__).parent / "static"
_PAGE_FILES = {"/": "index.html", "/app.js": "app.js", "/style.css": "style.css", "/icon.svg": "icon.svg"}
# How JPEG, PNG, GIF, BMP, TIFF, WebP, HEIC and AVIF begin. For some rarer formats, Pillow starts other programs.
_PICTURE_START = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|BM|II\*\0|MM\0\*|RIFF....WEBP|\0\0\0.ftyp", re.DOTALL)
_CACHED = {"Cache-Control": "private, max-age=300"}

_Result = TypeVar("_Result")


def make_app(service: SearchService, access: Access) -> Starlette:
    """Return the ASGI application."""
    api = _Api(service, access)
    routes = [
        *(Route(path, _page_file) for path in _PAGE_FILES),
        Route(HEALTH, api.health),
        Route("/api/session", api.session, methods=["POST"]),
        Route("/api/index", api.summary),
        Route("/api/search", api.search, methods=["GET", "POST"]),
        Route("/api/embed", api.embed, methods=["POST"]),
        Route("/api/images", api.images),
        Route("/api/images/{id}/thumbnail", api.thumbnail),
        Route("/api/images/{id}/preview", api.preview),
        Route("/api/images/{id}/video", api.video),
    ]
    handlers = dict.fromkeys((HTTPException, UserError, ClientDisconnect, Exception), _error_response)
    return Starlette(routes=routes, middleware=[Middleware(Guard, access)], exception_handlers=handlers)


class _Api:
    """The handlers of the routes below /api."""

    def __init__(self, service: SearchService, access: Access) -> None:
        self._service = service
        self._access = access
        self._model_thread = ThreadPoolExecutor(1, "model")
        self._picture_threads = ThreadPoolExecutor(_PICTURE_THREADS, "pictures")
        self._waiting = 0

    async def health(self, request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def session(self, request: Request) -> Response:
        """Give a browser that has sent the token a cookie, since its pictures and videos cannot send a header."""
        response = Response(status_code=204)
        is_secure = request.headers.get("origin", "").startswith("https:")
        name, value = self._access.cookie_name, self._access.cookie_value
        response.set_cookie(name, value, path="/", secure=is_secure, httponly=True, samesite="strict")
        return response

    async def summary(self, request: Request) -> Response:
        return JSONResponse(await self._ask(self._service.summary))

    async def images(self, request: Request) -> Response:
        return JSONResponse(await self._ask(self._service.browse, _result_range(request, last_rank=2**31)))

    async def search(self, request: Request) -> Response:
        wanted, query = _result_range(request, MAX_RANK), request.query_params
        if sum((request.method == "POST", "q" in query, "like" in query)) != 1:
            raise UserError("Give one query: q=TEXT, like=ID, or a picture as the body of a POST.")
        if "q" in query:
            return JSONResponse(await self._ask(self._service.search_text, _text(query["q"]), wanted))
        if "like" in query:
            return JSONResponse(await self._ask(self._service.search_like, query["like"], wanted))
        return JSONResponse(await self._ask(self._service.search_picture, _picture(await self._body(request)), wanted))

    async def embed(self, request: Request) -> Response:
        body = await self._body(request)
        if body.lstrip().startswith((b"{", b"[")):
            return JSONResponse({"vectors": await self._ask(self._service.embed_texts, _texts(body))})
        return JSONResponse({"vectors": await self._ask(self._service.embed_picture, _picture(body))})

    async def thumbnail(self, request: Request) -> Response:
        jpeg = await self._show(request, lambda served, name: served.thumbnail(name))
        return Response(jpeg, media_type="image/jpeg", headers=_CACHED)

    async def preview(self, request: Request) -> Response:
        return Response(await self._show(request, ServedIndex.preview), media_type="image/jpeg", headers=_CACHED)

    async def video(self, request: Request) -> Response:
        path = await self._show(request, ServedIndex.video)
        # Whatever the file is called, a browser must not take it for a page. It tells the formats apart itself.
        media_type = "video/webm" if path.suffix.lower() in (".webm", ".mkv") else "video/mp4"
        return FileResponse(path, media_type=media_type, headers=_CACHED)

    async def _ask(self, method: Callable[..., _Result], *arguments: Any) -> _Result:
        """Run one of the service's methods in the model's thread."""
        with self._place_in_line():
            return await asyncio.get_running_loop().run_in_executor(self._model_thread, method, *arguments)

    async def _show(self, request: Request, make: Callable[[ServedIndex, str], _Result]) -> _Result:
        """Run a function of the image that the request's path names, in one of the pictures' threads."""
        served = await self._ask(self._service.refresh) if self._service.is_stale() else self._service.served

        def work() -> _Result:
            return make(served, served.name(request.path_params["id"]))

        return await asyncio.get_running_loop().run_in_executor(self._picture_threads, work)

    async def _body(self, request: Request) -> bytes:
        """Read a request's body, and stop as soon as it is too large."""
        too_large = HTTPException(413, f"The upload is over {MAX_UPLOAD_BYTES >> 20} MiB. Send a smaller picture.")
        if int(request.headers.get("content-length", 0)) > MAX_UPLOAD_BYTES:
            raise too_large
        body = bytearray()
        try:
            with self._place_in_line():
                async with asyncio.timeout(_UPLOAD_SECONDS):
                    async for chunk in request.stream():
                        body += chunk
                        if len(body) > MAX_UPLOAD_BYTES:
                            raise too_large
        except TimeoutError:
            raise HTTPException(408, f"The upload took over {_UPLOAD_SECONDS} s. Send a smaller picture.") from None
        return bytes(body)

    @contextlib.contextmanager
    def _place_in_line(self) -> Iterator[None]:
        """Count a request among those that hold memory while they wait, or refuse it if they are too many."""
        if self._waiting >= MAX_WAITING:
            raise HTTPException(503, "The server is busy. Try again in a moment.", {"Retry-After": "1"})
        self._waiting += 1
        try:
            yield
        finally:
            self._waiting -= 1


async def _page_file(request: Request) -> Response:
    return FileResponse(_STATIC / _PAGE_FILES[request.scope["path"]])


def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, UserError | ClientDisconnect):
        return JSONResponse({"error": str(error)}, 404 if isinstance(error, NotFoundError) else 400)
    return JSONResponse({"error": "The server has failed. Its log says why."}, 500)


def _result_range(request: Request, last_rank: int) -> ResultRange:
    top = _number(request, "top", 10, range(1, MAX_TOP + 1))
    return ResultRange(_number(request, "offset", 0, range(last_rank - top + 1)), top)


def _number(request: Request, name: str, default: int, allowed: range) -> int:
    text = request.query_params.get(name, str(default))
    if not re.fullmatch(r"[0-9]{1,10}", text) or int(text) not in allowed:
        raise UserError(f"{name} must be a whole number from {allowed[0]} to {allowed[-1]:,}.")
    return int(text)


def _text(text: str) -> str:
    if len(text) > MAX_QUERY_CHARACTERS:
        raise UserError(f"The text has {len(text):,} characters. Shorten it to {MAX_QUERY_CHARACTERS:,}.")
    return text


def _texts(body: bytes) -> list[str]:
    """Return the texts in the JSON of a request for vectors."""
    refusal = UserError(f'Send JSON such as {{"texts": ["a dog", "a cat"]}}, with 1 to {MAX_TEXTS} texts.')
    if len(body) > 16 * MAX_TEXTS * MAX_QUERY_CHARACTERS:  # JSON spells a character in 12 bytes at most.
        raise refusal
    try:
        texts = json.loads(body)["texts"]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise refusal from None
    if not isinstance(texts, list) or not 1 <= len(texts) <= MAX_TEXTS or {type(text) for text in texts} != {str}:
        raise refusal
    return list(map(_text, texts))


def _picture(body: bytes) -> bytes:
    if not _PICTURE_START.match(body):
        raise HTTPException(415, "That is not a picture. Send a JPEG, PNG, WebP or HEIC file itself, and not a form.")
    return body
