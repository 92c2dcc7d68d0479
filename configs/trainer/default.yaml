accelerator: auto  # auto uses a CUDA GPU if there is one; or cpu, or gpu
max_epochs: null  # passes over the training rows; null trains a network for model.steps steps
precision: 32-true  # or bf16-mixed, for networks
pack_gigabytes: null  # memory for the fits that run together; null is half of the free memory, at most 2 on a CPU
gradient_clip_val: null  # the largest norm of a network's gradient; null does not clip
cuda_graphs: true  # on a GPU, replay each epoch as a CUDA graph; this changes only the speed
