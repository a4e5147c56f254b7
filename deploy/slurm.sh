#!/bin/bash
# Starts Ray on every node of a Slurm job, and Stoker on the first.
#
#   sbatch --nodes 2 --gpus-per-node 8 deploy/slurm.sh stoker.yaml [more `stoker serve` flags]
#
# `stoker` and `ray` must be on PATH on every node: activate a shared environment before sbatch.
#
#SBATCH --job-name=stoker
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
# Two minutes before the time limit, Stoker is told to finish open requests and stop.
#SBATCH --signal=B:TERM@120
set -euo pipefail

config=${1:?Usage: sbatch deploy/slurm.sh CONFIG [FLAGS]}
shift

# Slurm runs this script on the job's first node.
head=$(getent ahostsv4 "$SLURMD_NODENAME" | awk '$1 !~ /^127\./ && !found++ {print $1}' || true)
head=${HEAD_ADDRESS:-${head:?This node has no address by its name. Set HEAD_ADDRESS.}}
address=$head:${RAY_PORT:-6379}

# Without a token, anyone who reaches Ray's ports can run code as you.
export RAY_AUTH_MODE=token
RAY_AUTH_TOKEN=${RAY_AUTH_TOKEN:-$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')}
export RAY_AUTH_TOKEN RAY_USAGE_STATS_ENABLED=0

steps=()
trap 'kill "${steps[@]}" 2>/dev/null || true' EXIT

start_ray() {
    local node=$1
    shift
    # Inside the step, nproc counts the cores that the job was given on that node.
    # shellcheck disable=SC2016
    srun --nodes=1 --ntasks=1 --nodelist="$node" --overlap --cpu-bind=none \
        bash -c 'exec ray start --block --disable-usage-stats --num-cpus="$(nproc)" "$@"' ray "$@" &
    steps+=($!)
}

start_ray "$SLURMD_NODENAME" --head --node-ip-address="$head" --port="${address##*:}" \
    --include-dashboard=false
until ray status --address="$address" >/dev/null 2>&1; do
    kill -0 "${steps[0]}" 2>/dev/null || { echo "Ray's head did not start." >&2; exit 1; }
    sleep 2
done
for node in $(scontrol show hostnames "$SLURM_JOB_NODELIST"); do
    [[ $node == "$SLURMD_NODENAME" ]] || start_ray "$node" --address="$address"
done

stoker serve -f "$config" --ray "$address" --host "$head" "$@" &
server=$!
trap 'kill -TERM "$server"; wait "$server"; exit' TERM INT
wait "$server"
