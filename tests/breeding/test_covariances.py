"""Several traits, fields, residuals by site and diallels: against other programs, and against dense matrices."""

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, sparse, stats

import hsinet
from benchmarks.covariances import REFERENCES, field_trial, reference_case
from hsinet.breeding import joint
from hsinet.breeding.covariances import Field
from hsinet.breeding.from_table import build_trial
from hsinet.breeding.model_choice import _lacks_trend
from hsinet.breeding.terms import Terms
from hsinet.data.columns import encode_binary_traits
from hsinet.errors import InputError
from hsinet.formats.tables import read_table
from hsinet.simulation.trial import simulate_trial
from tests.breeding.test_mixed_model import Dense, dummies, same, trees


@pytest.mark.parametrize("name", REFERENCES)
def test_real_trials_agree_with_other_programs(name, shared):
    reference, table, flags = reference_case(name, shared)
    result = hsinet.blup(table, **flags)
    assert result.components.reml_deviance[0] == pytest.approx(reference["deviance"], abs=2e-4)

    expected = reference.get("blup") or reference["breeding_value"]
    effects = result.blups.rename(columns={"group": "id", "blup": "breeding_value"})
    effects = effects if "blup" in reference else result.individuals
    for trait, found in effects.groupby("target"):
        values = pd.Series(expected.get(trait, expected))
        found = found.set_index("id").breeding_value[values.index]
        assert found.to_numpy() == pytest.approx(values.to_numpy(), abs=5e-4 * values.std() + 1e-9)

    if "covariances" in reference:
        upper = np.triu_indices(len(reference["traits"]))
        for term, found in result.covariances.groupby("term"):
            for column in ("covariance", "correlation", "standard_error"):
                matrix = np.array(reference[column + "s"][term])
                assert found[column].to_numpy() == pytest.approx(matrix[upper], rel=2e-3)
        return
    variances = result.variances.set_index("term")
    errors = pd.Series(reference["standard_errors"], dtype=float)
    assert variances.variance.to_dict() == pytest.approx(reference["variances"], abs=1e-3 * errors.max())
    assert variances.standard_error.to_dict() == pytest.approx(
        errors[variances.index].to_dict(), rel=2e-3, nan_ok=True
    )
    if "correlations" in reference:
        found = result.field_correlations
        assert found.correlation.tolist() == pytest.approx(list(reference["correlations"].values()), abs=1e-4)
        assert found.standard_error.tolist() == pytest.approx(
            errors[["rho_row", "rho_col"]].tolist(), rel=2e-3
        )
    if "cross_value" in reference:
        crosses = hsinet.blup(table, **flags | {"overrides": []}).blups
        pairs = crosses.group.str.split(":").map(sorted).str.join(":")
        assert dict(zip(pairs, crosses.blup, strict=True)) == pytest.approx(
            reference["cross_value"], abs=1e-3
        )
        assert dict(zip(pairs, crosses.sca, strict=True)) == pytest.approx(reference["sca"], abs=1e-3)


def progeny(seed, count=90, traits=3):
    """Trees on two fields with gaps, of which later ones descend from earlier ones. Values are missing at random."""
    table, related = trees(seed, count + 80)
    rng = np.random.default_rng(seed)
    table = table.assign(site=table.site % 2, row=table.row**1.2, col=rng.integers(5, size=len(table)))
    values = table.y.fillna(0).to_numpy()[:, None] + rng.normal(
        size=(len(table), traits)
    ) * 10.0 ** np.arange(traits)
    values[rng.random(values.shape) < 0.25] = np.nan
    return table.drop(columns="y"), related, values


def covariance(rng, rank=3):
    root = rng.normal(size=(3, rank)) * 10.0 ** np.arange(3)[:, None]
    return root @ root.T


