# Slurm, with eight GPUs to a node: kimijax ladder STUDY --cluster configs/clusters/slurm.yaml
launch:
  kind: slurm
  partition: null  # the cluster's default; `sinfo` lists the others
  gpus: 1
  cpus: 8
  memory_gb: 64
  minutes: 240  # a longer run saves and goes back into the queue
  sbatch: {}  # such as {account: my-lab, qos: normal, constraint: h100}
  setup: []  # such as [module load cuda]
  rungs:
    - {min_params: 2e8, gpus: 8, cpus: 64, memory_gb: 512}
    - {min_params: 2e9, nodes: 4, notice_seconds: 600}
workers: 100  # jobs in the queue at once
