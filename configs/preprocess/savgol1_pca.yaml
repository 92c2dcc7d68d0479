# On long spectra a plain MLP trains several times faster, and about as well.
defaults: [savgol1_auto, _self_]
components: 128