class DenseTraits:
    """``y ~ N(Xb, V)`` for values (records, traits), on those that are known. The trait changes fastest."""

    def __init__(self, values, x, total):
        self.known = ~np.isnan(values.ravel())
        self.y, x = values.ravel()[self.known], x[self.known]
        x = x[:, x.any(0)]
        inverse = np.linalg.inv(total := total[np.ix_(self.known, self.known)])
        normal = x.T @ inverse @ x
        self.projection = inverse - inverse @ x @ np.linalg.solve(normal, x.T @ inverse)
        self.deviance = (
            np.linalg.slogdet(total)[1] + np.linalg.slogdet(normal)[1] + self.y @ self.projection @ self.y
        )
        self.deviance += (len(self.y) - x.shape[1]) * np.log(2 * np.pi)

    def check(self, found, with_values, own):
        """``with_values`` is the effects' covariance with the values, and ``own`` theirs (units, traits, traits)."""
        with_values = with_values[:, self.known].reshape(*own.shape[:2], -1)
        scale = np.sqrt(own.mean(0).diagonal())
        assert found.value.T / scale == pytest.approx(
            with_values @ self.projection @ self.y / scale, abs=2e-4
        )
        error = own - with_values @ self.projection @ with_values.mT
        scales = np.outer(scale, scale)
        assert found.error_covariance / scales == pytest.approx(error / scales, abs=2e-4)


def test_traits_with_a_pedigree_a_field_and_a_singular_covariance_at_given_values(monkeypatch):
    monkeypatch.setattr(joint, "_VARIANCE_FLOOR", 1e-8)  # which the dense matrices lack
    table, related, values = progeny(0)
    rng = np.random.default_rng(0)
    terms = Terms.from_flags(
        "family", site="site", sire="sire", row="row", column="col", rows_and_columns=False
    )
    trial = build_trial(read_table(table), [], terms)
    given = {"additive": covariance(rng, 2), "family:site": covariance(rng), "field": covariance(rng)}
    residual = covariance(rng) + np.diag([1, 1e2, 1e4])
    fit = trial.fit_jointly(values, given=given | {"residual": residual, "rho": [0.8, 0.4]})

    step = np.median(np.concatenate([np.diff(np.unique(rows)) for _, rows in table.groupby("site").row]))
    apart = (np.abs(np.subtract.outer(*[place.to_numpy()] * 2)) for place in (table.row / step, table.col))
    field = same(table, "site") * 0.8 ** next(apart) * 0.4 ** next(apart)
    kernels = related.loc[table.id, table.id], same(table, "family", "site"), field, np.eye(len(table))
    total = sum(map(np.kron, kernels, [*given.values(), residual]))
    dense = DenseTraits(values, np.kron(dummies(table, "site"), np.eye(3)), total)
    assert trial.model.layout.plan.stages and fit.deviance[0] == pytest.approx(dense.deviance, abs=5e-3)
    names = trial.model.individuals
    own = np.diag(related.loc[names, names])[:, None, None] * given["additive"]
    dense.check(fit.individuals(1), np.kron(related.loc[names, table.id], given["additive"]), own)


def test_half_sibs_and_a_trait_with_one_value_a_family_at_given_values():
    table, _, values = progeny(1, 20, 2)
    rng = np.random.default_rng(1)
    trial = build_trial(read_table(table), [], Terms.from_flags("family", "block", plots=False))
    count, family = len(trial.families), trial.design.family
    per_group = rng.normal(0, 100, (count, 1))
    genetic = covariance(rng)
    residual = 3 * genetic + covariance(rng)
    fit = trial.fit_jointly(values, per_group, given={"family": genetic, "residual": residual})

    both = np.full((len(table) + count, 3), np.nan)
    both[: len(table), :2] = values
    both[len(table) :, 2:] = per_group
    member = np.eye(count)[np.r_[family, range(count)]]
    places = linalg.block_diag(dummies(table, "block"), np.ones((count, 1)))
    total = np.kron(member @ member.T, genetic) + np.kron(np.eye(len(both)), residual)
    dense = DenseTraits(both, np.kron(places, np.eye(3)), total)
    dense.check(fit.merit, np.kron(member.T, genetic), np.tile(genetic, (count, 1, 1)))
    sibs = member[: len(table)] @ member.T + 3 * np.eye(len(table), len(both))
    dense.check(fit.individuals(4), np.kron(sibs, genetic), np.tile(4 * genetic, (len(table), 1, 1)))


