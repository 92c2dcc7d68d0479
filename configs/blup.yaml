# hsinet blup: variances, heritabilities and family BLUPs. select starts from these settings.
heritability:
  factor: auto  # 4 for families; 1 for clones, lines and related individuals; set 2 for full-sibs
  interval: profile  # or within_families, the slash pine paper's bootstrap
  level: 0.95
  draws: 200  # of that bootstrap

plots: true  # fit group×block, where plots hold several trees
rows_and_columns: true  # fit them as random factors beside a field's trend
residual: auto  # shared, or by_site; auto is by_site where the sites differ in precision
traits: separate  # or joint: with covariances between the traits
shrinkage: auto  # of those, in groups for each trait; 0 is plain REML, and auto is 2 where groups are few
unit: auto  # with --parent, what blups.csv lists: crosses or parents

# Traits that differ only in such a prefix, or in a prefix of the bands, are compared within trees.
tissues: [heartwood, sapwood]
outliers: refuse  # data errors: drop leaves them out, keep uses them, keep:NAME vouches for one trait
seed: 0
