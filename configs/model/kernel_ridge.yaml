# Kernel ridge regression with a Gaussian (RBF) kernel.
_target_: hsinet.models.kernel_ridge.KernelRidge
name: kernel_ridge
alpha: null  # the ridge penalty; null chooses it on inner folds
gamma: null  # the kernel's inverse squared width: a number, auto for 1/bands, or null to choose it on inner folds
landmarks: 1000  # with over twice this many training rows, the kernel is approximated from this many rows
