_target_: hsinet.parallel.launcher.dask
address: null  # a running scheduler, such as tcp://head-node:8786
jobqueue: null  # or slurm, pbs: submit the workers as jobs. With neither, they start on this machine
workers: null  # how many to start; null is 4 jobs, or here one per GPU or else per core
gpu: false  # ask the queue for one GPU per job
job:  # dask-jobqueue's own arguments; add others as +launcher.job.interface=ib0
  cores: 4
  memory: 16GB
  walltime: "04:00:00"
  queue: null
  account: null
