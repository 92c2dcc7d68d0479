# One row per seed, leaf or other object on a plain tray, with its size and shape. Give grid or count.
_target_: hsinet.imaging.objects.roi.Objects
grid: null  # the tray's [rows, columns]; wells are named A1, A2, ..., and an empty well still gets a row
count: null  # the number of objects in each scan; they are numbered from left to right, then top to bottom
cups: null  # true if the objects lie in cups or wells that also stand out from the tray; null asks you if it seems so
