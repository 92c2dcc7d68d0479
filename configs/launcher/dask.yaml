# Run the work on a Dask cluster.
_target_: hsinet.parallel.launcher.dask
address: null  # the address of a running scheduler, such as tcp://head-node:8786
jobqueue: null  # slurm or pbs submits the workers as jobs; without address or jobqueue they start on this computer
workers: null  # how many workers to start; null is 4 jobs or, on this computer, one per GPU (or per core)
gpu: false  # true asks the job queue for one GPU per job
job:  # arguments for dask-jobqueue; add others with +, as in +launcher.job.interface=ib0
  cores: 4
  memory: 16GB
  walltime: "04:00:00"
  queue: null
  account: null
