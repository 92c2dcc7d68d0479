import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="session")
def plots():
    """Makes a trial of families in 4 blocks, with y = family + plot. ``sees`` weighs the two in the spectra."""

    def make(seed=0, families=40, unassayed=0, sees=None):
        rng = np.random.default_rng(seed)
        family, block = np.divmod(np.arange(4 * families), 4)
        effects, surroundings = rng.normal(size=families), rng.normal(size=4 * families)
        y = np.where(family < families - unassayed, 20 + block + effects[family] + surroundings, np.nan)
        names = np.array([f"F{number}" for number in range(families)])
        table = pd.DataFrame({"id": [f"P-{n + 101}" for n in range(len(y))], "family": names[family]})
        table = table.assign(block=block, y=y)
        if sees:
            seen = sees[0] * effects[family] + sees[1] * surroundings
            bands = 0.5 + 0.02 * np.outer(seen, np.linspace(-1, 1, 6)) + rng.normal(0, 0.003, (len(y), 6))
            table = table.join(pd.DataFrame(bands, columns=[str(nm) for nm in range(1000, 1060, 10)]))
        return table, pd.Series(effects, names)

    return make