@pytest.mark.parametrize("replicated", [False, True], ids=["rotated", "by site"])
def test_the_joint_search_ends_where_the_dense_likelihood_is_least(replicated):
    rng = np.random.default_rng(2)
    calls = rng.integers(3, size=(50, 60))
    line = np.tile(np.arange(50), 1 + replicated)
    table = pd.DataFrame(
        {"line": [f"L{number}" for number in line], "site": np.arange(len(line)) * 2 // len(line)}
    )
    values = calls[line] @ rng.normal(0, 0.15, (60, 2)) + rng.normal(size=(len(line), 2)) @ [[1, 0.5], [0, 1]]
    values[rng.random(values.shape) < 0.15] = np.nan
    flags = {"site": "site"} if replicated else {"fixed": "site"}
    settings = ["traits=joint", "shrinkage=0", *["residual=by_site"] * replicated]
    markers = pd.DataFrame(calls, table.line[:50])
    result = hsinet.blup(
        table.assign(a=values[:, 0], b=values[:, 1]),
        ["a", "b"],
        "line",
        markers=markers,
        overrides=settings,
        **flags,
    )

    scaled = stats.zscore(calls, ddof=1)[line]
    residuals = dummies(table, "site").T if replicated else np.ones((1, len(line)))
    kernels = [scaled @ scaled.T / 60, *map(np.diag, residuals)]

    def deviance(matrices):
        total = sum(map(np.kron, kernels, matrices))
        return DenseTraits(values, np.kron(dummies(table, "site"), np.eye(2)), total).deviance

    found = result.covariances.covariance.to_numpy().reshape(-1, 3)[:, [[0, 1], [1, 2]]]
    assert result.components.reml_deviance[0] == pytest.approx(deviance(found), abs=2e-3)
    roots = np.linalg.cholesky(found + 1e-9 * np.eye(2))
    for change in rng.normal(0, 0.004, (15, *roots.shape)):
        assert (
            min(deviance(near @ near.mT) for near in (roots + change, roots - change))
            > deviance(found) - 1e-4
        )


def test_the_estimation_error_is_the_spread_of_the_effects_over_the_errors_of_the_covariances():
    table, _, values = progeny(3, 300, 2)
    values += np.random.default_rng(3).normal(0, [1, 5], (20, 2))[pd.factorize(table.family)[0]]
    trial = build_trial(read_table(table), [], Terms.from_flags("family", "block", plots=False))
    fit = trial.fit_jointly(values, shrinkage=0)
    search = fit._search
    eigenvalues, vectors = np.linalg.eigh(search.sampling_covariance)
    changes = []
    for direction in (vectors * np.sqrt(eigenvalues)).T:
        moved = search.covariances._replace(
            matrices=search.covariances.matrices + 1e-3 * search.as_matrices(direction)
        )
        changes.append((trial.fit_jointly(values, given=moved.scaled(fit._unit)).blup - fit.blup) / 1e-3)
    assert fit.merit.estimation_error == pytest.approx(
        np.einsum("kaf,kbf->fab", changes, changes), rel=0.02, abs=1e-4
    )


def test_shrinkage_keeps_many_traits_of_few_families_as_good_as_separate_fits():
    rng = np.random.default_rng(0)
    family = np.arange(24 * 8) % 24
    trial = build_trial(read_table(pd.DataFrame({"family": family})), [], Terms.from_flags("family"))
    errors = np.zeros(3)
    for _ in range(4):
        truth = rng.normal(0, 0.35, (24, 6))
        values = truth[family] + rng.normal(size=(len(family), 6))
        fits = trial.fit(values), trial.fit_jointly(values), trial.fit_jointly(values, shrinkage=0)
        errors += [((fit.blup - truth.T) ** 2).mean() for fit in fits]
    assert errors[1] < 1.02 * errors[0] < errors[2]


@pytest.fixture(scope="module")
def with_noise_trait():
    """40 families on two sites. 'noise' shares its residual with 'height', and has no genetic variance."""
    rng = np.random.default_rng(2)
    family, site = np.indices((40, 2, 4))[:2].reshape(2, -1)
    residual = rng.normal(size=len(family))
    height = rng.normal(0, 0.6, 40)[family] + residual
    noise = pd.Series(residual + rng.normal(size=len(family)))
    noise -= 0.3 * noise.groupby(family).transform("mean")  # so that its own estimate is exactly zero
    return pd.DataFrame({"family": family, "site": site, "height": height, "noise": noise})


@pytest.mark.usefixtures("without_pictures")
@pytest.mark.parametrize("design", ["families", "sites", "crosses"])
def test_a_joint_fit_reports_no_genetic_variance_that_only_the_prior_gives(with_noise_trait, design):
    table = with_noise_trait
    flags = {"group": "family", "site": "site" if design == "sites" else None}
    if design == "crosses":
        table = table.assign(mother=table.family // 5, father=10 + table.family % 5).drop(columns="family")
        flags = {"parent": ["mother", "father"]}
    alone = hsinet.blup(table, ["noise", "height"], **flags)
    together = hsinet.blup(table, ["noise", "height"], overrides=["traits=joint", "shrinkage=2"], **flags)

    assert together.effects.share[0] > 0.005 and together.components.h2[0] == 0
    assert together.components.reliability[0] == 0
    assert any("cannot be ranked on 'noise'" in sentence for sentence in together.answer())
    for name in ("blups", "variances", "individuals", "parents", "sites"):
        found, expected = (getattr(result, name).query("target == 'noise'") for result in (together, alone))
        pd.testing.assert_frame_equal(found, expected)
    assert any("no clear genetic variance" in note and "'noise'" in note for note in together.notes)
    [section] = [section for section in together.page().sections if section.heading == "Between traits"]
    assert section.parts[-1]["genetic correlation"].isna().all()


def test_select_reports_no_such_variance_either_and_ranks_by_the_joint_fit(with_noise_trait):
    result = hsinet.select(with_noise_trait, ["height", "noise"], "family")
    blups = result.blups.pivot(index="group", columns="target", values="blup").loc[result.lab.trial.families]
    assert not blups.noise.any() and blups.height.to_numpy() == pytest.approx(result.lab.effects.blup[0])
    assert result.variances.query("target == 'noise'").variance.iloc[0] == 0
    assert result.lab.effects.blup[1].any()


def test_a_scarce_trait_keeps_its_joint_values_where_another_trait_shows_its_genetics():
    rng = np.random.default_rng(2)
    family = np.arange(60 * 8) % 60
    truth = rng.normal(0, 0.6, 60)
    values = truth[family, None] + rng.normal(size=(len(family), 2))
    values[100:, 1] = np.nan
    table = pd.DataFrame({"family": family, "cheap": values[:, 0], "costly": values[:, 1]})
    result = hsinet.blup(table, ["cheap", "costly"], "family", overrides=["traits=joint", "shrinkage=2"])
    assert result.components.p[1] > 0.05 and result.separate.share[1] < result.components.h2[1] / 4
    assert result.blups.blup.to_numpy() == pytest.approx(result.effects.blup.ravel())


def test_a_constant_trait_and_a_copy_of_a_trait_do_not_stop_a_joint_fit():
    table = trees(1)[0]
    table = table.assign(copy=3 * table.y, flat=7.0)
    result = hsinet.blup(
        table, ["y", "copy", "flat"], "family", "block", ignore=["origin", "site"], overrides=["traits=joint"]
    )
    blups = result.blups.pivot(index="group", columns="target", values="blup")
    assert blups["copy"].to_numpy() == pytest.approx(3 * blups.y.to_numpy(), abs=0.01) and blups.y.std() > 0.1
    assert not blups.flat.any()


def test_too_many_traits_are_refused():
    table = trees(1)[0]
    trial = build_trial(read_table(table), [], Terms.from_flags("family"))
    with pytest.raises(InputError, match=r"25 traits on 260 records.*traits=separate"):
        trial.fit_jointly(np.zeros((260, 25)))


# Fields


def accuracy(result, truth):
    return result.blups.set_index("group").blup.corr(truth)


@pytest.fixture(scope="module")
def trend():
    table, truth = field_trial(np.random.default_rng(0), 16, 12, 2, field=25, correlations=(0.9, 0.9))
    return table, truth, hsinet.blup(table, "y", "line", "rep", row="row", column="col")


def test_a_trend_is_fitted_unasked_and_can_be_declined(trend):
    table, truth, asked = trend
    renamed = table.rename(columns={"col": "Range"})
    renamed = renamed.assign(
        Range=[f"C{column + 1:02}" for column in table.col], row=[chr(65 + row) for row in table.row]
    )
    unasked = hsinet.blup(renamed, "y", "line", "rep")
    assert unasked.blups.blup.to_numpy() == pytest.approx(asked.blups.blup.to_numpy(), abs=1e-6)
    assert any("--ignore row" in note for note in unasked.notes)
    declined = hsinet.blup(renamed, "y", "line", "rep", ignore="Range")
    assert declined.field.empty and accuracy(asked, truth) > accuracy(declined, truth) + 0.05
    assert "The field" in [section.heading for section in asked.page().sections]


def test_a_field_without_a_trend_is_left_alone_and_does_not_raise_heritability():
    table = field_trial(np.random.default_rng(1), 16, 12, 2, field=0, lines=0)[0]
    unasked = hsinet.blup(table, "y", "line", "rep")
    asked = hsinet.blup(table, "y", "line", "rep", row="row", column="col")
    assert unasked.field.empty and asked.components.h2[0] == pytest.approx(unasked.components.h2[0], rel=0.1)


@pytest.mark.parametrize("variance", [0, 0.5])
def test_neighbours_show_a_large_trial_whether_a_trend_is_worth_a_fit(variance):
    table = field_trial(np.random.default_rng(1), 60, 50, 10, field=variance, lines=0)[0]
    table["block"] = table.row // 3 * 100 + table.col // 3
    trial = build_trial(read_table(table), ["y"], Terms.from_flags("line", "block"))
    positions = table[["row", "col"]].to_numpy(float)
    assert _lacks_trend(trial.fit(), np.zeros(len(table), int), positions) == (variance == 0)


def test_trees_keep_their_own_breeding_values_where_a_field_stands_in_for_the_residual():
    rng = np.random.default_rng(0)
    row, column = np.indices((10, 12)).reshape(2, -1)
    table = pd.DataFrame({"family": rng.permutation(120) % 15, "row": row, "col": column})
    table["y"] = rng.normal(0, 0.3, 15)[table.family] + rng.normal(size=120)
    trial = build_trial(read_table(table), ["y"], Terms.from_flags("family", row="row", column="col"))
    plain, with_field = (
        trial.fit_jointly(given={"family": 0.1, "rho": [1e-4, 1e-4]} | variances).individuals(4)
        for variances in ({"residual": 0.9}, {"residual": 0.05, "field": 0.85})
    )
    assert with_field.value == pytest.approx(plain.value, abs=1e-3)
    assert with_field.pev == pytest.approx(plain.pev, abs=1e-3)


def test_the_bootstrap_within_families_gets_no_field_unasked(trend):
    settings = ["heritability.interval=within_families", "heritability.draws=20"]
    assert hsinet.blup(trend[0], "y", "line", "rep", overrides=settings).field.empty


def test_rows_that_are_numbered_afresh_in_each_block_make_a_field_of_each():
    table = field_trial(np.random.default_rng(2), 12, 8, 2, field=4)[0]
    result = hsinet.blup(table.assign(row=table.row % 6), "y", "line", "rep", row="row", column="col")
    assert set(result.field.field) == {"0", "1"} and "rep:row" in set(result.variances.term)


@pytest.fixture(scope="module")
def four_fields():
    """Two years of two replicates, each with its own rows 0 to 3."""
    years = [
        field_trial(np.random.default_rng(year), 8, 5, 2, field=4)[0].assign(year=year) for year in (1, 2)
    ]
    table = pd.concat(years, ignore_index=True)
    return table.assign(row=table.row % 4)


@pytest.mark.parametrize("flags", [{"block": "rep", "fixed": "year"}, {"random": "year:rep"}])
def test_any_named_factor_may_tell_the_fields_apart(four_fields, flags):
    terms = Terms.from_flags("line", row="row", column="col", **flags)
    field = build_trial(read_table(four_fields), ["y"], terms).model.field
    assert field.site.tolist() == np.repeat(range(4), 20).tolist()


def test_positions_that_recur_across_an_unnamed_column_are_refused(four_fields):
    with pytest.raises(InputError, match=r"positions recur across 'rep'.*\nAdd --block rep"):
        hsinet.blup(four_fields[:40], "y", "line", row="row", column="col")


def test_a_trait_that_counts_rows_does_not_hide_the_rows_of_the_field(four_fields):
    table = four_fields.assign(kernel_rows=12)[["kernel_rows", *four_fields]]
    assert build_trial(read_table(table), ["y"], Terms.from_flags("line")).factors.named["row"] == ["row"]


def test_a_trend_in_few_values_does_not_take_the_ranking_away(shared):
    table = pd.read_csv(shared / "data/tables/bundleflower_nir/data.csv.gz").dropna(subset="ndf")
    table = table.drop_duplicates("plot")[["accession", "row", "col", "ndf"]]
    found, plain = (hsinet.blup(table, "ndf", "accession", ignore=ignore) for ignore in (None, "row"))
    pd.testing.assert_frame_equal(found.blups, plain.blups)
    assert found.blups.blup.any() and any("add --row row --column col" in note for note in found.notes)


def test_a_field_with_fewer_knots_than_plots_interpolates_between_them():
    positions = np.array([(row, column) for row in range(11) for column in range(8)], float)
    field = Field(np.zeros(88, int), positions, max_knots=30)
    [(rows, columns)] = field.knots
    plane = np.add.outer(2 * rows, -3 * columns).ravel()
    assert field.size <= 30 and field.incidence @ plane == pytest.approx(positions @ [2, -3])


def test_a_slope_and_a_random_factor_may_share_a_column():
    table = field_trial(np.random.default_rng(3), 12, 10, 2, field=0, lines=1)[0]
    flags = {"random": "row", "covariate": "row"}
    flat, sloping = (
        hsinet.blup(table.assign(y=table.y + slope * table.row), "y", "line", **flags) for slope in (0, 5)
    )
    assert sloping.variances.variance.tolist() == pytest.approx(flat.variances.variance.tolist(), rel=1e-3)


def test_sites_get_their_own_residuals_where_those_differ():
    rng = np.random.default_rng(4)
    table = pd.DataFrame([(line, site) for line in range(40) for site in "AAABBB"], columns=["line", "site"])
    noise = rng.normal(size=len(table))
    for scale, terms in [(1, ["residual"]), (3, ["residual:A", "residual:B"])]:
        y = rng.normal(size=40)[table.line] + noise * np.where(table.site == "A", 1, scale)
        assert hsinet.blup(table.assign(y=y), "y", "line", site="site").variances.term.tolist()[2:] == terms


@pytest.mark.parametrize("kind", ["failed", "constant", "all alive"])
def test_a_site_where_nothing_differs_does_not_decide_the_ranking(kind):
    rng = np.random.default_rng(4)
    table = pd.DataFrame(
        [(line, site) for line in range(40) for site in "AAABBBCCC"], columns=["line", "site"]
    )
    truth = pd.Series(rng.normal(size=40), map(str, range(40)))
    y = truth.to_numpy()[table.line] + rng.normal(size=len(table))
    at_c = {"failed": rng.normal(0, 0.1, len(y)), "constant": 0, "all alive": y + 3}[kind]
    y = np.where(table.site == "C", at_c, y)
    result = hsinet.blup(table.assign(y=y > 0 if kind == "all alive" else y), "y", "line", site="site")
    assert result.variances.term.iloc[-1] == "residual" and accuracy(result, truth) > 0.8


# Crosses, checks and yes-or-no traits


@pytest.fixture(scope="module")
def hybrids():
    """Three plots of each cross of 8 females and 4 males. Hybrids do not segregate."""
    rng = np.random.default_rng(5)
    female, male, rep = np.indices((8, 4, 3)).reshape(3, -1)
    value = rng.normal(size=8)[female] + rng.normal(size=4)[male] + rng.normal(0, 0.5, (8, 4))[female, male]
    table = pd.DataFrame({"female": female, "male": male, "rep": rep}).astype(str).radd(["F", "M", "R"])
    return table.assign(y=10 + value + rng.normal(0, 0.5, len(table)))


@pytest.mark.parametrize("sign", ["residual", "column", "headers"])
def test_plots_of_hybrids_under_group_and_sire_rank_both_parents(hybrids, sign):
    table = hybrids.assign(dam=hybrids.female, sire=hybrids.male)
    dam, sire = ("female", "male") if sign == "headers" else ("dam", "sire")
    if sign != "residual":
        table["y"] += np.random.default_rng(0).normal(0, 2, len(table))
    named = table.assign(hybrid=table.dam + "x" + table.sire) if sign == "column" else table
    found = hsinet.blup(named.filter([dam, sire, "hybrid", "rep", "y"]), "y", dam, "rep", sire=sire)
    expected = hsinet.blup(table, "y", block="rep", parent=["female", "male"])
    assert len(found.blups) == 12 and len(expected.blups) == 32
    pd.testing.assert_frame_equal(found.blups, expected.parents)
    trees = hsinet.blup(
        table[[dam, sire, "rep", "y"]].assign(tree=range(len(table))), "y", dam, "rep", sire=sire
    )
    assert len(trees.blups) == 8


def test_parents_that_are_numbered_in_each_column_are_kept_apart(hybrids):
    expected = hsinet.blup(hybrids, "y", block="rep", parent=["female", "male"]).parents.blup.tolist()
    table = hybrids.assign(
        female=hybrids.female.str[1:].astype(int) + 1, male=hybrids.male.str[1:].astype(int) + 1
    )
    with pytest.raises(InputError, match=r"are 'female 1' and 'male 1' one parent.*--numbering separate"):
        hsinet.blup(table, "y", block="rep", parent=["female", "male"])
    testers = table.rename(columns={"female": "line", "male": "tester"})
    for found in (
        hsinet.blup(table, "y", block="rep", parent=["female", "male"], numbering="separate"),
        hsinet.blup(testers, "y", "line", "rep", sire="tester"),
    ):
        assert found.parents.blup.tolist() == pytest.approx(expected, abs=1e-6)
    diallel = hsinet.blup(table[table.female <= 4], "y", block="rep", parent=["female", "male"])
    assert diallel.parents.group.tolist() == list("1234")
    assert "cross:rep" not in set(diallel.variances.term)  # reciprocal crosses share no plot


def test_checks_without_parents_need_no_group(hybrids):
    checks = pd.DataFrame(
        {"hybrid": list("ABABAB"), "rep": np.repeat(["R0", "R1", "R2"], 2), "y": [12, 11] * 3}
    )
    table = pd.concat([hybrids.assign(hybrid=hybrids.female + hybrids.male), checks.assign(type="check")])
    found, named = (
        hsinet.blup(table, "y", group, "rep", parent=["female", "male"], check="type=check").blups
        for group in (None, "hybrid")
    )
    assert found.group[found.check].tolist() == ["A", "B"]
    assert found.over_checks.tolist() == pytest.approx(named.over_checks.tolist(), abs=1e-6)


def test_related_parents_share_their_combining_ability(hybrids):
    pedigree = pd.DataFrame({"id": [f"F{number}" for number in range(9)], "dam": ["A", "B", "C"] * 3})
    result = hsinet.blup(hybrids, "y", block="rep", parent=["female", "male"], pedigree=pedigree)
    kinship = result.trial.model.kinship
    related = kinship.covariance_of(sparse.eye_array(len(kinship.names), format="csr"))
    both = sum(
        (hybrids[side].to_numpy()[:, None] == kinship.names).astype(float) for side in ("female", "male")
    )
    dense = Dense(
        hybrids.y, dummies(hybrids, "rep"), [both @ related @ both.T, same(hybrids, "female", "male")]
    )
    dense.check_variances(result.effects)
    gca = result.effects.variances[0, 0] * related
    dense.check_effects(result.effects, result.effects.parents, gca @ both.T, gca.diagonal())
    assert result.parents.set_index("group").blup["F8"] != 0


def test_crosses_in_a_pedigree_get_their_whole_value(hybrids):
    table = hybrids.assign(cross=hybrids.female + "x" + hybrids.male)
    pedigree = table[["cross", "female", "male"]].drop_duplicates().set_axis(["id", "dam", "sire"], axis=1)
    result = hsinet.blup(table[["cross", "rep", "y"]], "y", "cross", "rep", pedigree=pedigree, random="cross")
    means = table.groupby("cross").y.mean()[result.blups.group] - table.y.mean()
    assert result.blups.whole_value.to_numpy() - result.blups.whole_value.mean() == pytest.approx(
        means.to_numpy(), abs=0.35
    )
    assert result.answer()[0].startswith("Crosses differ")


def test_checks_keep_their_own_value_under_a_fixed_effect():
    rng = np.random.default_rng(6)
    table = pd.DataFrame({"entry": [f"N{number}" for number in range(40)] + ["A", "B"] * 4})
    table["block"] = np.r_[np.arange(40) % 4, np.arange(8) // 2]
    table["type"] = table.entry.where(table.index >= 40, "new")
    table["y"] = table.type.map({"new": 10, "A": 14, "B": 8}) + rng.normal(size=48) * np.where(
        table.index < 40, 1, 0.2
    )
    result = hsinet.blup(table, "y", "entry", "block", fixed="type", check={"type": ["A", "B"]})
    blups = result.blups.set_index("group")
    own = blups.whole_value[["A", "B"]] + result.components["mean"][0]
    assert own.tolist() == pytest.approx(table.groupby("entry").y.mean()[["A", "B"]].tolist())
    assert blups.check.sum() == 2 and blups.over_checks["A"] == pytest.approx((own["A"] - own["B"]) / 2)
    assert result.trial.candidates.sum() == 40


@pytest.mark.parametrize("words", [("alive", "dead"), ("Y", "N"), (True, False)])
def test_a_yes_or_no_trait_is_a_share(words):
    rng = np.random.default_rng(7)
    table = pd.DataFrame({"family": np.arange(200) % 20})
    lives = rng.random(200) < np.linspace(0.3, 1.3, 20)[table.family]
    result = hsinet.blup(table.assign(survival=np.where(lives, *words)), "survival", "family")
    expected = hsinet.blup(table.assign(survival=lives * 1.0), "survival", "family")
    pd.testing.assert_frame_equal(result.blups, expected.blups)
    drawn = result.page().sections[0].parts[1].data
    assert drawn["to"].max() + result.components["mean"][0] == pytest.approx(1)


def test_less_rust_means_the_resistant_families():
    table = pd.DataFrame({"family": np.arange(100) % 10})
    is_resistant = np.random.default_rng(8).random(100) < np.where(table.family < 2, 0.95, 0.2)
    table["rust"] = np.where(is_resistant, "resistant", "susceptible")
    for lower in (None, "rust"):
        ranking = hsinet.select(table, "rust", "family", lower=lower).ranking
        assert set(ranking.group[ranking.selected]) == {"0", "1"}


def test_the_words_of_a_yes_or_no_trait():
    cells = {"sound": ["Yes", "y", "NO", None], "rust": ["resistant", "susceptible"] * 2}
    table = read_table(pd.DataFrame(cells | {"survival": ["alive", "dead", "gone", "dead"]}))
    coded = encode_binary_traits(table, cells, lowered=cells)
    assert coded.numbers("sound") == pytest.approx([1, 1, 0, np.nan], nan_ok=True)
    assert coded.numbers("rust").tolist() == [0, 1, 0, 1]
    with pytest.raises(InputError, match="holds 'gone', which is neither 'alive' nor 'dead'"):
        encode_binary_traits(table, ["survival"])


@pytest.mark.usefixtures("without_pictures")
def test_the_report_counts_missing_values_in_the_words_of_the_columns(hybrids):
    table = hybrids.assign(variety=hybrids.female, y=hybrids.y.mask(hybrids.index < 3))
    result = hsinet.blup(
        table[["variety", "rep", "y"]], "y", "variety", "rep", overrides=["heritability.factor=1"]
    )
    texts = [part for section in result.page().sections for part in section.parts if isinstance(part, str)]
    assert "Of 96 plots, 3 have no 'y'." in texts and result.answer()[0].startswith("Varieties differ")
    assert not any("tree" in text for text in [*texts, *result.answer(), *result.notes])


@pytest.mark.parametrize(
    ("header", "factor"), [("Variety", 1), ("clone_id", 1), ("accession", 4), ("mother", 4)]
)
def test_the_rows_of_a_clone_or_a_line_are_no_half_sibs(hybrids, header, factor):
    table = hybrids[["female", "y"]].rename(columns={"female": header})
    found = hsinet.blup(table, "y", header).components.iloc[0]
    assert found.h2 == pytest.approx(factor * found.var_group / (found.var_group + found.var_residual))


def test_an_interval_may_reach_a_heritability_at_which_the_equations_are_singular():
    table = simulate_trial(families=30, trees=8, bands=20, tissues=(), unassayed=6, h2=(1, 1.5), seed=3).table
    table["sire"] = "S" + (table.index % 5).astype(str)
    found = hsinet.blup(table, "lignin", "family", "block", sire="sire").components.iloc[0]
    assert 0.5 < found.h2 < found.h2_upper == pytest.approx(1, abs=1e-3)
