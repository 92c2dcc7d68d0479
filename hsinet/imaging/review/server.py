"""A web server for one person on this machine. Every path starts with a secret token.

GET  /TOKEN/, and the page's own files
GET  /TOKEN/scans            the list
GET  /TOKEN/scans/N          one scan's masks and spectra
GET  /TOKEN/scans/N/picture  a PNG of the scan
POST /TOKEN/scans/N          change it
POST /TOKEN/undo, /TOKEN/redo, /TOKEN/refresh, /TOKEN/finish
"""

import json
import re
import secrets
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from typing import Any, Protocol

from hsinet.errors import InputError

_HOST = "127.0.0.1"
_MOST_BYTES = 1_000_000
_SCRIPTS = ("page.js", "panels.js", "stage.js", "outlines.js", "chart.js", "elements.js")
_WRONG_TOKEN = (
    "This tab belongs to an earlier review, or its address is cut short, so nothing is saved from it. "
    "Open the whole address that hsinet review printed last."
)
_FILES = {
    "": ("page.html", "text/html"),
    "page.css": ("page.css", "text/css"),
    **{name: (name, "text/javascript") for name in _SCRIPTS},
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
Json = dict[str, Any]


class Session(Protocol):
    """The scans under review, by their place in the list. One call is made at a time."""

    def listing(self) -> Json: ...
    def view(self, number: int) -> Json: ...
    def picture(self, number: int) -> bytes: ...
    def change(self, number: int, change: Json) -> Json: ...
    def undo(self, request: Json) -> Json: ...
    def redo(self, request: Json) -> Json: ...
    def refresh(self) -> Json: ...


class ReviewServer(ThreadingHTTPServer):
    """The local web server of the review page."""

    def __init__(self, session: Session, port: int) -> None:
        try:
            super().__init__((_HOST, port), _Handler)
        except (OSError, OverflowError, TypeError) as error:
            raise InputError(
                f"Cannot listen on port {port} ({error}). Leave out --port to use a free one."
            ) from None
        self.session, self.token = session, secrets.token_urlsafe(24)
        self.working, self.finished = threading.Lock(), threading.Event()

    @property
    def url(self) -> str:
        return f"http://{_HOST}:{self.server_port}/{self.token}/"


class _Handler(BaseHTTPRequestHandler):
    server: ReviewServer
    timeout = 60

    def do_GET(self) -> None:
        _, token, path = [*self.path.split("/", 2), "", ""][:3]
        host = self.headers.get("Host", "").partition(":")[0]
        if host not in (_HOST, "localhost") or not secrets.compare_digest(
            token.encode(), self.server.token.encode()
        ):
            return self._refuse(HTTPStatus.FORBIDDEN, _WRONG_TOKEN)
        if self.path == f"/{token}":
            return self._send(b"", "text/plain", HTTPStatus.FOUND, Location=f"/{token}/")
        if self.command == "GET" and path in _FILES:
            name, kind = _FILES[path]
            return self._send((files("hsinet.imaging.review") / name).read_bytes(), f"{kind}; charset=utf-8")
        try:
            body = self._body()
            with self.server.working:
                return self._answer(path, body)
        except (InputError, OSError) as error:
            return self._refuse(HTTPStatus.BAD_REQUEST, str(error))
        except Exception as error:
            self._refuse(
                HTTPStatus.INTERNAL_SERVER_ERROR, f"hsinet failed ({error!r}). Its terminal says more."
            )
            raise

    do_POST = do_GET

    def _answer(self, path: str, body: Json) -> None:
        session, scan = self.server.session, re.fullmatch(r"scans/([0-9]{1,9})(/picture)?", path)
        match self.command, path, scan:
            case "GET", "scans", _:
                self._json(session.listing())
            case "GET", _, re.Match() as scan if scan[2]:
                self._send(session.picture(int(scan[1])), "image/png")
            case "GET", _, re.Match() as scan:
                self._json(session.view(int(scan[1])))
            case "POST", _, re.Match() as scan if not scan[2]:
                self._json(session.change(int(scan[1]), body))
            case "POST", "undo", _:
                self._json(session.undo(body))
            case "POST", "redo", _:
                self._json(session.redo(body))
            case "POST", "refresh", _:
                self._json(session.refresh())
            case "POST", "finish", _:
                self._json(session.refresh())  # if that fails, the review goes on and can try again
                self.server.finished.set()
            case _:
                self._refuse(HTTPStatus.NOT_FOUND, "There is no such page.")

    def _body(self) -> Json:
        try:
            length = int(self.headers.get("Content-Length", 0))
            if 0 <= length <= _MOST_BYTES and isinstance(
                body := json.loads(self.rfile.read(length) or "{}"), dict
            ):
                return body
        except ValueError:
            pass
        raise InputError(f"A change must be a JSON object of at most {_MOST_BYTES:,} bytes.")

    def _refuse(self, status: HTTPStatus, reason: str) -> None:
        self._json({"error": reason}, status)

    def _json(self, content: Json, status: HTTPStatus = HTTPStatus.OK) -> None:
        self._send(json.dumps(content, allow_nan=False).encode(), "application/json", status)

    def _send(self, body: bytes, kind: str, status: HTTPStatus = HTTPStatus.OK, **headers: str) -> None:
        self.send_response(status)
        for name, value in {**_HEADERS, "Content-Type": kind, "Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        try:
            self.end_headers()
            self.wfile.write(body)
        except ConnectionError:  # the page was closed or reloaded meanwhile
            self.close_connection = True

    def log_message(self, format: str, *args: Any) -> None:
        """Stay quiet: every request holds the token."""
