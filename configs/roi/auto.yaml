# One row per scan: a sample that stands out from a plain background, or else the whole scan.
_target_: hsinet.imaging.foreground.SampleOrWhole
