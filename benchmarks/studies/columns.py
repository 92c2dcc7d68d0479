"""How often innocent columns get a clean table refused, or cost it a row: python -m benchmarks.studies.columns [SEEDS]

Each set of columns is added to a progeny trial, to a trial of clones and to a table that is no trial. The first list
was used to develop the rules. The second was written afterwards, and no rule was changed for it.
"""

import sys
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

import hsinet
from hsinet.simulation.trial import simulate_trial

PLS = ["model=pls", "model.components=3"]
SELECT = ["split.repeats=1", "comparators=[]", "model.max_components=3"]


class Draw:
    """Columns for one table. ``link`` is a column's correlation with the target."""

    def __init__(self, table: pd.DataFrame, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.rows = len(table)
        self.family = pd.factorize(table["family"])[0]
        self.target = table["lignin"].to_numpy()

    def trait(self, link: float = 0.7, of_family: bool = False) -> np.ndarray:
        """A standardised trait of each tree, or of its family."""
        values = pd.Series(self.target)
        noise = self.rng.normal(size=self.rows)
        if of_family:
            values = values.groupby(self.family).transform("mean")
            noise = noise[self.family]
        return link * ((values - values.mean()) / values.std()).to_numpy() + np.sqrt(1 - link**2) * noise

    def score(self, levels: int, link: float = 0.7, of_family: bool = False) -> np.ndarray:
        return (pd.Series(self.trait(link, of_family)).rank(pct=True) * levels * 0.999).to_numpy(int) + 1

    def named(self, names: str, link: float = 0.0, of_family: bool = False) -> np.ndarray:
        """One of the names, which are separated by commas."""
        choices = np.array(names.split(","), object)
        return choices[self.score(len(choices), link, of_family) - 1]

    def date(self, days: int, link: float = 0.7, of_family: bool = False) -> np.ndarray:
        dates = pd.Timestamp("2024-09-02") + pd.to_timedelta(self.score(days, link, of_family), "D")
        return dates.strftime("%Y-%m-%d").to_numpy(object)

    def runs(self, count: int) -> np.ndarray:
        """Numbers that rise down the table."""
        return np.arange(self.rows) * count // self.rows + 1

    def partly(self, values: np.ndarray, share: float) -> np.ndarray:
        return np.where(self.rng.random(self.rows) < share, values.astype(object), None)


Sets = dict[str, Callable[[Draw], dict[str, object]]]
DEVELOPED_ON: Sets = {
    "partly empty variety": lambda d: {"variety": d.partly(d.named("A,B,C,D,E,F"), 0.6)},
    "mostly empty cultivar": lambda d: {"Cultivar": d.partly(d.named("Elan,Iris,Nova"), 0.2)},
    "two varieties": lambda d: {"variety": d.named("early,late")},
    "two crossed names": lambda d: {"variety": d.named("V1,V2,V3,V4"), "line": d.named("L1,L2,L3,L4,L5")},
    "colour score of the family": lambda d: {"colour score": d.score(4, 0.9, True)},
    "colour of the family": lambda d: {"flesh": d.named("white,cream,yellow", 0.9, True)},
    "Breedbase rating": lambda d: {"pulp 1-3|CO_334:0000021": d.score(3, 0.9, True)},
    "harvest date of the family": lambda d: {"harvest_date": d.date(5, 0.9, True)},
    "harvest date of the tree": lambda d: {"harvest_date": d.date(6)},
    "flowering date": lambda d: {"flowering date": d.date(8, 0.8, True), "days to flower": 60 + d.score(9)},
    "maturity group": lambda d: {"MG": d.named("I,II,III", 0.9, True)},
    "notes": lambda d: {"notes": d.partly(d.named("leaning,forked,rescanned,browsed", 0.5), 0.2)},
    "operators": lambda d: {"operator": d.named("AB,CD,EF"), "scan date": d.runs(4) + 45_000},
    "other traits": lambda d: {"height": (12 + d.trait()).round(1), "dbh": (90 + 9 * d.trait()).round()},
    "derived traits": lambda d: {"rest": 100 - d.target, "grade": d.score(3, 1.0)},
    "barcodes": lambda d: {"barcode": d.rng.permutation(d.rows) + 10**9, "tag": np.arange(d.rows)},
    "coordinates": lambda d: {"latitude": 51 + d.trait(0) / 1e3, "longitude": 7 + d.trait(0) / 1e3},
    "coordinates of the mother": lambda d: {
        "lat": (50 + d.trait(0.8, True)).round(),
        "elev": 100 * d.score(6, 0.8, True),
    },
    "counts": lambda d: {"stems": d.score(3), "number of plants": d.score(5), "plants": 10 + d.score(4)},
    "survival": lambda d: {"alive": d.named("yes,no", 0.5), "dead tree": d.score(2, 0.8) - 1},
    "disease": lambda d: {"rust": d.score(5, 0.8), "canker": d.named("none,mild,severe", 0.8, True)},
    "sex and ploidy": lambda d: {"sex": d.named("F,M", 0.5), "ploidy": 2 * d.score(2, 0.9, True)},
    "fruit set": lambda d: {"fruit set": d.score(5, 0.8), "germination test": d.score(3, 0.8)},
    "constants": lambda d: {"species": "Pinus elliottii", "year": 2024, "site": "North", "empty": None},
    "storage": lambda d: {"box": d.runs(8), "freezer": d.named("1,2"), "plate": d.runs(2)},
    "sample kinds": lambda d: {"sample": d.named("leaf,stem"), "sample type": d.named("fresh,dried,ground")},
    "a CV": lambda d: {"CV": (5 + d.trait(0)).round(), "SD": (1 + d.trait(0) / 9).round(2)},
    "selected before": lambda d: {"selected": d.named("no,yes", 0.9, True), "rank": d.score(10, 1.0, True)},
    "German sheet": lambda d: {
        "Sorte": d.partly(d.named("Alt,Neu,Rot"), 0.4),
        "Bonitur": d.score(9),
        "Datum": d.date(3, 0),
    },
    "Spanish sheet": lambda d: {
        "altura": (9 + d.trait()).round(1),
        "sanidad": d.named("buena,mala", 0.8, True),
    },
    "Field Book's columns": lambda d: {"person": d.named("ana,bo"), "timestamp": d.date(30, 0), "number": 1},
    "season of ripening": lambda d: {"season": d.named("early,mid,late", 0.8, True)},
    "first flowering year": lambda d: {"year of first flowering": 2015 + d.score(4), "age": 4 + d.score(3)},
    "harvest week": lambda d: {"harvest week": 35 + d.score(4, 0.8), "harvest": d.score(2, 0.8, True)},
    "market class": lambda d: {
        "market": d.named("feed,malt,food", 0.9, True),
        "type": d.named("2-row,6-row"),
    },
    "a gene": lambda d: {"Rht1": d.named("AA,AB,BB", 0.9, True), "allele": d.score(2, 0.6)},
    "tissue source": lambda d: {"source": d.named("core,disc"), "tissue": d.named("bark,wood,pith")},
    "rootstock": lambda d: {"rootstock clone": d.partly(d.named("M9,M26,MM106,G41"), 0.7)},
    "fungal strain": lambda d: {"strain": d.partly(d.named("s1,s2,s3"), 0.3), "lesion": d.score(6)},
    "checks": lambda d: {
        "entry type": d.named("check,test,test,test", 0.7, True),
        "check": d.score(2, 0, True),
    },
    "a partly known father": lambda d: {"father": d.partly(d.named("P1,P2,P3,P4,P5,P6"), 0.25)},
    "weather at the scan": lambda d: {"temperature": 18 + d.runs(6), "sky": d.named("clear,haze,cloud")},
    "instrument's log": lambda d: {"integration time": 10 * d.score(3, 0), "lamp hours": 300 + d.runs(40)},
    "files": lambda d: {
        "file": [f"scan_{row:04}.asd" for row in range(d.rows)],
        "photo": d.partly(d.runs(70), 0.5),
    },
    "wells": lambda d: {"well": [f"{'ABCDEFGH'[row % 8]}{row // 8 % 12 + 1}" for row in range(d.rows)]},
    "bags": lambda d: {"bag": np.arange(d.rows) // 2 + 1, "weight": (5 + d.trait(0.3)).round(1)},
    "family means": lambda d: {
        "family mean": d.trait(1.0, True).round(2),
        "EBV": d.trait(0.8, True).round(2),
    },
    "seed of the mother": lambda d: {
        "seed weight": (30 + 4 * d.trait(0.6, True)).round(),
        "cones": d.score(5, 0.6, True),
    },
    "form": lambda d: {"stem": d.score(6), "branch angle": 10 * d.score(5), "forks": d.score(3, 0.4) - 1},
    "damage": lambda d: {"lodging %": 10 * d.score(10, 0.8), "frost": d.partly(d.score(3, 0.6), 0.7)},
    "quality flags": lambda d: {"QC": d.named("ok,ok,ok,redo"), "outlier": np.abs(d.trait(1.0)) > 2},
    "old folds": lambda d: {"set": d.named("cal,cal,val"), "cv": d.score(5, 0)},
    "a quick test": lambda d: {"test": d.named("negative,positive", 0.8), "iodine": d.score(4, 0.8)},
    "field notes": lambda d: {"border": d.named("no,no,no,yes"), "replanted": d.partly(d.named("x"), 0.1)},
    "French sheet": lambda d: {
        "variété": d.partly(d.named("Aube,Brio,Cime"), 0.5),
        "vigueur": d.score(5, 0.8),
    },
    "Portuguese sheet": lambda d: {"DAP": (14 + 2 * d.trait()).round(), "forma": d.score(4, 0.7, True)},
    "Chinese sheet": lambda d: {
        "株高": (80 + 6 * d.trait()).round(),
        "备注": d.partly(d.named("倒伏,缺苗"), 0.2),
    },
    "year of first cones": lambda d: {"coning year": 2016 + d.score(4, 0.6)},
    "year of release": lambda d: {"release year": 1990 + 5 * d.score(5, 0.6, True)},
    "sowing date": lambda d: {"sown": d.date(3, 0.5, True), "germinated": d.date(7, 0.4)},
    "bud stage": lambda d: {"BBCH": 50 + d.score(9, 0.7), "stage": d.named("tight,open,flushed", 0.7, True)},
    "growth habit": lambda d: {"habit": d.named("erect,semi,prostrate", 0.9, True)},
    "awns and hulls": lambda d: {
        "awns": d.score(2, 0.8, True) - 1,
        "hull": d.named("naked,covered", 0.6, True),
    },
    "chemotype": lambda d: {"chemotype": d.named("citral,cineole,mixed", 0.9, True)},
    "tasting panel": lambda d: {"taste": d.score(7, 0.6), "taster": d.named("t1,t2,t3,t4")},
    "lab's book": lambda d: {
        "lab no": 4000 + np.arange(d.rows),
        "analyst": d.named("KL,MN"),
        "run": d.runs(3),
    },
    "grinding": lambda d: {
        "mill": d.named("ball,knife"),
        "mesh": 20 * d.score(3, 0),
        "moisture": 8 + d.score(4, 0.3),
    },
    "where on the tree": lambda d: {"aspect": d.named("N,E,S,W"), "whorl": d.score(4, 0.3)},
    "where the wound is": lambda d: {"wound location": d.partly(d.named("base,stem,crown", 0.4), 0.6)},
    "UTM": lambda d: {
        "easting": 500_000 + 3 * (np.arange(d.rows) % 12),
        "northing": 5_600_000 + 3 * d.runs(12),
    },
    "climate of the mother": lambda d: {
        "MAT": (8 + d.trait(0.8, True)).round(1),
        "zone": d.score(4, 0.8, True),
    },
    "marker clusters": lambda d: {"cluster": d.score(3, 0.8, True), "PC1": d.trait(0.7, True).round(3)},
    "second names": lambda d: {
        "synonym": d.partly(d.family + 700, 0.5),
        "old name": d.partly(d.family + 20, 0.9),
    },
    "seed lots": lambda d: {"seed lot": d.partly(d.family + 100, 0.8), "supplier": d.named("X,Y", 0.5, True)},
    "parents in one cell": lambda d: {"pedigree": d.partly(d.named("A/B,A/C,B/C,C//D", 0.3, True), 0.5)},
    "plus trees": lambda d: {"plus tree": d.named("no,no,no,yes", 0.9), "keep": d.score(2, 0.9) - 1},
    "field scores": lambda d: {"field score": d.score(9, 0.8), "field": d.partly(d.named("ok"), 0.9)},
    "earlier results": lambda d: {
        "last year": (25 + d.trait(0.8)).round(),
        "predicted": d.trait(0.95).round(2),
    },
    "tillers": lambda d: {
        "tillers": d.score(6),
        "ears/plant": d.score(4, 0.6),
        "kernel rows": 12 + 2 * d.score(4, 0.7),
    },
}
HELD_BACK: Sets = {
    "Swedish sheet": lambda d: {"höjd": (120 + 9 * d.trait()).round(), "vitalitet": d.score(4, 0.6) - 1},
    "Italian sheet": lambda d: {
        "colore": d.named("verde,giallo,rosso", 0.9, True),
        "raccolta": d.date(4, 0.7, True),
    },
    "Dutch sheet": lambda d: {
        "ras": d.partly(d.named("Bintje,Agria,Frieslander"), 0.6),
        "knollen": 5 + d.score(9),
    },
    "potato traits": lambda d: {
        "eye depth": d.score(5, 0.7, True),
        "skin": d.named("red,russet,white", 0.7, True),
    },
    "apple traits": lambda d: {"bloom": d.date(6, 0.8, True), "pick week": 36 + d.score(5, 0.9, True)},
    "cassava traits": lambda d: {
        "CMD3S": d.score(5, 0.8),
        "root no": 2 + d.score(10),
        "NOHAV": 6 + d.score(4, 0.4),
    },
    "rice traits": lambda d: {"DTF": 80 + d.score(15, 0.8, True), "aroma": d.score(3, 0.7, True) - 1},
    "sugar cane": lambda d: {"Brix": (20 + d.trait(0.8)).round(), "crop": d.named("plant,ratoon")},
    "forage": lambda d: {"regrowth": d.score(9, 0.6), "winter kill": d.partly(d.score(3, 0.7), 0.5)},
    "wood": lambda d: {"rings": 10 + d.score(4, 0.5), "compression wood": d.named("no,yes", 0.8)},
    "death": lambda d: {
        "year of death": d.partly(2020 + d.score(3, 0.6), 0.1),
        "cause": d.partly(d.named("elk,rot"), 0.1),
    },
    "thinning": lambda d: {"thinned": d.named("yes,no", 0.8), "crown": d.named("low,mid,top", 0.7)},
    "nursery": lambda d: {"nursery tray": d.family // 3 + 1, "container": d.named("s,l", 0, True)},
    "pests": lambda d: {"weevil": d.score(2, 0.5) - 1, "gall site": d.named("leaf,shoot,bud", 0.6)},
    "DNA": lambda d: {
        "genotyped": d.named("N,Y", 0.6),
        "DNA plate": d.partly(d.runs(3), 0.5),
        "call rate": 0.98,
    },
    "ownership": lambda d: {
        "breeder": d.named("north,south,west", 0.6, True),
        "licence": d.named("free,paid", 0, True),
    },
    "generation": lambda d: {"cycle": d.score(3, 0.6, True), "F": d.named("F4,F5,F6", 0.3, True)},
    "shipping": lambda d: {"sent": d.date(2, 0), "parcel": d.runs(5), "received by": d.named("jo,li")},
    "drying": lambda d: {"oven hours": 24 * d.score(3, 0), "fresh": (50 + 5 * d.trait(0.4)).round(1)},
    "a second lab's value": lambda d: {"recheck": d.partly((d.target + d.trait(0) / 9).round(1), 0.15)},
    "percentiles": lambda d: {"decile": d.score(10, 1.0), "above mean": d.trait(1.0) > 0},
    "indices": lambda d: {
        "NDVI": (0.7 + d.trait(0.6) / 20).round(2),
        "SPAD": (40 + 3 * d.trait(0.6)).round(),
    },
    "export's leftovers": lambda d: {
        "Unnamed: 0": np.arange(d.rows),
        "X": None,
        "V2": d.score(2, 0),
        "ok": True,
    },
    "a hybrid flag": lambda d: {
        "hybrid": d.named("no,yes", 0.8, True),
        "landrace": d.partly(d.named("x"), 0.3),
    },
    "typed in a hurry": lambda d: {
        "Variety ": d.partly(d.named("abc,ABC ,Abd,?,n.d."), 0.8),
        "obs": d.named("-,ok,<1"),
    },
}


def tables(seed: int) -> Iterator[tuple[str, pd.DataFrame, Callable[[pd.DataFrame], int]]]:
    """Each command's name and clean table, and a call that gives the number of rows that it used."""
    trial = simulate_trial(families=24, trees=6, bands=20, tissues=(), seed=seed).table
    trial = trial[["id", "family", "block", "lignin", *trial.filter(regex=r"^\d")]]
    merit = trial.groupby("family")["lignin"].transform("mean")
    clones = trial.assign(lignin=(trial["lignin"] + 3 * (merit - merit.mean())).round(1))

    def train(table: pd.DataFrame) -> int:
        return len(hsinet.train(table, "lignin", overrides=PLS).predictions)

    def blup(table: pd.DataFrame, block: str | None = "block") -> int:
        return int(hsinet.blup(table, "lignin", "family", block).components["trees"][0])

    def select(table: pd.DataFrame) -> int:
        return int(
            hsinet.select(table, "lignin", "family", "block", overrides=SELECT).lab.components["trees"][0]
        )

    yield "train", trial, train
    yield "train, no trial", trial, lambda table: train(table.drop(columns=["family", "block"]))
    yield "blup", trial, blup
    yield "blup, clones", clones, blup
    yield "blup, no blocks", clones, lambda table: blup(table.drop(columns="block"), None)
    yield "select", trial, select


def study(title: str, sets: Sets, seeds: int) -> None:
    runs = refused = shortened = 0
    for seed in range(seeds):
        for command, clean, used in tables(seed):
            for number, (name, columns) in enumerate(sets.items()):
                runs += 1
                try:
                    rows = used(clean.assign(**columns(Draw(clean, 1000 * seed + number))))
                except hsinet.InputError as error:
                    refused += 1
                    print(f"  {command}, {name}, seed {seed}: {error}")
                    continue
                shortened += rows < len(clean)
    print(
        f"{title}: {len(sets)} sets, {runs} tables, {refused} refused ({refused / runs:.1%}), {shortened} lost a row"
    )


if __name__ == "__main__":
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 4
    study("Developed on", DEVELOPED_ON, count)
    study("Held back", HELD_BACK, count)
