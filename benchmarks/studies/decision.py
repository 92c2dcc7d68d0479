"""The decision's figures in docs/methods.md: ``python -m benchmarks.studies.decision STUDY [ARGUMENTS]``.

STUDY is one of the functions in ``STUDIES``. A simulated study is scored on true genetic values, and takes the first
seed and the number of trials. Seeds from 5000 up played no part in choosing the method. ``wheat`` takes the folder of
public tables.
"""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import cho_factor, cho_solve
from scipy.optimize import minimize
from sklearn.preprocessing import scale

import hsinet
from benchmarks.covariances import field_trial
from benchmarks.studies.covariances import FAMILY_SHARE, FIELDS, TRAITS
from hsinet.breeding.from_table import build_trial
from hsinet.breeding.terms import Terms
from hsinet.formats.tables import read_table
from hsinet.selection.index import share_to_count

QUICK = ["split.repeats=1", "comparators=[]", "library=[tt_pls]", "model.max_components=6"]


class TrialDesign(NamedTuple):
    """The size of a simulated trial, and its genetic variance."""

    families: int
    unassayed: int  # families without lab values
    blocks: int
    trees: int  # in each plot
    family_share: float  # of the phenotypic variance


LINES = TrialDesign(families=60, unassayed=20, blocks=4, trees=1, family_share=0.3)
HALF_SIBS = TrialDesign(families=36, unassayed=12, blocks=2, trees=4, family_share=0.125)
DESIGNS = {"60 lines × 4 plots": LINES, "36 half-sib families × 8 trees": HALF_SIBS}


def simulate(seed, design, sees=None):
    """Simulate a trial with a heritable trait ``y`` and a trait ``noise`` that has no genetic variance.

    Args:
        sees: What the spectra depend on: all of y (``tree``), only its environmental part (``plot``), or that part and
            genes that do not affect y (``other genes``). With None there are no spectra.

    Returns:
        The table, the families' true effects on y, and the trees' true breeding values.
    """
    families, unassayed, blocks, trees, share = design
    rng = np.random.default_rng(seed)
    plot = np.arange(families * blocks * trees) // trees
    family, block = np.divmod(plot, blocks)
    effects, other_genes = rng.normal(0, share**0.5, (2, families))
    mendelian = rng.normal(0, (3 * share) ** 0.5, len(plot)) * (trees > 1)
    residual_variance = 0.95 - share - 3 * share * (trees > 1)
    environment = rng.normal(0, 0.05**0.5, families * blocks)[plot] + rng.normal(
        0, residual_variance**0.5, len(plot)
    )
    y = effects[family] + mendelian + environment
    table = pd.DataFrame(
        {
            "id": np.arange(len(y)).astype(str),
            "family": [f"F{number}" for number in family],
            "block": block,
            "y": np.where(family < families - unassayed, 20 + y + rng.normal(0, 0.5, blocks)[block], np.nan),
            "noise": np.where(family < families - unassayed, rng.normal(20, 1, len(y)), np.nan),
        }
    )
    if sees:
        seen = {"tree": y, "plot": environment, "other genes": environment + other_genes[family]}[sees]
        amounts = np.column_stack([seen + rng.normal(0, 0.4, len(y)), rng.normal(size=(len(y), 3))])
        nm = np.arange(1000, 1300, 10)
        peaks = np.exp(-0.5 * ((nm - np.c_[[1150, 1040, 1110, 1240]]) / 40) ** 2)
        spectra = 0.5 + 0.02 * amounts @ peaks + rng.normal(0, 0.002, (len(y), len(nm)))
        table = table.join(pd.DataFrame(spectra, columns=nm.astype(str)))
    truth = pd.Series(effects, [f"F{number}" for number in range(families)])
    return table, truth, pd.Series(effects[family] + mendelian, table.id)


