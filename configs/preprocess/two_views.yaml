# The networks' default: the first derivatives of the spectrum and of its SNV, side by side.
defaults: [savgol1, _self_]
scatter: both
window: 0.03
max_bands: 256
