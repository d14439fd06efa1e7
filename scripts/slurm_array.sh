#!/usr/bin/env bash
#SBATCH --job-name=jaxgtd
#SBATCH --array=0-15
#SBATCH --cpus-per-task=8
#SBATCH --mem=12G
#SBATCH --time=04:00:00
#SBATCH --requeue
#
# Runs a sweep as an array of shards into one shared folder, and then finishes it:
#
#   array=$(sbatch --parsable scripts/slurm_array.sh sweep.toml results/big)
#   sbatch --dependency=afterany:$array --array=0 scripts/slurm_array.sh sweep.toml results/big finish
#
# The finishing job gets the same resources, and also computes whatever a failed shard left.
# `jaxgtd run sweep.toml --dry-run` says how much memory a shard needs. For GPUs, add --gpus=1.
# To repeat some shards, submit --array=3,7. If there were not 16, set SHARDS to their number.
set -euo pipefail

# `exec` lets Slurm's SIGTERM reach jaxgtd.
if [ "${3:-}" = finish ]; then
    exec jaxgtd run "$1" --out "$2"
fi
# Slurm counts the tasks that were submitted. Those are all the shards only if they have no gap.
shards=16
first=$SLURM_ARRAY_TASK_MIN count=$SLURM_ARRAY_TASK_COUNT
if [ "$first" -le 1 ] && [ $((SLURM_ARRAY_TASK_MAX - first + 1)) -eq "$count" ]; then
    shards=$count
fi
exec jaxgtd run "$1" --out "$2" --shard "$SLURM_ARRAY_TASK_ID/${SHARDS:-$shards}"
