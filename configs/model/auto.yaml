# The default model: a blend of ridge regressions on many views. A view is one treatment and range of the spectrum.
_target_: hsinet.models.auto.Auto
name: auto
screen_rows: 300  # with many more training rows than this, the views are first compared on a sample of the rows
finalists: 8  # after that comparison, each target keeps at least this many views
landmarks: 600  # with over twice this many training rows, kernels are approximated from this many rows
effort: normal  # normal or high; high adds networks and views with learnt band weights, and is far slower
