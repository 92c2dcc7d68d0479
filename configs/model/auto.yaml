_target_: hsinet.models.auto.Auto
name: auto
screen_rows: 300  # with well over this many training rows, the candidates first compete on a sample
finalists: 8  # the fewest that each target then takes to all rows
landmarks: 600  # with over twice as many training rows, kernels are taken against this many
effort: normal  # high also blends networks and views that learn what to look at, and is far slower
