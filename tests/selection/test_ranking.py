import numpy as np

from hsinet.breeding.cells import Design
from hsinet.breeding.reml import fit_reml
from hsinet.selection.ranking import Index, ranking
from hsinet.simulation.trial import simulate_trial


def test_the_intervals_hold_the_true_index_in_small_trials():
    design, everyone, inside = Design(np.arange(192) // 8, np.arange(192) % 2, 24, 2), np.ones(24, bool), []
    for seed in range(60):
        trial = simulate_trial(bands=1, seed=seed)
        cells = design.cells(trial.table[trial.traits].to_numpy())
        fit = fit_reml(cells)
        index = Index.of(fit, cells.count, np.ones(6), 0.2)
        ranked = ranking(
            np.arange(24), everyone, everyone, trial.traits, fit.blup.T, fit.reliability.T, index, 0.95, {}
        )
        truth = ((trial.effects - trial.effects.mean()) @ index.coefficients).to_numpy()[ranked.group]
        inside.append((ranked.index_lower <= truth) & (truth <= ranked.index_upper))
    assert 0.9 < np.mean(inside) < 0.99
