#!/usr/bin/env bash
#SBATCH --job-name=spinwire-validate
#SBATCH --nodes=2
#SBATCH --exclusive
#SBATCH --time=00:30:00
#
# Validates spinwire on a cluster's own hardware, and compares it with the site's MPI.
#
#   sbatch [--nodes N] [--partition P] validate.sbatch
#
# It takes `spinwire` and `mpicc` from PATH, so load their modules first. All that it finds goes to
# spinwire-validation-JOB/, which the nodes must share, and summary.txt there is the part to read.
# It exits with 1 if any check has failed. These variables change what it does:
#
#   FABRIC   what must carry the traffic between hosts: verbs (the default), udp or xdp
#   MPIRUN   what starts an MPI program in place of srun, with one rank on each of two nodes
#   RUNS     how often each side of a comparison runs (5)
set -uo pipefail

fabric=${FABRIC:-verbs} runs=${RUNS:-5} failed=0
if [[ -z ${SLURM_JOB_ID:-} ]] || ((${SLURM_JOB_NUM_NODES:-0} < 2)); then
  echo "validate.sbatch: submit this with sbatch, for two nodes or more" >&2 && exit 2
elif ! spinwire=$(command -v spinwire); then
  echo "validate.sbatch: spinwire is not on PATH" >&2 && exit 2
elif [[ ! $runs =~ ^[1-9][0-9]*$ ]]; then
  echo "validate.sbatch: RUNS must be a number from 1 up" >&2 && exit 2
fi
spinwire=$(realpath "$spinwire")
mkdir -p "spinwire-validation-$SLURM_JOB_ID" && cd "spinwire-validation-$SLURM_JOB_ID" || exit 1
# Plain srun has no way to pass a secret round.
export SPINWIRE_KEY=${SPINWIRE_KEY:-$(od -An -N16 -tx8 /dev/urandom | tr -d ' ')}
# The site's MPI may need its own plug-in, so only spinwire's steps go without one.
each=(srun --mpi=none --nodes "$SLURM_JOB_NUM_NODES" --ntasks "$SLURM_JOB_NUM_NODES" --ntasks-per-node 1 "$spinwire")
two=(srun --mpi=none --nodes 2 --ntasks 2 --ntasks-per-node 1 "$spinwire")
read -ra mpirun <<<"${MPIRUN:-srun --nodes 2 --ntasks 2 --ntasks-per-node 1}"

say() { echo "$*" | tee -a summary.txt; }

# Takes a name and a command, and keeps the output under that name.
check() {
  if "${@:2}" >"$1.txt" 2>&1 </dev/null; then say "passed  $1"; else say "FAILED  $1: see $1.txt" && failed=1; fi
}

# Takes a counter and a benchmark, which must pass and raise that counter.
# shellcheck disable=SC2317 # `check` runs it.
counts() {
  local report
  report=$("${@:2}" --format json) && echo "$report" || return 1
  grep -q "\"$1\":[1-9]" <<<"$report" || { echo "$1 has stayed at 0" && return 1; }
}

# Four ranks on each node choose their own ports, and every rank must then reach every other without a spare.
# shellcheck disable=SC2317 # `check` runs it.
ports_meet() {
  local log status=0
  log=$(SPINWIRE_CORES=4 SPINWIRE_LOG=info "${each[@]}" bench alltoall --fabric verbs --size 8k --iters 100 --validate 2>&1) || status=1
  echo "$log"
  ((status == 0)) && [[ $log != *'moves to a spare'* ]]
}

check doctor "${each[@]}" doctor
sed -n '/^Hosts that differ/,$p' doctor.txt | tee -a summary.txt
check pairs "${each[@]}" bench pairs --fabric "$fabric" --validate --html pairs.html
grep -E '^(Bad|Cut|Passed|Failed)' pairs.txt | tee -a summary.txt
check jitter "${each[@]}" bench jitter --html jitter.html
check latency "${two[@]}" bench latency --fabric "$fabric" --size 0:4M --validate --html latency.html
check bandwidth "${two[@]}" bench bandwidth --fabric "$fabric" --size 1k:1M --validate --html bandwidth.html
check registered "${two[@]}" bench bandwidth --fabric "$fabric" --size 1M --buffers engine --validate
if [[ $fabric == verbs ]]; then
  check ports ports_meet
  check rc counts rdma_bytes "${two[@]}" bench bandwidth --fabric verbs --size 1M:16M --validate
  for test in put get; do
    check "rc-$test" counts rdma_bytes "${two[@]}" bench "$test" --fabric verbs --size 1M --validate
  done
  check ud-only env SPINWIRE_RC_QUEUE_PAIRS=0 "${two[@]}" bench bandwidth --fabric verbs --size 1M --validate
fi
check calls "${two[@]}" bench rpc --fabric "$fabric" --rate 10k --duration 5s --validate --html calls.html
for test in put get atomic; do check "$test" "${two[@]}" bench "$test" --fabric "$fabric" --validate; done
check datagram "${two[@]}" bench datagram --fabric "$fabric" --size 8:512 --validate
check incast "${each[@]}" bench incast --fabric "$fabric" --duration 2s --validate
for test in allreduce broadcast alltoall; do
  check "$test" "${each[@]}" bench "$test" --fabric "$fabric" --size 8:256k --duration 50ms --validate
done
check loss env SPINWIRE_FAULTS=loss=1%,duplicate=1%,reorder=5% "${two[@]}" bench bandwidth --fabric "$fabric" --size 8:64k --validate

# Beside an installed command, or in a clone.
for source in "${spinwire%/bin/*}/share/spinwire" "${SLURM_SUBMIT_DIR:-..}/bench/peers"; do
  [[ ! -e $source/mpi_peer.c ]] || break
done
if ! mpicc -O2 "$source/mpi_peer.c" -o mpi_peer >mpicc.txt 2>&1; then
  say "no comparison with MPI, since its side cannot be built: see mpicc.txt"
  exit $failed
fi

median() { sort -g "$1" | awk '{ figure[NR] = $1 } END { print figure[int((NR + 1) / 2)] + 0 }'; }
say "On two nodes, medians of $runs runs in turns:"
while read -r test size iterations field unit; do
  for ((run = 0; run < runs; run++)); do
    "${two[@]}" bench "$test" --fabric "$fabric" --size "$size" --iters "$iterations" --format json </dev/null |
      tee -a reports.json | grep -o "\"$field\":[0-9.]*" | sed -n '1s/.*://p' >>"$test-$size.own"
    "${mpirun[@]}" ./mpi_peer "$test" "$size" "$iterations" </dev/null | grep -E '^[0-9.]+$' >>"$test-$size.mpi"
  done 2>>comparison.txt
  if (($(cat "$test-$size".{own,mpi} | wc -l) != 2 * runs)); then
    say "FAILED  $test at $size bytes: not every run gave one figure; see comparison.txt, and MPIRUN" && failed=1
    continue
  fi
  say "$(awk -v own="$(median "$test-$size.own")" -v mpi="$(median "$test-$size.mpi")" -v what="$test, $size bytes, in $unit" \
    'BEGIN { printf "  %-36s spinwire %10.0f   MPI %10.0f   ratio %.2f", what, own, mpi, own / mpi }')"
done <<'WORK'
latency 8 50000 mean_ns ns
latency 4096 20000 mean_ns ns
rate 8 2000 msgs_per_s messages/s
bandwidth 1048576 20 mb_per_s MB/s
barrier 0 20000 mean_ns ns
allreduce 8 20000 mean_ns ns
WORK
exit $failed
