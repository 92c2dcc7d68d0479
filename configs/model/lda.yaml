_target_: hsinet.models.lda.LDA
name: lda
shrinkage: null  # from 0 (plain LDA) to under 1; null chooses on inner grouped folds
