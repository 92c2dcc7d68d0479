# Linear discriminant analysis, for classes.
_target_: hsinet.models.lda.LDA
name: lda
shrinkage: null  # of the covariance, from 0 (plain LDA) to below 1; null chooses it on inner folds
