"""The base class of all models, and the models that need no gradient, in plain torch."""
