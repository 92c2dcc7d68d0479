"""The parts of neural networks, over the member axis: layers, heads, rank losses, optimiser, training loop."""
