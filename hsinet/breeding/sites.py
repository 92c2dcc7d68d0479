"""Several sites: each group's value at each, and how far the sites agree."""

import math

import numpy as np
import pandas as pd

from hsinet.breeding.fit import TrialFit
from hsinet.breeding.trial import Trial

BEST_SHARE = 0.2  # of the groups, which count as a site's best


def site_values(trial: Trial, fit: TrialFit) -> pd.DataFrame:
    """Each group's effect at each site where the trait was measured, with its rank among those that grew there."""
    model = trial.model
    if len(model.sites) < 2:
        return pd.DataFrame(
            columns=["group", "target", "site", "value", "pev", "reliability", "trees", "rank"]
        )
    found, trees = fit.by_site(), np.zeros((len(trial.traits), len(model.sites), len(trial.families)), int)
    tree, trait = np.nonzero(~np.isnan(trial.values))
    np.add.at(trees, (trait, model.site[tree], trial.design.family[tree]), 1)
    cells = np.nonzero(trees.any(2, keepdims=True) & (trees.any(1, keepdims=True) | model.related))
    values = pd.DataFrame(
        {
            "group": trial.families[cells[2]],
            "target": np.array(trial.traits, dtype=object)[cells[0]],
            "site": model.sites[cells[1]],
            **{name: getattr(found, name)[cells] for name in ("value", "pev", "reliability")},
            "trees": trees[cells],
        }
    )
    grown = values[values.trees > 0].groupby(["target", "site"]).value
    return values.assign(rank=grown.rank(method="min", ascending=False).astype("Int64"))


def site_agreement(trial: Trial, fit: TrialFit, values: pd.DataFrame) -> pd.DataFrame:
    """For each trait, the genetic correlation between sites (Burdon's type B), and p that it is 1.

    ``best_shared`` is the least share of a site's best groups that are also the best, of those that grew there, over
    all sites; ``site`` is that site.
    """
    columns = ["target", "genetic_correlation", "p", "site", "best_shared"]
    if (term := trial.model.place("site")) is None:
        return pd.DataFrame(columns=columns)
    shared, p, rows = fit.groups.variance.mean(1), fit.p_value(term), []
    total = shared + fit.variance("site")
    several = values.groupby("target").site.nunique().reindex(trial.traits).to_numpy() > 1
    for trait in np.flatnonzero(fit.estimated[:, term] & (total > 0) & several):
        overall = pd.Series(fit.merit.value[trait], trial.families)
        agreement = {}
        for site, grown in values[(values.target == trial.traits[trait]) & (values.trees > 0)].groupby(
            "site", sort=False
        ):
            count = math.ceil(BEST_SHARE * len(grown))
            agreement[site] = (
                grown.nlargest(count, "value").group.isin(overall[grown.group].nlargest(count).index).mean()
            )
        site = min(agreement, key=agreement.__getitem__)
        rows.append((trial.traits[trait], shared[trait] / total[trait], p[trait], site, agreement[site]))
    return pd.DataFrame(rows, columns=columns)