def score_selection(result, truth):
    """Score one result of ``select`` against the true genetic values of y.

    ``gain`` is the true gain over all simulated candidates, and ``realised`` that over the ranked ones. ``expected`` is
    the stated gain. The other two say whether the stated intervals held the true gain and the true values.
    """
    ranking = result.ranking[result.ranking["rank"].notna()]
    if ranking.empty:
        return {"gain": 0.0, "realised": 0.0, "expected": 0.0}
    values = truth[ranking.iloc[:, 0]].to_numpy()
    gain = result.gain.iloc[0]
    realised = values[ranking.selected].mean() - values.mean()
    centred = values - values[ranking.assayed].mean() + gain["mean"]
    return {
        "gain": values[ranking.selected].mean() - truth.mean(),
        "realised": realised,
        "expected": gain.gain,
        "gain covered": gain.gain_lower <= realised <= gain.gain_upper,
        "values covered": ((ranking.y_lower <= centred) & (centred <= ranking.y_upper)).mean(),
    }


def summarise_forecasts(scores):
    """Over many trials' scores: the expected gain over the realised one, and the coverage of the intervals."""
    means = pd.DataFrame(scores).astype(float).mean()
    return {
        "expected / realised": means.expected / means.realised,
        **means[["gain covered", "values covered"]],
    }


def gain_ratio(scores, reference):
    """The mean gain in ``scores`` over that in ``reference`` (the same trials), with its standard error."""
    gains, others = (np.array([score["gain"] for score in side]) for side in (scores, reference))
    ratio = gains.mean() / others.mean()
    return {
        "gain / reference": ratio,
        "error": (gains - ratio * others).std() / others.mean() / len(gains) ** 0.5,
    }


def index(first=5000, trials=150):
    """The true gain in y when a trait without heritability joins the index, over the gain from y alone."""
    rows = {}
    for name, design in DESIGNS.items():
        goals = {"y alone": (["y"], []), "with noise": (["y", "noise"], [])}
        goals["with noise, the paper's scaling"] = ["y", "noise"], ["index_sd=blups"]
        scores = {goal: [] for goal in goals}
        for seed in range(int(first), int(first) + int(trials)):
            table, truth, _ = simulate(seed, design._replace(unassayed=0))
            for goal, (traits, overrides) in goals.items():
                scores[goal].append(
                    score_selection(
                        hsinet.select(table, traits, "family", "block", overrides=overrides), truth
                    )
                )
        for goal, found in scores.items():
            rows[name, goal] = gain_ratio(found, scores["y alone"]) | summarise_forecasts(found)
    return pd.DataFrame(rows).T


def individuals(first=5000, trials=150):
    """How well the stated gain and intervals hold when 20 of 960 trees are kept, at most two from a family."""
    scores = []
    overrides = ["unit=individuals", "keep=20", "max_per_family=2"]
    for seed in range(int(first), int(first) + int(trials)):
        table, _, truth = simulate(
            seed, TrialDesign(families=60, unassayed=0, blocks=4, trees=4, family_share=0.1)
        )
        half_sibs = hsinet.select(table, "y", "family", "block", overrides=overrides)
        scores.append(score_selection(half_sibs, truth))
    return pd.DataFrame([summarise_forecasts(scores)])


def spectra(first=5000, trials=60):
    """The true gain with spectra over that from lab values alone, and how often ``spectra_help`` is true."""
    rows = {}
    for name, design in DESIGNS.items():
        keep = f"keep={design.families // 5}"
        seeds = range(int(first), int(first) + int(trials))
        labs = [simulate(seed, design) for seed in seeds]
        lab = [
            score_selection(hsinet.select(table, "y", "family", "block", overrides=[keep]), truth)
            for table, truth, _ in labs
        ]
        for sees in ("tree", "plot", "other genes"):
            scores = []
            credited = []
            for seed in seeds:
                table, truth, _ = simulate(seed, design, sees)
                result = hsinet.select(table, "y", "family", "block", overrides=[keep, *QUICK])
                scores.append(score_selection(result, truth))
                credited.append(result.metrics["spectra_help"])
            rows[name, sees] = (
                {"credited": np.mean(credited)} | gain_ratio(scores, lab) | summarise_forecasts(scores)
            )
    return pd.DataFrame(rows).T


