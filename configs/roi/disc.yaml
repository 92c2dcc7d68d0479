# One stem disc per scan or photograph: a heartwood and a sapwood spectrum, areas and the heartwood share.
_target_: hsinet.imaging.discs.roi.DiscRoi
min_contrast: 2.0  # heartwood must differ from sapwood by this many times the other variation in the wood
defect_limit: 4.0  # leave out pixels more than this many standard deviations from sound wood; null keeps all
margin: 1  # leave out this many pixels on each side of a boundary, where the spectra are mixed
