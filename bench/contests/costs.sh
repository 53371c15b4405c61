# shellcheck shell=bash disable=SC2154,SC2034 # Its variables are shared with the files beside it.
# Memory, start-up, instructions, and how costs grow.

# count_instructions FABRIC WINDOW ROUNDS: all that both ends run in those rounds, libraries included.
count_instructions() {
  # shellcheck disable=SC2016 # The inner shell expands it.
  local count='env "SPINWIRE_FABRIC=$1" valgrind --fair-sched=yes --tool=callgrind --callgrind-out-file=/dev/null \
    --toggle-collect="*lockstep*counted*" "$2" lockstep "$3" "$4" 2>&1 | sed -n "s/.*Collected : //p"'
  "${within[@]}" "$(printf '%q ' bash -c "$count" - "$1" "$costs" "$2" "$3")"
}

# instructions FABRIC WINDOW: those of one message.
instructions() {
  local rounds=$((4000 / $2 + 50))
  count_instructions "$1" "$2" $rounds | awk -v messages=$((2 * rounds * $2)) '$1 > 0 { print $1 / messages }'
}

# job PROCESSES: the microseconds in which it starts, meets at a barrier and ends.
job() {
  local start=${EPOCHREALTIME/./}
  "$spinwire" run -n "$1" -- "$costs" meet && echo $((${EPOCHREALTIME/./} - start))
}

# network_peers N: one process of N sleeping cores, and one that talks to them all.
network_peers() {
  # shellcheck disable=SC2016 # Each process expands it.
  SPINWIRE_FABRIC=udp SPINWIRE_IDLE=sleep "$spinwire" run -n 2 -- \
    bash -c 'ulimit -n hard; SPINWIRE_CORES=$((SPINWIRE_RANK ? 1 : $0)) exec "$@"' "$1" "$costs" peers
}

part_costs() {
  local fabric kind count within=(bash -c)
  for count in 2 8 80; do enter "$count ranks" job $count; done
  if contest "start, barrier and exit" us; then
    show "2 ranks, in ms" "$(median 0) / 1000" '<= 100'
    show "each of 80 / each of 8" "$(median 2) / 10 / $(median 1)"
  fi

  for fabric in shm udp; do enter $fabric env SPINWIRE_FABRIC=$fabric "$spinwire" run -n 2 -- "$costs" resident; done
  if contest "resident memory of a process with one core" bytes; then
    show "shm, in MiB" "$(median 0) / 2^20" '<= 16'
    show "udp, in MiB" "$(median 1) / 2^20" '<= 16'
  fi

  for count in 100 1000; do enter "$count peers" network_peers $count; done
  if contest "heap with idle network peers" bytes; then
    show "bytes for each further peer" "($(median 1) - $(median 0)) / 900" '<= 1024'
    show "the same, resident" "($(median 1 2) - $(median 0 2)) / 900"
    show "CPU for each of 1000 / of 100" "$(median 1 3) / $(median 0 3)"
  fi

  for kind in posted queued; do
    for count in 1000 10000; do enter "$count $kind" "$costs" $kind $count; done
    if contest "a message among many $kind" ns; then show "among 10000 / among 1000" "$(median 1) / $(median 0)"; fi
  done

  for fabric in shm udp; do enter $fabric env SPINWIRE_FABRIC=$fabric "$costs" flood 1000000; done
  contest "a message of a flood that was held back" ns || true

  need valgrind:valgrind:valgrind
  local runs=1
  for fabric in shm udp; do
    enter "$fabric, ping-pong" instructions $fabric 1
    enter "$fabric, windows of 64" instructions $fabric 64
  done
  contest "instructions" "user-space instructions a message" || true
}
