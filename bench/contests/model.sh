# shellcheck shell=bash disable=SC2154,SC2034 # Its variables are shared with the files beside it.
# Contests on the model NIC.

# Seconds. A run takes a few.
MODEL_LIMIT=60

# Output goes through a file, since a process that is left over would keep a pipe open.
on_model() {
  local status=0
  scripts/model-nic timeout -k 5 $MODEL_LIMIT "$@" >"$scratch/output" 2>"$scratch/log" || status=$?
  cat "$scratch/output"
  ((status == 0)) || cat "$scratch/log" >&2
  return $status
}

# ucx_on_model INDEX PROGRAM ARGUMENT... A peer that hangs is ended, and any figure that it has
# printed counts. Each rank has its own limit, since mpirun puts it in another process group.
ucx_on_model() {
  on_model "$(tool_of "${prefixes[$1]}" mpirun)" -n 2 --bind-to core --mca pml ucx --mca btl self \
    --mca opal_common_ucx_tls any --mca opal_common_ucx_devices any -x UCX_TLS=ud_verbs,self -x UCX_LOG_LEVEL=fatal \
    timeout --foreground -s KILL $MODEL_LIMIT "$scratch/$2$1" "${@:3}" || [[ -s $scratch/output ]]
}

# beside_ucx TITLE UNIT TARGET TEST BYTES ITERATIONS [FLAG...]
beside_ucx() {
  enter spinwire bench "${@:4}" --fabric verbs
  enter "Open MPI ${versions[ucx]} UCX ud_verbs" ucx_on_model "$ucx" peer "${@:4:3}"
  [[ "$4 $5" != "latency 8" ]] || enter "bare verbs" on_model "$scratch/ud_floor"
  contest "$1" "$2" || return 0
  show "spinwire / UCX" "$(median 0) / $(median 1)" "$3"
  ((${#entrants[@]} == 2)) || show "bare verbs / UCX" "$(median 2) / $(median 1)"
}

# model_instructions WINDOW: those of one message. Two lengths are run, and their difference leaves
# out what only the first messages do.
model_instructions() {
  local within=(on_model bash -c) rounds=$((4000 / $1 + 50)) short long
  short=$(count_instructions verbs "$1" $rounds) && long=$(count_instructions verbs "$1" $((3 * rounds))) &&
    [[ $short && $long ]] && calculate "($long - $short) / (4 * $rounds * $1)"
}

# Sets `ucx` to the index of the last prefix that has it.
find_ucx() {
  local at
  [[ ${built[*]} == *verbs* ]] || give_up "verbs is not built"
  find_mpis
  for at in "${!prefixes[@]}"; do [[ ! -x ${prefixes[at]}/bin/ucx_info ]] || ucx=$at; done
  [[ ${ucx:-} ]] || give_up "no prefix has ucx_info"
}

part_model() {
  local within=(on_model)
  need valgrind:valgrind:valgrind
  find_ucx
  cc -O2 bench/peers/ud_floor.c -libverbs -o "$scratch/ud_floor"

  beside_ucx "model latency, 8 B" ns '<= 0.85' latency 8 300000
  beside_ucx "model latency, 4,000 B" ns '<= 0.95' latency 4000 100000
  beside_ucx "model latency, 64 KiB" ns '<= 1' latency 65536 10000
  beside_ucx "model rate, 8 B, plain" messages/s '>= 1.2' rate 8 30000
  beside_ucx "model rate, 8 B, batch" messages/s '>= 2' rate 8 30000 --batch
  beside_ucx "model barrier" ns '<= 0.75' barrier 0 300000
  beside_ucx "model allreduce, 8 B" ns '<= 0.7' allreduce 8 300000

  enter "raw endpoint" bench datagram 8 300000 --fabric verbs
  enter "bare verbs" on_model "$scratch/ud_floor"
  if contest "model raw endpoint, 8 B" ns; then show "raw endpoint / bare verbs" "$(median 0) / $(median 1)" '<= 1.25'; fi

  enter rpc bench rpc 8 300000 --fabric verbs
  enter latency bench latency 8 300000 --fabric verbs
  if contest "model call, 8 B" ns; then show "call / round trip" "$(median 0) / 2 / $(median 1)" '<= 1.15'; fi

  local runs=1
  enter "ping-pong" model_instructions 1
  enter "windows of 64" model_instructions 64
  if contest "model instructions" "user-space instructions a message"; then show "ping-pong, both ends" "$(median 0)" '<= 1200'; fi
}
