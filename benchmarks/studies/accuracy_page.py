"""Put a finished suite's tables into docs/accuracy.md: python -m benchmarks.studies.accuracy_page RUN

RUN is the folder of ``hsinet benchmark --suite benchmarks/accuracy.yaml``.
"""

import re
import sys
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "accuracy.md"
SECTIONS = ("## Ranks", "## Scores", "## Against published figures")

if __name__ == "__main__":
    tables = Path(sys.argv[1], "paper", "tables.md").read_text(encoding="utf-8")
    by_title = {section.partition("\n")[0]: section.strip() for section in re.split(r"(?m)^(?=## )", tables)}
    opening, _, rest = PAGE.read_text(encoding="utf-8").partition("-->\n")
    sections = "\n\n".join(by_title[title] for title in SECTIONS)
    PAGE.write_text(f"{opening}-->\n\n{sections}\n\n{rest[rest.index('## Method') :]}", encoding="utf-8")
