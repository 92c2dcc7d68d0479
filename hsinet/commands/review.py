"""``review``: check and correct the masks behind a table, in a local page."""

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
from hsinet.errors import InputError, some
from hsinet.extraction.review_session import ReviewSession
from hsinet.formats.atomic import claim
from hsinet.formats.stored.corrections import VERDICTS
from hsinet.imaging.review.server import ReviewServer


@dataclass
class Reviewed:
    """The result of ``review``: each scan's verdict. The spectra are in the table."""

    verdicts: dict[str, str]
    notes: list[str]

    def _repr_html_(self) -> str:
        return "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)


def review(
    file: Path | str, port: int = 0, browser: bool = True, config_dir: Path | str | None = None
) -> Reviewed:
    """Serve the page for a table that ``extract`` wrote, until Finish is pressed or Ctrl-C.

    Every correction is saved, and the table rewritten, as it is made.

    Args:
        file: The table.
        port: The local port; 0 takes a free one.
        browser: Open the page in the browser.
        config_dir: Needed for a table that a ROI of your own made: it says that you trust that class.
    """
    with serving(file, port, config_dir) as server, suppress(KeyboardInterrupt):
        print(f"Review the masks at {server.url}\nPress Finish there, or Ctrl-C here, to stop.", flush=True)
        if browser:
            threading.Thread(target=webbrowser.open, args=[server.url], daemon=True).start()
        while not server.finished.wait(0.2):  # an endless wait would not hear Ctrl-C on Windows
            pass
    scans = server.session.listing()["scans"]
    verdicts = {scan["name"]: scan["verdict"] for scan in scans}
    counts = Counter(verdicts.values())
    note = f"{file} is up to date: {', '.join(f'{counts[verdict]} {verdict}' for verdict in VERDICTS)}."
    if waiting := [scan["name"] for scan in scans if scan["waits"]]:
        note += f" Still without spectra until they are reviewed: {some(waiting)}."
    progress.log.info(note)
    return Reviewed(verdicts, [note])


@contextmanager
def serving(file: Path | str, port: int = 0, config_dir: Path | str | None = None) -> Iterator[ReviewServer]:
    """Serve the page in the background. Nothing else may write the table meanwhile."""
    if not Path(file).is_file():
        raise InputError(
            f"There is no table {file}. Run hsinet extract first, and name the file that it wrote."
        )
    table = Path(file).resolve()
    with claim(table):
        session = ReviewSession(open_extraction(table, config_dir), table)
        with ReviewServer(session, port) as server:
            threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
            try:
                yield server
            finally:
                server.shutdown()
                with server.working:
                    session.refresh()
