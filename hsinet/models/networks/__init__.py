"""What the network models share: their settings, layers, recipe and packs, and fine-tuning."""