def score_against_known(result, known):
    """The gain in the first trait of the families that ``select`` kept, and the best possible gain.

    Both are measured on ``known`` (families,): BLUPs computed with the true variances. These have the same expectation
    as the true values, with much less sampling noise.
    """
    known = pd.Series(known - known.mean(), result.lab.trial.families)
    kept = result.ranking.group[result.ranking.selected]
    return {
        "gain": known[kept].mean() if len(kept) else 0,
        "best": known.nlargest(share_to_count(len(known), 0.2)).mean(),
        "expected": result.gain.gain[0],
    }


def summarise_against_known(scores):
    """Over many trials: the gain as a share of the best possible one, and the expected gain over the realised."""
    means = pd.DataFrame(scores).mean()
    best = [{"gain": score["best"]} for score in scores]
    return gain_ratio(scores, best) | {"expected / realised": means.expected / means.gain}


def field(first=5000, trials=30):
    """The gain among 100 lines in two replicates of a 20 × 10 field, as a share of that with the true variances."""
    scores = {}
    for name, (trend, lines, correlations) in FIELDS.items():
        variances = {"line": 1, "row": lines, "col": lines, "field": trend, "residual": 1}
        given = {term: np.array([[variance]]) for term, variance in variances.items()} | {"rho": correlations}
        for seed in range(int(first), int(first) + int(trials)):
            table = field_trial(np.random.default_rng(seed), 20, 10, 2, trend, lines, correlations)[0]
            trial = build_trial(
                read_table(table), ["y"], Terms.from_flags("line", "rep", row="row", column="col")
            )
            known = trial.fit_jointly(given=given).blup[0]
            for way, flags in {"default": {}, "blocks alone": {"ignore": "row"}}.items():
                result = hsinet.select(table, "y", "line", "rep", **flags)
                scores.setdefault((name, way), []).append(score_against_known(result, known))
    return pd.DataFrame({case: summarise_against_known(found) for case, found in scores.items()}).T


def traits(first=5000, trials=60):
    """The gain in one trait when other traits only help to predict it, as a share of that with the true variances."""
    scores = {}
    for name, (families, trees, assayed, count, genetic, residual) in TRAITS.items():
        given = {
            "family": FAMILY_SHARE * (genetic + (1 - genetic) * np.eye(count)),
            "residual": (1 - FAMILY_SHARE) * (residual + (1 - residual) * np.eye(count)),
        }
        for seed in range(int(first), int(first) + int(trials)):
            table = simulate_correlated_traits(seed, families, trees, given)
            table["y0"] = table.y0.where(table.index % trees < assayed * trees)
            names = list(table.columns[:count])
            joint = hsinet.select(table, names, "family", "block", weight=dict.fromkeys(names[1:], 0))
            known = joint.lab.trial.fit_jointly(given=given).blup[0]
            ways = {"default": joint, "that trait alone": hsinet.select(table, "y0", "family", "block")}
            for way, result in ways.items():
                scores.setdefault((name, way), []).append(score_against_known(result, known))
    return pd.DataFrame({case: summarise_against_known(found) for case, found in scores.items()}).T


def simulate_correlated_traits(seed, families, trees, covariances):
    """Simulate half-sib families in two blocks, with traits y0, y1, ... of ``family`` and ``residual`` covariances."""
    rng = np.random.default_rng(seed)
    zero = np.zeros(len(covariances["family"]))
    family, tree = np.divmod(np.arange(families * trees), trees)
    values = rng.multivariate_normal(zero, covariances["family"], families)[family]
    values += rng.multivariate_normal(zero, covariances["residual"], len(family))
    return pd.DataFrame(values).add_prefix("y").assign(family=family, block=tree % 2)


def no_genetics(first=5000, trials=40):
    """The heritability and the gain that ``select`` states for a trait without genetic variance (24 × 8 trees)."""
    stated = {}
    for name, others, residual in [
        ("alone", 0, 0),
        ("beside 2", 2, 0),
        ("beside 2 that share its trees", 2, 0.6),
    ]:
        covariances = {
            "family": np.diag([0] + [0.2] * others),
            "residual": residual + (1 - residual) * np.eye(1 + others),
        }
        rows = []
        for seed in range(int(first), int(first) + int(trials)):
            table = simulate_correlated_traits(seed, 24, 8, covariances)
            result = hsinet.select(table, list(table.columns[:-2]), "family", "block")
            h2, gain = result.components.h2[0], result.gain.iloc[0]
            covered = gain.gain_lower <= 0 <= gain.gain_upper
            rows.append({"h2": h2, "h2 is 0": h2 == 0, "gain": gain.gain, "gain covered": covered})
        stated[name] = pd.DataFrame(rows).mean()
    return pd.DataFrame(stated).T


