"""The general REML against other programs' answers, and against the textbook formulae on dense matrices."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, optimize, sparse, stats

import hsinet
from hsinet.breeding.from_table import build_trial
from hsinet.breeding.terms import Terms
from hsinet.formats.tables import read_table

DESIGNS = [
    "alpha_lattice", "markers_wheat", "pedigree_douglas", "pedigree_globulus", "populations", "repeated_measures",
    "rows_and_columns", "sites", "sites_and_origins",
]  # fmt: skip


@pytest.mark.parametrize("name", DESIGNS)
def test_real_designs_agree_with_other_programs(name, shared):
    reference = json.loads((shared / f"reference/designs/{name}.json").read_text())
    file, words = shared / "data" / reference["data"], reference["flags"].split()
    flags = {"overrides": [words.pop()] if "=" in words[-1] else [], "block": [], "random": []}
    for flag, value in zip(words[::2], words[1::2], strict=True):
        value = file.parent / value if flag == "--markers" else value
        flags[flag[2:]] = [*flags[flag[2:]], value] if flag[2:] in flags else value
    flags["overrides"].append("residual=shared")
    result = hsinet.blup(file, ignore="row" if name == "sites" else None, **flags)
    scale = reference["variances"]["residual"]
    variances = dict(zip(result.variances.term, result.variances.variance, strict=True))
    assert variances == pytest.approx(reference["variances"], abs=1e-4 * scale)
    if "blup" in reference:
        effects, expected = result.blups.set_index("group").blup, reference["blup"]
    else:
        effects, expected = result.individuals.set_index("id").breeding_value, reference["breeding_value"]
    assert effects[list(expected)].to_dict() == pytest.approx(expected, abs=1e-4 * scale**0.5)
    if "deviance" in reference:
        assert result.components.reml_deviance[0] == pytest.approx(reference["deviance"], abs=1e-5)


def test_markers_predict_held_out_wheat_lines_as_rrblup_does(shared):
    folder, traits = shared / "data/trials/wheat599", [f"yield_e{place}" for place in range(1, 5)]
    table = read_table(folder / "data.csv.gz")
    trial = build_trial(table, traits, Terms("id", markers=folder / "markers.csv.gz"))
    fold = table.numbers("fold")[np.argsort(trial.design.family)]
    train, predicted = fold != np.unique(fold)[:, None], np.zeros((len(fold), 4))
    for kept, fit in zip(train, trial.fit_folds(train), strict=True):
        predicted[~kept] = (fit.blup.T + fit.mean)[~kept]
    found = stats.pearsonr(predicted[trial.design.family], trial.values).statistic
    assert found == pytest.approx([0.524, 0.465, 0.391, 0.452], abs=5e-4)


def trees(seed, count=260):
    """An unbalanced trial with missing plots, whose later trees descend from earlier ones, some by selfing."""
    rng = np.random.default_rng(seed)
    names = [f"P{number}" for number in range(14)] + [f"T{number}" for number in range(count)]
    dam = np.r_[rng.integers(10, size=count - 80), rng.integers(14, 20, 80)]
    sire = np.r_[rng.integers(-6, 14, count - 80), rng.integers(14, 24, 80)]
    related = np.eye(len(names))
    for tree, pair in enumerate(zip(dam, sire, strict=True), 14):  # the tabular method
        known = [parent for parent in pair if parent >= 0]
        related[tree, :tree] = related[:tree, tree] = related[known, :tree].sum(0) / 2
        related[tree, tree] = 1 + (related[pair] / 2 if len(known) == 2 else 0)
    site, block, row = rng.integers(3, size=count), rng.integers(2, size=count), rng.integers(12, size=count)
    table = pd.DataFrame(
        {"id": names[14:], "family": np.array(names)[dam], "site": site, "block": block, "row": row}
    )
    table = table.assign(sire=[names[parent] if parent >= 0 else None for parent in sire], origin=dam % 4)
    table = table.assign(crew=rng.integers(3, size=count), slope=rng.normal(50, 9, count))
    y = (
        (linalg.cholesky(related).T @ rng.normal(size=len(names)))[14:]
        + rng.normal(size=count)
        + 0.1 * table.slope
    )
    y += (
        rng.normal(size=(3, 2))[site, block]
        + rng.normal(0, 0.6, (20, 3))[dam, site]
        + rng.normal(0, 0.5, 12)[row]
    )
    y += rng.normal(size=4)[dam % 4]
    return table.assign(y=y.mask(rng.random(count) < 0.15)), pd.DataFrame(related, names, names)


def same(table, *columns):
    codes = table.groupby(list(columns)).ngroup().to_numpy()
    return (codes == codes[:, None]).astype(float)


class Dense:
    """``y ~ N(Xb, Σ variance · covariance)``, on the rows that have a value."""

    def __init__(self, y, x, covariances):
        self.known = y.notna().to_numpy()
        self.y, x = y.to_numpy()[self.known], np.asarray(x, float)[self.known]
        self.x = x[:, linalg.qr(x, pivoting=True, mode="r")[1][: np.linalg.matrix_rank(x)]]
        self.parts = np.array([*covariances, np.eye(len(y))])[:, self.known][:, :, self.known]

    def projection(self, variances):
        inverse = linalg.inv(total := np.tensordot(variances, self.parts, 1))
        normal = self.x.T @ inverse @ self.x
        projection = inverse - inverse @ self.x @ linalg.solve(normal, self.x.T @ inverse)
        return projection, np.linalg.slogdet(total)[1] + np.linalg.slogdet(normal)[1]

    def deviance(self, variances):
        projection, log_det = self.projection(variances)
        return log_det + self.y @ projection @ self.y + (len(self.y) - self.x.shape[1]) * np.log(2 * np.pi)

    def check_variances(self, fit):
        variances = fit.variances[0, fit.estimated[0]]
        projection = self.projection(variances)[0]
        assert fit.deviance[0] == pytest.approx(self.deviance(variances), abs=2e-3)
        working = self.parts @ projection @ self.y
        slope = np.einsum("kij,ij->k", self.parts, projection) - working @ projection @ self.y
        inside = variances > 0
        assert np.abs(slope[inside]).max() < 5e-3 and (slope[~inside] > 0).all()
        errors = np.sqrt(2 * linalg.inv(working[inside] @ projection @ working[inside].T).diagonal())
        assert fit.errors[0, fit.estimated[0]][inside] == pytest.approx(errors, rel=1e-3)

    def check_effects(self, fit, found, covariance, variance):
        """``covariance`` (effects, rows) is that of the true effects with the values."""
        projection = self.projection(fit.variances[0, fit.estimated[0]])[0]
        covariance = np.asarray(covariance)[:, self.known]
        assert found.value[0].ravel() == pytest.approx(covariance @ projection @ self.y, abs=1e-4)
        assert found.variance[0].ravel() == pytest.approx(variance, abs=1e-4)
        explained = ((covariance @ projection) * covariance).sum(1)
        assert found.pev[0].ravel() == pytest.approx(variance - explained, abs=1e-4)


def dummies(table, *columns):
    return pd.get_dummies(table.groupby(list(columns)).ngroup()).to_numpy(float)


def fitted(table, **terms):
    trial = build_trial(read_table(table), ["y"], Terms.from_flags("family", **terms))
    return trial, trial.fit()


EVERYTHING = {"site": "site", "block": "block", "fixed": "crew", "covariate": "slope", "random": "row"}


@pytest.mark.parametrize("seed", range(3))
def test_every_term_at_once_with_an_inbred_pedigree(seed):
    table, related = trees(seed)
    trial, fit = fitted(table, **EVERYTHING, sire="sire", population="origin")
    assert fit.terms == ("additive", "origin", "family:site", "row", "family:block", "residual")
    assert trial.model.layout.plan.stages
    x = np.column_stack([dummies(table, "site", "block"), dummies(table, "crew"), table.slope])
    others = [
        same(table, *columns.split()) for columns in ("origin", "family site", "row", "family site block")
    ]
    dense = Dense(table.y, x, [related.loc[table.id, table.id], *others])
    dense.check_variances(fit)

    additive, origin, local = fit.variances[0, :3]
    dams = trial.families
    own, variance = (
        additive * related.loc[dams, table.id].to_numpy() / 2,
        additive * np.diag(related.loc[dams, dams]) / 4,
    )
    dense.check_effects(fit, fit.groups, own, variance)
    merit = own + origin * (
        table.groupby("family").origin.first()[dams].to_numpy()[:, None] == table.origin.to_numpy()
    )
    dense.check_effects(fit, fit.merit, merit, variance + origin)
    at_sites = [
        merit + local * (dams[:, None] == table.family.where(table.site == site).to_numpy())
        for site in range(3)
    ]
    dense.check_effects(fit, fit.by_site, np.vstack(at_sites), np.tile(variance + origin + local, 3))
    assert fit.phenotypic_variance[0] == pytest.approx(fit.variances[0, [0, 2, 4, 5]].sum())
    assert fit.share[0] == pytest.approx(additive / fit.phenotypic_variance[0])


def test_breeding_values_and_relationships_from_a_shuffled_pedigree_file():
    table, related = trees(3)
    pedigree = table[["sire", "id", "family"]].fillna("0").set_axis(["Father", "Tree", "Mother"], axis=1)
    trial, fit = fitted(table[:-20], pedigree=pedigree.sample(frac=1, random_state=0))
    names = trial.model.individuals
    assert set(table.id) < set(names) and trial.model.group_is == "parent"
    assert trial.model.random[0].kinship.covariance_of(
        sparse.eye_array(len(names), format="csr")
    ) == pytest.approx(related.loc[names, names].to_numpy())
    grown = table.id[:-20]
    dense = Dense(table.y[:-20], np.ones((len(grown), 1)), [related.loc[grown, grown]])
    dense.check_variances(fit)
    additive = fit.variances[0, 0] * related
    dense.check_effects(
        fit, fit.individuals(1), additive.loc[names, grown], np.diag(additive.loc[names, names])
    )


@pytest.mark.parametrize("repeats", [1, 2])
def test_half_sibs_get_the_breeding_values_of_an_individual_tree_model(repeats):
    rng = np.random.default_rng(1)
    table = pd.DataFrame({"tree": [f"T{tree}" for tree in range(120)], "family": np.arange(120) % 15 + 1})
    table = table.assign(
        y=rng.normal(0, 0.35, 16)[table.family] + rng.normal(size=120), block=np.arange(120) % 4
    )
    table = pd.concat([table] * repeats, ignore_index=True)
    table["y"] = (table.y + rng.normal(0, 0.5, len(table))).mask(table.tree == "T7")
    _, fit = fitted(table, block="block", plots=False, subject="tree" if repeats > 1 else None)
    assert 0 < 4 * fit.share[0] < 1
    family, tree = same(table, "family"), same(table, "tree")
    dense = Dense(table.y, dummies(table, "block"), [family, tree][:repeats])
    dense.check_variances(fit)
    additive = fit.variances[0, 0] * (family + 3 * tree)[:120]
    dense.check_effects(fit, fit.individuals(4), additive, np.full(120, 4 * fit.variances[0, 0]))


@pytest.mark.parametrize(
    "terms", [{"block": "site", "plots": False}, {"site": "site"}], ids=["rotated", "sparse"]
)
def test_markers_with_replicates_and_lines_that_were_not_grown(terms):
    rng = np.random.default_rng(2)
    calls, line, site = rng.integers(3, size=(40, 25)), rng.integers(34, size=150), rng.integers(3, size=150)
    y = (
        calls[line] @ rng.normal(0, 0.3, 25)
        + site
        + rng.normal(size=(40, 3))[line, site]
        + rng.normal(size=150)
    )
    table = pd.DataFrame({"family": [f"L{number}" for number in line], "site": site, "y": y})
    _, fit = fitted(table, markers=pd.DataFrame(calls, [f"L{number}" for number in range(40)]), **terms)
    scaled = stats.zscore(calls, ddof=1)
    genomic = scaled @ scaled.T / 25
    parts = [genomic[np.ix_(line, line)], same(table, "family", "site")][: len(fit.terms) - 1]
    dense = Dense(table.y, dummies(table, "site"), parts)
    dense.check_variances(fit)
    additive = fit.variances[0, 0] * genomic
    dense.check_effects(fit, fit.individuals(1), additive[:, line], additive.diagonal())


def test_variances_at_zero_are_exact():
    table = pd.DataFrame(
        [(family, row) for family in "abcdef" for row in range(6)], columns=["family", "row"]
    )
    noise = np.random.default_rng(0).normal(size=(6, 6))
    noise = (noise - noise.mean(0) - noise.mean(1, keepdims=True) + noise.mean()).ravel()
    fit = fitted(table.assign(y=noise + 2 * table.row), random="row")[1]
    assert fit.variances[0, 0] == 0 and not fit.blup.any() and not fit.reliability.any()
    assert np.isnan(fit.errors[0, 0]) and fit.share_interval(0.95)[1] == [1]
    fit = fitted(table.assign(y=noise + np.repeat(range(6), 6)), random="row")[1]
    assert fit.variances[0] == pytest.approx([3.5 - noise @ noise / 180, 0, noise @ noise / 30], abs=1e-4)
    assert fit.variances[0, 1] == 0


def test_the_interval_ends_where_the_likelihood_has_fallen_enough():
    table = trees(4, 130)[0]
    fit = fitted(table, site="site", random="row")[1]
    parts = [same(table, "family"), same(table, "family", "site"), same(table, "row")]
    dense, upper = Dense(table.y, dummies(table, "site"), parts), fit.share_interval(0.95)[0][1, 0]

    def deviance(others):
        return dense.deviance([upper / (1 - upper) * (others[0] + others[2]), *others])

    least = optimize.minimize(deviance, [0.3, 0.3, 2], bounds=[(0, 9), (0, 9), (0.1, 9)]).fun
    assert least - fit.deviance[0] == pytest.approx(stats.chi2.ppf(0.95, 1), abs=0.01)


def test_a_batch_of_folds_equals_separate_fits_and_ignores_held_out_values():
    table = trees(5)[0]
    trial = fitted(table, **EVERYTHING, sire="sire")[0]
    train = np.arange(len(trial.families)) % 3 != np.arange(3)[:, None]
    for kept, refit in zip(train, trial.fit_folds(train), strict=True):
        hidden = table.assign(y=table.y.where(table.family.isin(trial.families[kept])))
        alone = fitted(hidden, **EVERYTHING, sire="sire")[1]
        assert refit.blup == pytest.approx(alone.blup, abs=1e-4) and refit.blup[0, ~kept].any()
        assert refit.mean == pytest.approx(alone.mean, abs=1e-4)


def test_adjusted_values_lose_the_design_and_keep_the_rest():
    table = trees(6)[0]
    fit = fitted(table, **EVERYTHING)[1]
    shifted = fitted(table.assign(y=table.y + 50 * table.site - 7 * table.crew + table.slope), **EVERYTHING)[
        1
    ]
    assert shifted.adjusted_values() - shifted.mean == pytest.approx(
        fit.adjusted_values() - fit.mean, abs=1e-3, nan_ok=True
    )
    assert np.nanvar(fit.adjusted_values()) == pytest.approx(fit.phenotypic_variance[0], rel=0.25)


def test_a_trial_is_gathered_and_ranked_without_scipy():
    """A saved model of select does so, and SciPy is slow to import."""
    code = (
        "import sys, pandas, hsinet.selection.index, hsinet.evaluation.held_out, hsinet.evaluation.study;"
        "from hsinet.breeding.from_table import Terms, build_trial;"
        "from hsinet.formats.tables import read_table;"
        "build_trial(read_table(pandas.DataFrame({'family': list('aabb')})), [], Terms.from_flags('family'));"
        "assert not {'scipy', 'torchmetrics', 'hydra'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
