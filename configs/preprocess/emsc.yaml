defaults: [autoscale, _self_]
scatter: emsc
