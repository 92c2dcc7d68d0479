"""The engine: packs of members, the one Trainer, cross-validation, and saving and loading."""
