defaults: [/protocol/plain/conv1d]
