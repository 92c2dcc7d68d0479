# No augmentation: random changes to a network's training spectra. Zero turns a change off. SD is standard deviation.
_target_: hsinet.preprocessing.augmentation.Augment
noise: 0.0  # the SD of noise on the network's inputs; auto derives it from a ridge regression's best penalty
offset: 0.0  # the SD of a constant added to each spectrum, as a multiple of a typical band's SD
slope: 0.0  # the SD of an added straight line at the ends of the spectrum, in the same unit as offset
scatter: 0.0  # the SD of the logarithm of a factor on each spectrum; 0.02 is about 2%
shift: 0.0  # the SD of a shift along the wavelengths, in bands
mixup: 0.0  # the largest share of another row that is mixed into a row; auto is 0.5 for classes, 0 for numbers
