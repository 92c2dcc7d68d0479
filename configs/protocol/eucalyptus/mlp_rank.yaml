defaults: [/protocol/plain/mlp, /protocol/eucalyptus/recipe]
