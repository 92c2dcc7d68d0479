seeds:
- 0
- 1
reference: pls
overrides:
- model.hidden=[2]
- model.steps=4
- split.folds=2
models:
  pls:
    model: pls
    overrides: []
  mlp:
    model: mlp
    overrides: []
