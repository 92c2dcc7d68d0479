"""Okabe and Ito's palette, which readers with any common colour blindness can tell apart."""

# Blue, orange, green, pink, sky, red, yellow and grey.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#777777")
MASK_COLOURS = tuple(COLOURS[i] for i in (1, 4, 6, 3, 2))  # the light ones, which show on a dark scan
