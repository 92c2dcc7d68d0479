# Partial least squares regression, or PLS-DA for classes.
_target_: hsinet.models.pls.PLS
name: pls
components: null  # null chooses their number on inner folds
max_components: 30  # the largest number to try
joint: false  # true shares the components between targets (PLS2)
choose_by: rows  # choose the number by the error of single rows, or with groups by the error of the groups' means
