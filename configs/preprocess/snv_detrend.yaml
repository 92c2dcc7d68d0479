defaults: [snv, _self_]
detrend: 2
