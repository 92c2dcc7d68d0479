# Run the work in this process.
_target_: hsinet.parallel.launcher.local
workers: null  # how many scans are read at once; null is one per core
