# How a network's training rows are varied. Zero leaves a change out.
_target_: hsinet.preprocessing.augmentation.Augment
noise: 0.0  # the SD of noise on the network's inputs; auto takes the SD that suits ridge regression
offset: 0.0  # the SD of an added constant, in SDs of a typical band
slope: 0.0  # the same for a straight line, at the spectrum's ends
scatter: 0.0  # the SD of the log gain
shift: 0.0  # the SD of a shift, in bands
mixup: 0.0  # the most that a row takes on of another; auto is 0.5 for classes and 0 for numbers
