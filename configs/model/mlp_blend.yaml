# A blend of small multilayer perceptrons, each on its own view: one treatment and range of the spectrum.
_target_: hsinet.models.mlp_blend.MLPBlend
name: mlp_blend
hidden: [64, 64]  # the widths of each network's layers
steps: 1200  # training steps; above 1,000 rows, they grow with the square root of the number of rows
ranges: 8  # how many views that cover a half or a quarter of the bands get networks
