"""Starting training processes, on this machine or through Slurm."""
