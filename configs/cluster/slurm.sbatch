#!/bin/bash
# One deployment across all nodes of a job, with its API on port 8000 of the first node.
# Arguments go to each node's launcher.
#   FD_DP_API_KEY=... sbatch configs/cluster/slurm.sbatch --model Qwen/Qwen3-4B
#SBATCH --job-name=fastdeploy-dp
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=08:00:00
# Keep the job running if a node fails.
#SBATCH --no-kill
# Send SIGTERM early enough to drain (--drain-timeout, 120 s) before the time limit.
#SBATCH --signal=TERM@150
set -euo pipefail

: "${FD_DP_API_KEY:?set it, since every user of the cluster can reach the API}"
[[ ! -f /dev/stdout ]] || chmod go= /dev/stdout # the job's output has the logs, which may quote prompts
FD_DP_CLUSTER_SECRET=$(openssl rand -hex 32)
export FD_DP_CLUSTER_SECRET
mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")

# Each node is a separate job step, so that the others keep running if one ends.
launcher() {
  local node=$1
  shift
  srun --nodes=1 --ntasks=1 --nodelist="${hosts[node]}" --cpu-bind=none \
    fastdeploy-dp serve --nnodes "${#hosts[@]}" --node-rank "$node" --head "${hosts[0]}:7000" \
    --host 0.0.0.0 --log-dir "fastdeploy-dp-$SLURM_JOB_ID/node-$node" "$@"
}

for ((node = 1; node < ${#hosts[@]}; node++)); do
  launcher "$node" "$@" &
done
echo "the API will be at http://${hosts[0]}:8000/v1"
launcher 0 "$@" # the job ends with the head
