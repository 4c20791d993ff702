#!/usr/bin/env bash
# A one-node Slurm with its state in the folder $1, and a partition that preempts the default one.
# Its daemons listen on every address, so run this only in namespaces of its own:
#   unshare --net --uts --pid --fork --kill-child --mount-proc bash slurm_node.sh FOLDER
set -euo pipefail
[ $$ = 1 ] || { echo "Run this under unshare, as its first lines say." >&2; exit 1; }
cd "$1"
export PATH=$PATH:/usr/sbin:/sbin SLURM_CONF=$PWD/slurm.conf

ip link set lo up
ip addr add 127.0.0.2/8 dev lo  # names resolve only once there is a second address
hostname localhost

echo CgroupPlugin=cgroup/v1 > cgroup.conf
cat > slurm.conf <<END
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/slurmd.pid
# A requeued job waits for its old credential to expire.
AuthInfo=socket=$PWD/munge.socket,cred_expire=15
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=120
MinJobAge=3600
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
END

(umask 077; head -c 128 /dev/urandom > munge.key)
munged --force --key-file="$PWD/munge.key" --socket="$PWD/munge.socket" \
  --pid-file="$PWD/munge.pid" --log-file="$PWD/munge.log" --seed-file="$PWD/munge.seed"
slurmctld -D &
slurmd -D -N localhost &
until [ "$(sinfo --noheader --partition=main --format=%T)" = idle ]; do sleep 0.5; done
touch ready
wait -n
