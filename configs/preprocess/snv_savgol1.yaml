defaults: [savgol1_auto, _self_]
scatter: snv
