# One row per scan: the mean of the sample if it stands out from a plain background, or else of the whole scan.
_target_: hsinet.imaging.foreground.SampleOrWhole
