"""The work of ``hsinet select``: rank a trial's candidates, choose those to keep, and validate the choice.

A run passes through the modules in this order:

1. ``scans`` finds out whether spectra were taken of each plot, or once for each family.
2. ``outer_folds`` predicts held-out families from their spectra by FRCF-MTR (``base_learners``, ``frcf`` and
   ``family_scale``), and ``validation`` scores these predictions. ``spectra_study`` runs both.
3. ``joint_model`` fits the lab traits and the predictions in one mixed model, with ``assumptions`` and ``support``.
4. ``candidates`` lists what can be kept, ``index`` ranks it, and ``decision`` gives the expected gain.
5. ``findings`` holds the result's tables, and ``model`` is what is saved to rank new families.

A trial without spectra skips the first two steps, and is ranked by the mixed model of its lab values.
In this package a *family* is any group that is selected (half-sibs, a clone, a line or a cross), and a *tree* is any
unit that is measured once (a tree or a plot).
"""
