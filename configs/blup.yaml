# Settings of hsinet blup, which estimates variances, heritabilities and family effects. select has them too.
heritability:
  factor: auto  # genetic variance / group variance; auto is 4 for families, 1 for clones or lines; set 2 for full-sibs
  interval: profile  # profile (likelihood), or within_families (the bootstrap of the slash pine paper)
  level: 0.95  # the confidence level of the interval
  draws: 200  # the number of bootstrap samples, for interval=within_families

plots: true  # fit a group×block effect, if plots hold several trees
rows_and_columns: true  # with a spatial trend, also fit field rows and columns as random factors
residual: auto  # shared (one residual variance) or by_site; auto is by_site if the sites' variances differ
traits: separate  # separate fits each trait alone; joint also fits the covariances between traits
shrinkage: auto  # the prior on those covariances, in groups per trait; 0 is plain REML; auto is 2 if groups are few
unit: auto  # with --parent, what blups.csv lists: crosses or parents

# Names of tissues. Traits that differ only in such a prefix, like heartwood_lignin and sapwood_lignin, are compared
# within trees. The prefixes of the bands' names count as tissues too.
tissues: [heartwood, sapwood]
outliers: refuse  # data errors: refuse stops, drop leaves them out, keep uses them, keep:NAME uses those of one trait
seed: 0