def kernel_blup(kernels, y):
    """Every line's BLUP by REML, with a random term for each of the ``kernels``. ``y`` is NaN for hidden lines."""
    known = ~np.isnan(y)
    among = np.stack([kernel[np.ix_(known, known)] for kernel in kernels])
    right = np.column_stack([np.ones(known.sum()), y[known]])

    def solve(log_ratios):
        """The REML deviance at these log ratios of kernel to residual variance, and V⁻¹(y − mean)."""
        factor = cho_factor(np.tensordot(np.exp(log_ratios), among, 1) + np.eye(known.sum()))
        of_ones, of_y = cho_solve(factor, right).T
        weighted = of_y - of_ones * of_y.sum() / of_ones.sum()
        log_dets = 2 * np.log(factor[0].diagonal()).sum() + np.log(of_ones.sum())
        return (known.sum() - 1) * np.log(y[known] @ weighted) + log_dets, weighted

    bounds = [(-8, 5)] * len(kernels)
    best = minimize(lambda point: solve(point)[0], np.zeros(len(kernels)), bounds=bounds, tol=1e-6).x
    return np.tensordot(np.exp(best), kernels, 1)[:, known] @ solve(best)[1]


def wheat(tables):
    """Hidden lines' correlations with their yields in the three environments that were not scanned.

    The ranking learns from that environment's yields, or else from those of the scanned one. Each of the authors'
    four folds is hidden in turn, and the correlations are means over the folds.
    """
    folder = Path(tables) / "wheat_cimmyt_htp"
    table = pd.read_csv(folder / "data.csv.gz", dtype={"id": str})
    markers = pd.read_csv(folder / "markers.csv.gz", dtype={"id": str})
    calls = markers.set_index("id").loc[table.id].to_numpy()
    bands = table.columns[table.columns.str.fullmatch(r"[\d.]+")]
    genomic, spectral = (scale(part) @ scale(part).T / part.shape[1] for part in (calls, table[bands]))
    others = ["yield_e2", "yield_e3", "yield_e4"]
    rows = []
    for trait in ["yield_e1", *others]:
        for fold in table.fold.unique():
            hidden = (table.fold == fold).to_numpy()
            y = table[trait].mask(hidden)
            given = pd.concat([table.id, y, table[bands]], axis=1)
            overrides = ["comparators=[]"]
            ranking = hsinet.select(given, trait, "id", markers=markers, overrides=overrides).ranking
            predicted = {
                "ranking": ranking.set_index("group")[trait][table.id].to_numpy(),
                "GBLUP": kernel_blup([genomic], y.to_numpy()),
                "HBLUP": kernel_blup([spectral], y.to_numpy()),
                "both": kernel_blup([genomic, spectral], y.to_numpy()),
            }
            for scored_on in others if trait == "yield_e1" else [trait]:
                observed = table[scored_on][hidden]
                scores = {
                    name: np.corrcoef(values[hidden], observed)[0, 1] for name, values in predicted.items()
                }
                rows.append(
                    {"learnt from": "e1" if trait == "yield_e1" else "itself", "scored on": scored_on}
                    | scores
                )
    means = pd.DataFrame(rows).groupby(["learnt from", "scored on"]).mean()
    overall = (
        means.groupby("learnt from")
        .mean()
        .assign(**{"scored on": "mean"})
        .set_index("scored on", append=True)
    )
    return pd.concat([means, overall]).sort_index()


STUDIES = {
    study.__name__: study for study in (index, individuals, spectra, field, traits, no_genetics, wheat)
}

if __name__ == "__main__":
    print(STUDIES[sys.argv[1]](*sys.argv[2:]).round(3).to_string())
