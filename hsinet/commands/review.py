"""``hsinet review``: check and correct the masks that a table was made with, in a local web page."""

import html
import threading
import webbrowser
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from hsinet import progress
from hsinet.commands.extract import open_extraction
from hsinet.errors import InputError, first_few
from hsinet.extraction.review_session import ReviewSession
from hsinet.formats.atomic import lock_output
from hsinet.formats.stored.corrections import VERDICTS
from hsinet.imaging.review.server import ReviewServer


@dataclass
class Reviewed:
    """The result of ``review``: each scan's verdict (accepted, rejected or unreviewed), and a summary."""

    verdicts: dict[str, str]
    notes: list[str]

    def _repr_html_(self) -> str:
        return "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)


def review(
    file: Path | str, port: int = 0, browser: bool = True, config_dir: Path | str | None = None
) -> Reviewed:
    """Open a local web page to check and correct the masks of a table that ``extract`` wrote.

    The call returns when the page's Finish button or Ctrl-C is pressed.

    Every correction is saved, and the table rewritten, as it is made.

    Args:
        file: The table.
        port: The local port; 0 takes a free one.
        browser: Open the page in the browser.
        config_dir: The configs of your own ROI class, if the table was made with one. Giving it allows that
            class to run.
    """
    with serve_review(file, port, config_dir) as server, suppress(KeyboardInterrupt):
        print(f"Review the masks at {server.url}\nPress Finish there, or Ctrl-C here, to stop.", flush=True)
        if browser:
            threading.Thread(target=webbrowser.open, args=[server.url], daemon=True).start()
        while not server.finished.wait(0.2):  # on Windows, Ctrl-C cannot interrupt a wait without a timeout
            pass
    scans = server.session.listing()["scans"]
    verdicts = {scan["name"]: scan["verdict"] for scan in scans}
    counts = Counter(verdicts.values())
    note = f"{file} is up to date: {', '.join(f'{counts[verdict]} {verdict}' for verdict in VERDICTS)}."
    if waiting := [scan["name"] for scan in scans if scan["waits"]]:
        note += f" These scans have no spectra until they are reviewed: {first_few(waiting)}."
    progress.log.info(note)
    return Reviewed(verdicts, [note])


@contextmanager
def serve_review(
    file: Path | str, port: int = 0, config_dir: Path | str | None = None
) -> Iterator[ReviewServer]:
    """Serve a table's review page on a background thread, and yield the server. The table is locked meanwhile."""
    if not Path(file).is_file():
        raise InputError(
            f"There is no table {file}. Run hsinet extract first, and name the file that it wrote."
        )
    table = Path(file).resolve()
    with lock_output(table):
        session = ReviewSession(open_extraction(table, config_dir), table)
        with ReviewServer(session, port) as server:
            threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
            try:
                yield server
            finally:
                server.shutdown()
                with server.working:
                    session.refresh()
