# A first derivative whose window is about 2% of the bands.
defaults: [savgol1, _self_]
window: null
