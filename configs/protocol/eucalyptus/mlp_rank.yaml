defaults: [eucalyptus/mlp]
