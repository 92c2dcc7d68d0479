"""How a pack of networks is trained: batches, optimisers, the epoch, its CUDA graph, and the loop round it."""
