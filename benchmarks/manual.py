"""The table of docs/performance.md. The page itself says which rows and peers are timed again."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks.harness import Case

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
HEADER = "| work | size | through | hsinet | peers, and hsinet's speed as a multiple of theirs |\n|---|---|---|---|---|"

Listed = tuple[str, int, Case]  # a case with its topic and its place there


def on_the_page(cases: Sequence[Listed]) -> list[Listed]:
    """The page's cases in the page's order, each with only the peers that the page names."""
    by_name = {(case.name, case.size, case.interface): (topic, index, case) for topic, index, case in cases}
    table = PAGE.read_text("utf-8").split(HEADER)[1].split("\n\n")[0]
    chosen = []
    for line in table.strip().splitlines():
        name, size, interface, _, peers = (cell.strip() for cell in line.strip("|").split("|"))
        topic, index, case = by_name[name, size, interface]
        named = re.findall(r"(?:^|<br>)([^:†]+)†?:", peers)
        chosen.append((topic, index, replace(case, peers={peer: case.peers[peer] for peer in named})))
    return chosen


def page_row(table: list[list[str]]) -> list[str]:
    """One row of the page, from a case's rows of the full table."""
    peers = [
        f"{re.sub(r' [(]timed on .*', '†', peer)}: {cost}, {speed_up}"
        for *_, peer, cost, speed_up, _goal, _answers in table
        if peer
    ]
    return [*table[0][:4], "<br>".join(peers)]
