"""Terms that nobody asked for, and that the data may call for: a field's trend, and a residual variance for each site.

Each is fitted, and kept for all traits if it clearly improves the likelihood of one.
"""

import shlex
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from hsinet.breeding.covariances import indicators
from hsinet.breeding.diagnostics import correlation
from hsinet.breeding.elimination import TooLarge
from hsinet.breeding.from_table import Note
from hsinet.breeding.joint import refuse_too_large
from hsinet.breeding.mixed_model import MixedModel, SeparateFit
from hsinet.breeding.model_terms import fields_of, with_field
from hsinet.breeding.trial import Trial
from hsinet.errors import InputError, some

MOST_RESIDUALS = 200  # sites with a variance of their own
_LEAST_FALL = 6.0  # of the deviance, by a field. Chance gives that in about one trial of twenty
_FEW_VALUES = 150
_MANY_NEIGHBOURS = 1_500  # pairs
_LEAST_CORRELATION = 0.035  # of neighbours' residuals
_P_OF_EQUAL_SITES = 0.01
_LEAST_GENETIC_KEPT = 0.3  # of its variance, by residuals for each site
_LEAST_FALL_BY_SCALES = (
    2.0  # of the deviance, where the sites differ in scale and not in their residuals alone
)


def with_field_if_better(
    trial: Trial, fit: SeparateFit, is_joint: bool, note: Note
) -> tuple[Trial, SeparateFit]:
    """The trial and its fit, with a trend along columns that are named like positions if that fits better."""
    factors = trial.factors
    columns = factors.of_flags("row", "column")
    if not columns:
        return trial, fit
    positions = np.column_stack(list(columns.values()))
    if trial.model.field:
        if lacking := np.count_nonzero(np.isnan(positions).any(1) & ~np.isnan(trial.records).all(1)):
            note(f"{lacking:,} rows have no position, so the field's trend is not taken out of their values.")
        return trial, fit
    is_grid = (pd.DataFrame(positions).nunique() > 1).all()
    fields = fields_of(factors, positions) if is_grid else None
    if fields is None or _lacks_trend(fit, fields[1], positions):
        return trial, fit
    other = trial.with_model(with_field(trial.model, factors, trial.terms))
    other_fit = _fit_within_limits(other, is_joint)
    if other_fit is None:
        note(f"No trend is fitted along {some(columns)}, since the model would be too large.")
        return trial, fit
    is_better = fit.deviance - other_fit.deviance > _LEAST_FALL + 2 * np.log(len(trial.traits))
    if not is_better.any() or not other_fit.estimable.all():
        return trial, fit
    if _hides_groups(trial, fit, other_fit)[is_better].all():
        flags = shlex.join(["--row", *factors.named["row"], "--column", *factors.named["column"]])
        note(
            f"The values are too few to tell a trend along {some(columns)} from the {trial.words.groups}. To fit "
            f"the trend all the same, add {flags}."
        )
        return trial, fit
    note(
        f"The field has a trend along {some(columns)} in {some(np.array(trial.traits, object)[is_better])}, which is "
        f"allowed for. To leave it out, add {shlex.join(['--ignore', next(iter(columns))])}."
    )
    return replace(other, factors=replace(factors, used=factors.used | set(columns))), other_fit


def _lacks_trend(fit: SeparateFit, field: np.ndarray, positions: np.ndarray) -> bool:
    """Whether many neighbours show that no trait has a trend of any use. That saves a large trial a slow fit.

    Args:
        field: (records,) codes of the fields.
        positions: (records, 2) rows and columns, NaN where unknown.
    """
    block = fit.model.design.block
    for residuals in fit.residuals().T:
        known = np.flatnonzero(~np.isnan(residuals) & ~np.isnan(positions).any(1))
        block_sizes = np.bincount(block[known])
        for along, across in (positions.T, positions.T[::-1]):
            order = known[np.lexsort((along[known], across[known], field[known]))]
            in_line = (np.diff(field[order]) == 0) & (np.diff(across[order]) == 0)
            first = order[:-1][in_line]
            second = order[1:][in_line]
            if len(first) < _MANY_NEIGHBOURS:
                return False
            # The residuals of a block sum to zero, which makes them correlate below zero.
            by_chance = -np.mean((block[first] == block[second]) / (block_sizes[block[first]] - 1).clip(1))
            if correlation(residuals[first], residuals[second]) - by_chance > _LEAST_CORRELATION:
                return False
    return True


