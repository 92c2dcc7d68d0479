accelerator: auto  # a CUDA GPU if there is one; or cpu, or gpu
max_epochs: null  # passes over the rows; null trains a network for its model.steps
precision: 32-true  # or bf16-mixed, for networks
pack_gigabytes: null  # memory for one pack; null is half of what is free, and at most 2 on a CPU
gradient_clip_val: null  # the longest gradient that a network takes a step on
cuda_graphs: true  # on a GPU, replay each epoch as a graph; false only makes it slower
