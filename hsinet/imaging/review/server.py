"""The review page's web server, for one person on this computer. Every path starts with a secret token.

GET  /TOKEN/, and the page's own files
GET  /TOKEN/scans            the list of scans
GET  /TOKEN/scans/N          one scan's masks and spectra
GET  /TOKEN/scans/N/picture  a PNG of the scan
POST /TOKEN/scans/N          change that scan's masks or verdict
POST /TOKEN/undo, /TOKEN/redo, /TOKEN/refresh, /TOKEN/finish
"""

import json
import re
import secrets
import threading
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from typing import Any, Protocol

from hsinet.errors import InputError

_HOST = "127.0.0.1"
_MAX_REQUEST_BYTES = 1_000_000
_SCRIPTS = ("page.js", "panels.js", "stage.js", "outlines.js", "chart.js", "elements.js")
_WRONG_TOKEN = (
    "This browser tab belongs to an earlier review, or its address is incomplete, so nothing is saved from it. "
    "Open the full address that hsinet review printed most recently."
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
    """What the review server needs from a review session. Scans are identified by their position in its list.

    The server makes one call at a time.
    """

    def listing(self) -> Json:
        """Return the list of scans, with each one's state of review."""

    def view(self, number: int) -> Json:
        """Return the masks and outlines that the page draws on a scan."""

    def picture(self, number: int) -> bytes:
        """Return a PNG preview of a scan, without masks."""

    def change(self, number: int, change: Json) -> Json:
        """Save a reviewer's change to a scan, and return the scan's new ``view``."""

    def undo(self, request: Json) -> Json:
        """Undo the last change, and return the ``view`` of its scan."""

    def redo(self, request: Json) -> Json:
        """Redo the change that was last undone, and return the ``view`` of its scan."""

    def refresh(self) -> Json:
        """Read again the scans that a change has made out of date, and return the list of scans."""


class ReviewServer(ThreadingHTTPServer):
    """The local web server of the review page."""

    def __init__(self, session: Session, port: int) -> None:
        """Listen on ``port`` of this computer only, with a new secret token. Port 0 takes a free one."""
        try:
            super().__init__((_HOST, port), _Handler)
        except (OSError, OverflowError, TypeError) as error:
            raise InputError(
                f"Cannot listen on port {port} ({error}). Leave out --port to use a free one."
            ) from None
        self.session = session
        self.token = secrets.token_urlsafe(24)
        self.working = threading.Lock()  # held during each call to the session
        self.finished = threading.Event()  # set when the reviewer presses Finish

    @property
    def url(self) -> str:
        """The review page's address, with the secret token."""
        return f"http://{_HOST}:{self.server_port}/{self.token}/"


class _Handler(BaseHTTPRequestHandler):
    """Handles one request from the review page."""

    server: ReviewServer
    timeout = 60

    def do_GET(self) -> None:
        """Answer a GET or POST request: send one of the review page's files, or call the review session.

        The request is refused unless it is addressed to this computer and its path starts with the secret token. An
        error is sent to the page as JSON.
        """
        _, token, path = [*self.path.split("/", 2), "", ""][:3]
        host = self.headers.get("Host", "").partition(":")[0]
        has_token = secrets.compare_digest(token.encode(), self.server.token.encode())
        if host not in (_HOST, "localhost") or not has_token:
            return self._send_error(HTTPStatus.FORBIDDEN, _WRONG_TOKEN)
        if self.path == f"/{token}":
            return self._send(b"", "text/plain", HTTPStatus.FOUND, Location=f"/{token}/")
        if self.command == "GET" and path in _FILES:
            name, kind = _FILES[path]
            return self._send((files("hsinet.imaging.review") / name).read_bytes(), f"{kind}; charset=utf-8")
        try:
            body = self._read_json_body()
            with self.server.working:
                return self._route(path, body)
        except (InputError, OSError) as error:
            return self._send_error(HTTPStatus.BAD_REQUEST, str(error))
        except Exception as error:
            self._send_error(
                HTTPStatus.INTERNAL_SERVER_ERROR,
                f"hsinet failed ({error!r}). The terminal that runs it shows the details.",
            )
            raise

    do_POST = do_GET

    def _route(self, path: str, body: Json) -> None:
        """Call the review session's method for this request's path, and send its result to the page.

        ``finish`` also sets the event that ends the review.
        """
        session = self.server.session
        scan = re.fullmatch(r"scans/([0-9]{1,9})(/picture)?", path)
        match self.command, path, scan:
            case "GET", "scans", _:
                self._send_json(session.listing())
            case "GET", _, re.Match() as scan if scan[2]:
                self._send(session.picture(int(scan[1])), "image/png")
            case "GET", _, re.Match() as scan:
                self._send_json(session.view(int(scan[1])))
            case "POST", _, re.Match() as scan if not scan[2]:
                self._send_json(session.change(int(scan[1]), body))
            case "POST", "undo", _:
                self._send_json(session.undo(body))
            case "POST", "redo", _:
                self._send_json(session.redo(body))
            case "POST", "refresh", _:
                self._send_json(session.refresh())
            case "POST", "finish", _:
                self._send_json(session.refresh())  # if that fails, the review stays open for another try
                self.server.finished.set()
            case _:
                self._send_error(HTTPStatus.NOT_FOUND, "There is no such page.")

    def _read_json_body(self) -> Json:
        """Parse the request's body, which must be a JSON object or empty. Raises ``InputError`` otherwise."""
        with suppress(ValueError):
            length = int(self.headers.get("Content-Length", 0))
            if 0 <= length <= _MAX_REQUEST_BYTES:
                body = json.loads(self.rfile.read(length) or "{}")
                if isinstance(body, dict):
                    return body
        raise InputError(f"The request's body must be a JSON object of at most {_MAX_REQUEST_BYTES:,} bytes.")

    def _send_error(self, status: HTTPStatus, reason: str) -> None:
        self._send_json({"error": reason}, status)

    def _send_json(self, content: Json, status: HTTPStatus = HTTPStatus.OK) -> None:
        self._send(json.dumps(content, allow_nan=False).encode(), "application/json", status)

    def _send(self, body: bytes, kind: str, status: HTTPStatus = HTTPStatus.OK, **headers: str) -> None:
        """Send a response of the MIME type ``kind``, with the security headers and any further ``headers``."""
        self.send_response(status)
        for name, value in {**_HEADERS, "Content-Type": kind, "Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        try:
            self.end_headers()
            self.wfile.write(body)
        except ConnectionError:  # the page was closed or reloaded meanwhile
            self.close_connection = True

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, because every request's path contains the secret token."""
