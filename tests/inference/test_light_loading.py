"""A saved model of hsinet's own kinds is applied without the libraries that trained it."""

import json
import subprocess
import sys
from pathlib import Path

RELEASE = Path(__file__).parents[1] / "stored/0.2"
FOR_TRAINING = {
    "lightning",
    "torchmetrics",
    "hydra",
    "omegaconf",
    "sklearn",
    "torch._dynamo",
    "hsinet.models",
}
SCRIPT = """
import json, sys
import hsinet

for folder in sys.argv[2:]:
    hsinet.load(folder).predict(sys.argv[1])
    print(json.dumps(list(sys.modules)))
"""


def test_predicting_imports_only_what_the_model_needs():
    folders = {file.parent.name: file.read_text() for file in sorted(RELEASE.glob("*/model.json"))}
    forests = [name for name, text in folders.items() if '"forest"' in text]
    selections = [name for name, text in folders.items() if json.loads(text)["kind"] == "selection"]
    plain = ["pls", *(name for name in folders if name not in ("pls", *forests, *selections))]
    order = [*plain, *selections, *forests]
    words = [sys.executable, "-c", SCRIPT, RELEASE / "new.csv", *(RELEASE / name for name in order)]
    lines = subprocess.run(words, capture_output=True, check=True, text=True).stdout.splitlines()
    imported = dict(zip(order, (set(json.loads(line)) for line in lines), strict=True))
    assert forests and selections and len(plain) > 5
    assert not imported["pls"] & {"hsinet.nn", "hsinet.solvers.lda", "hsinet.solvers.views"}
    assert not imported[plain[-1]] & {"scipy", "numba"}
    assert not imported[order[-1]] & FOR_TRAINING
