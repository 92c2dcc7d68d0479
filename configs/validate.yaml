outliers: refuse  # data errors: drop leaves them out, keep uses them, keep:NAME vouches for one trait
