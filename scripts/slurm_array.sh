#!/usr/bin/env bash
#SBATCH --job-name=jaxgtd
#SBATCH --array=0-15
#SBATCH --cpus-per-task=8
#SBATCH --mem=4G
#SBATCH --time=04:00:00
#SBATCH --requeue
#
# Runs a sweep as an array of shards into one shared folder, and then finishes it:
#
#   array=$(sbatch --parsable scripts/slurm_array.sh sweep.toml results/big)
#   sbatch --dependency=afterany:$array --wrap "jaxgtd run sweep.toml --out results/big"
#
# The last run also computes whatever a failed shard left. `exec` lets Slurm's SIGTERM reach jaxgtd.
set -euo pipefail
exec jaxgtd run "$1" --out "$2" --shard "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT"
