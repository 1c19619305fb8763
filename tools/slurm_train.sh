#!/usr/bin/env bash
# Usage: slurm_train.sh PARTITION JOB_NAME CONFIG WORK_DIR [train flags]
set -euo pipefail
: "${4:?give PARTITION, JOB_NAME, CONFIG and WORK_DIR}"
read -ra extra <<< "${SRUN_ARGS:-}"
exec srun --partition="$1" --job-name="$2" --kill-on-bad-exit=1 \
    --ntasks="${GPUS:-8}" --ntasks-per-node="${GPUS_PER_NODE:-8}" --gres="gpu:${GPUS_PER_NODE:-8}" \
    --cpus-per-task="${CPUS_PER_TASK:-5}" "${extra[@]}" \
    "${PYTHON:-python}" -u "$(dirname "$0")/train.py" "$3" --work-dir="$4" --launcher slurm "${@:5}"
