# One row per seed, leaf or other object on a plain tray, with its size and shape. Give grid or count.
_target_: hsinet.imaging.objects.roi.Objects
grid: null  # [rows, columns] of the tray: wells A1, A2, ...; an empty well keeps its row
count: null  # the number of objects in each scan: 1, 2, ... in reading order
cups: null  # true if the objects lie in cups or wells that stand out as they do; null asks where it looks so
