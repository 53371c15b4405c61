# shellcheck shell=bash disable=SC2154,SC2034 # Its variables are shared with the files beside it.
# Contests on shared memory.

# crowd IDLE POSTED: ranks 0 and 1 spin on a CPU each, as they would by default on a host with CPUs
# for all. So many neighbours sleep, and one more rank is reached by UDP.
crowd() {
  # shellcheck disable=SC2016 # Each process expands it.
  "$spinwire" run -n $(($1 ? 4 : 2)) -- bash -c 'case $SPINWIRE_RANK in
      0 | 1) SPINWIRE_IDLE=spin exec taskset -c "$SPINWIRE_RANK" "$@" ;;
      2) ulimit -n hard; SPINWIRE_IDLE=sleep SPINWIRE_CORES=$0 exec "$@" ;;
      3) SPINWIRE_IDLE=sleep SPINWIRE_FABRIC=udp exec "$@" ;;
    esac' "$1" "$costs" crowd "$2"
}

part_shm() {
  enter_all shm latency 8 500000
  enter "bare ring" "$scratch/floor" ring
  if contest "shm latency, 8 B" ns; then
    against_peers '<= 0.8'
    show "spinwire's p99 / its p50" "$(median 0 3) / $(median 0 2)" '<= 2'
    show "bare ring / best peer" "$(median $((${#entrants[@]} - 1))) / $(best_peer)"
  fi

  enter "2 ranks" crowd 0 0
  enter "32 idle, 1,000 posted" crowd 32 1000
  enter "320 idle, 10,000 posted" crowd 320 10000
  if contest "shm latency in a crowd, 8 B" ns; then
    show "32 idle / plain" "$(median 1) / $(median 0)" '<= 1.25'
    show "320 idle / plain" "$(median 2) / $(median 0)"
  fi

  enter_all shm latency 4096 100000
  if contest "shm latency, 4 KiB" ns; then against_peers '<= 0.9'; fi
  enter_all shm rate 8 30000
  if contest "shm rate, 8 B" messages/s; then against_peers '>= 1.5'; fi
  enter_all shm latency 1048576 1000
  if contest "shm latency, 1 MiB" ns; then against_peers '<= 0.75'; fi
  enter_all shm latency 1048576 1000 --buffers engine
  if contest "shm latency, 1 MiB, engine buffers" ns; then against_peers; fi
  enter_all shm bandwidth 1048576 30
  enter "memcpy on one core" "$scratch/floor" copy
  if contest "shm bandwidth, 1 MiB" MB/s; then against_peers '>= 1.25'; fi
  enter_all shm bandwidth 1048576 30 --buffers engine
  if contest "shm bandwidth, 1 MiB, engine buffers" MB/s; then against_peers '>= 2'; fi

  enter "rpc" bench rpc 8 500000
  enter "latency" bench latency 8 500000
  enter "handoff" bench handoff 8 500000
  if contest "shm call, 8 B" ns; then show "call / round trip" "$(median 0) / 2 / $(median 1)" '<= 1.25'; fi
}

part_rma() {
  local test
  for test in put get atomic; do
    enter_all shm $test 8 2000000
    if contest "shm $test, 8 B" ns; then against_peers '<= 1'; fi
  done
  for test in put get; do
    enter_all shm $test 1048576 2000
    if contest "shm $test, 1 MiB" ns; then against_peers; fi
  done
}

part_sizes() {
  local size who
  [[ ! $plot ]] || need gnuplot:gnuplot-nox:gnuplot
  for ((size = 1; size <= 4 << 20; size *= 2)); do
    enter_all shm latency $size $((200000000 / (size + 1000) + 100))
    contest "shm latency by size, $size B" ns || continue
    against_peers '<= 1.05'
    [[ -e $scratch/sizes ]] || printf '"%s" ' bytes "${entrants[@]}" >"$scratch/sizes"
    printf '\n%s' $size >>"$scratch/sizes"
    for who in "${!entrants[@]}"; do printf ' %s' "$(median "$who")"; done >>"$scratch/sizes"
  done
  if [[ $plot && -e $scratch/sizes ]]; then gnuplot -c bench/contests/sizes.gp "$scratch/sizes" >"$plot"; fi
}

part_collectives() {
  enter_all shm barrier 0 500000
  if contest "barrier" ns; then against_peers '<= 0.8'; fi
  enter_all shm allreduce 8 500000
  if contest "allreduce, 8 B" ns; then against_peers '<= 0.7'; fi
  enter_all shm allreduce 1048576 1000
  if contest "allreduce, 1 MiB" ns; then against_peers '<= 0.85'; fi
  local ranks=8
  enter_all shm allreduce 8 10000
  if contest "allreduce, 8 B, 8 ranks" ns; then against_peers '<= 1'; fi
}

# Takes what `each_mpi` gives.
enter_with_and_without() {
  enter "$1, with" "${@:3}" env "LD_PRELOAD=$scratch/layer$2/lib/libspinwire_mpi.so" "$scratch/peer$2" "${work[@]}"
  enter_peer "$@"
}

part_layer() {
  find_mpis
  local at who line
  for at in "${!prefixes[@]}"; do install_layer "$at" "$(tool_of "${prefixes[at]}" mpicc)"; done
  if has mpicc.mpich && mpicc.mpich -O2 -w bench/peers/mpi_peer.c -o "$scratch/peer-mpich"; then
    install_layer -mpich mpicc.mpich
  fi
  for line in "allreduce 8 500000" "barrier 0 500000" "allreduce 1048576 1000" \
    {reduce,gather,alltoall}" 2048 50000" "gather 8 200000" "alltoall 262144 1000" \
    "reduce-scatter 524288 300"; do
    read -ra work <<<"$line"
    each_mpi shm enter_with_and_without
    [[ ! -e $scratch/peer-mpich ]] || enter_with_and_without MPICH -mpich mpiexec.hydra -n 2 -bind-to core
    contest "MPI layer, ${work[0]}, ${work[1]} B" ns || continue
    for ((who = 0; who < ${#entrants[@]}; who += 2)); do
      show "${entrants[who]} / without" "$(median $who) / $(median $((who + 1)))" "$([[ $line != "allreduce 8 "* ]] || echo '<= 0.8')"
    done
  done
}

install_layer() {
  scripts/install --prefix "$scratch/layer$1" --from "$release" --mpicc "$2" 2>"$scratch/log" || give_up "$(cat "$scratch/log")"
}
