# One row per label of your own label image (--mask, or NAME_mask.png beside the scan).
_target_: hsinet.imaging.masks.Mask
names: null  # your names for the labels or colours, such as [red:diseased,green:healthy]
