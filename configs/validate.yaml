# Settings of hsinet validate.
outliers: refuse  # data errors: refuse stops, drop leaves them out, keep uses them, keep:NAME uses those of one trait