def _hides_groups(trial: Trial, fit: SeparateFit, with_trend: SeparateFit) -> np.ndarray:
    """(traits,) whether a trend in few values takes all the genetic variance, which was uncertain without it.

    In simulations of such trials, the uncertain order gains more than no order.
    """
    is_small = (~np.isnan(trial.records)).sum(0) < _FEW_VALUES
    is_hidden = is_small & fit.merit.value.any(1) & ~with_trend.merit.value.any(1)
    return is_hidden & (fit.p_value(0) >= 0.05) if is_hidden.any() else is_hidden


def _fit_within_limits(trial: Trial, is_joint: bool, near: SeparateFit | None = None) -> SeparateFit | None:
    """The trial's fit. None if the model is too large, or will be so once its traits are fitted together."""
    try:
        if is_joint:
            refuse_too_large(trial.model, len(trial.traits))
        return trial.model.fit(trial.records, near=near)
    except TooLarge:
        return None


def with_residuals_by_site(trial: Trial) -> Trial:
    """The trial in which each site has its own residual variance, if there are several."""
    sites = len(trial.model.sites)
    if sites > MOST_RESIDUALS:
        raise InputError(
            f"residual=by_site takes at most {MOST_RESIDUALS} sites, and there are {sites:,}. Set residual=shared."
        )
    return trial.with_model(replace(trial.model, residual_by_site=sites > 1))


def with_residuals_by_site_if_better(
    trial: Trial, fit: SeparateFit, is_joint: bool, note: Note
) -> tuple[Trial, SeparateFit]:
    """The trial and its fit, with a residual variance for each site if those differ and each is well known.

    A site then counts more, the less its values vary. That is wrong if the groups differ less there too: where the
    crop failed, or where nearly all trees survived.
    """
    model = trial.model
    if not 2 <= len(model.sites) <= MOST_RESIDUALS:
        return trial, fit
    # Bartlett's test on the residuals saves a second fit for most trials.
    residuals = fit.residuals()
    members = indicators(model.site, len(model.sites)).T
    counts = members @ ~np.isnan(residuals)
    squares = (members @ np.nan_to_num(residuals) ** 2).clip(1e-300)
    ratios = squares / counts.clip(1) / (squares.sum(0) / counts.sum(0))
    freedom = ((counts > 0).sum(0) - 1).clip(1)
    level = _P_OF_EQUAL_SITES / len(trial.traits)
    is_unequal = chdtrc(freedom, -(counts * np.log(ratios.clip(1e-300))).sum(0).clip(max=0)) < level
    if not is_unequal.any() or (is_unequal & trial.yes_or_no).any():
        return trial, fit
    if _differ_in_scale(model, fit.adjusted()[:, is_unequal]).any():
        return trial, fit

    other = with_residuals_by_site(trial)
    other_fit = _fit_within_limits(other, is_joint, fit)
    if other_fit is None:
        return trial, fit
    differs = chdtrc(freedom, (fit.deviance - other_fit.deviance).clip(0)) < level
    # A variance that is near zero by chance would let its site decide the ranking.
    variances, errors = other_fit.site_residuals
    if not differs.any() or (variances < 1.5 * errors).any() or not other_fit.estimable.all():
        return trial, fit
    # So would a site without genetic variance. The other sites' is then lost, too.
    genetic, shared = (found.merit.variance.mean(1)[differs] for found in (other_fit, fit))
    if (genetic < _LEAST_GENETIC_KEPT * shared).any():
        return trial, fit
    note(
        f"The residual variance of {some(np.array(trial.traits, object)[differs])} differs between sites, so precise "
        "sites count more. For one variance, set residual=shared."
    )
    return other, other_fit


def _differ_in_scale(model: MixedModel, adjusted: np.ndarray) -> np.ndarray:
    """(traits,) whether the sites differ in the spread of all their effects, and not only in that of the residuals.

    Two fits of the ``adjusted`` values (trees, traits) are compared: with a residual variance for each site, and with
    one variance after each site's values are divided by their standard deviation.
    """
    model = model.without_field()
    values = pd.DataFrame(model.padded(adjusted))
    by_site = values.groupby(model.site)
    scales = by_site.transform("std").fillna(values.std())
    is_constant = (scales < 1e-6 * values.std()).any().to_numpy()
    if is_constant.any():
        return is_constant
    scaled = model.fit(((values - by_site.transform("mean")) / scales).to_numpy())
    # The restricted likelihood counts each block's values less one.
    log_scales = np.log(scales).where(values.notna()).groupby(model.design.block)
    deviance = scaled.deviance + 2 * (log_scales.sum() - log_scales.mean()).sum().to_numpy()
    unscaled = replace(model, residual_by_site=True).fit(values.to_numpy())
    return np.asarray(unscaled.deviance - deviance > _LEAST_FALL_BY_SCALES)
