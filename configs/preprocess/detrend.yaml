defaults: [autoscale, _self_]
detrend: 2
