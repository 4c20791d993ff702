# One machine with eight GPUs: kimijax ladder STUDY --cluster configs/clusters/gpu-node.yaml
launch:
  kind: local
  gpus: 1  # for each run, so eight small runs train at once
  rungs:
    - {min_params: 2e8, gpus: 4}
    - {min_params: 1e9, gpus: 8}
