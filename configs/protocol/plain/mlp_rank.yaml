defaults: [/protocol/plain/mlp]
