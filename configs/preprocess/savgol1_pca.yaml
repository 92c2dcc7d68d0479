# 128 principal components of the first derivative. On long spectra, a plain MLP trains several times faster
# on these, and is about as accurate.
defaults: [savgol1_auto, _self_]
components: 128
