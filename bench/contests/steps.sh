# shellcheck shell=bash disable=SC2154,SC2034 # Its variables are shared with the files beside it.
# Contests in an application's time step, by bench/peers/steps.c.

OVERLAPS=("overlap 64 300" "overlap 32768 300")
STEPS=("halo 4096 500" "halo 32768 500" "exchange 32768 5000" "exchange 1048576 300"
  "allreduce 65536 2000" "allreduce 1048576 300" "alltoall 400000 500")

enter_steps() { enter "$1" "${within[@]}" "${@:3}" "$scratch/steps$2" "${work[@]}"; }

# step_contest FABRIC: of the case in `work`.
step_contest() {
  enter spinwire "${within[@]}" env SPINWIRE_PIN=true "SPINWIRE_FABRIC=$1" "$spinwire" run -n 2 -- "$scratch/steps" "${work[@]}"
  case $1 in
    shm) each_peer shm enter_steps ;;
    udp) each_peer tcp enter_steps ;;
    verbs) enter "Open MPI ${versions[ucx]} UCX ud_verbs" ucx_on_model "$ucx" steps "${work[@]}" ;;
  esac
  contest "steps on ${1/verbs/the model}, ${work[0]}, ${work[1]} B" ns
}

# steps_on FABRIC WORST MEAN: with the targets for the cases other than `overlap`.
steps_on() {
  local line product=1 count=0
  for line in "${OVERLAPS[@]}"; do
    read -ra work <<<"$line"
    if step_contest "$1"; then against_peers '<= 1.5'; fi
  done
  for line in "${STEPS[@]}"; do
    read -ra work <<<"$line"
    step_contest "$1" || continue
    against_peers "<= $2"
    product+=" * $(median 0) / $(best_peer)" count=$((count + 1))
  done
  title="steps on ${1/verbs/the model}"
  ((count < ${#STEPS[@]})) || show "geometric mean" "($product) ^ (1 / $count)" "<= $3"
}

part_steps() {
  need ip:iproute2:iproute
  cc -O2 -DSPINWIRE bench/peers/steps.c -Iengine/capi/include -L"$release" -Wl,-rpath,"$release" -lspinwire -o "$scratch/steps"
  steps_on shm 1 0.8
  local within=(isolated 0)
  steps_on udp 1.1 0.9
  find_ucx
  within=(on_model)
  steps_on verbs 1.1 0.9
}
