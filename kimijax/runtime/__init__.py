"""The processes of a job: multi-host coordination, signals, memory and the compile cache."""
