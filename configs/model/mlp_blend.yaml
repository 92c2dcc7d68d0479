_target_: hsinet.models.mlp_blend.MLPBlend
name: mlp_blend
hidden: [64, 64]
steps: 1200  # it grows with the root of the rows beyond 1,000
ranges: 8  # how many views of a half or a quarter of the bands get networks
