# shellcheck shell=bash disable=SC2154,SC2034 # Its variables are shared with the files beside it.
# apps/stencil beside its twin in MPI, bench/peers/stencil.c.

# Cells along a side, and steps. The smaller the grid, the more of a step is communication.
GRIDS=("32 100000" "128 20000" "512 1500" "2048 100")

# Prints the nanoseconds a step and the checksum, as the twin does.
our_stencil() {
  "${within[@]}" env "SPINWIRE_FABRIC=$1" "$spinwire" run -n 2 -- "$release/spinwire-stencil" --size "$2" --steps "$3" --format json |
    sed -E 's/.*"checksum":([0-9]+).*"step_ns":([0-9.]+).*/\2 \1/'
}

enter_stencil() { enter "$1" "${within[@]}" "${@:3}" "$scratch/stencil$2" "${work[@]}"; }

stencil_on() {
  local line
  for line in "${GRIDS[@]}"; do
    read -ra work <<<"$line"
    enter spinwire our_stencil "$1" "${work[@]}"
    case $1 in
      shm) each_peer shm enter_stencil ;;
      udp) each_peer tcp enter_stencil ;;
      verbs) enter "Open MPI ${versions[ucx]} UCX ud_verbs" ucx_on_model "$ucx" stencil "${work[@]}" ;;
    esac
    contest "stencil on ${1/verbs/the model}, ${work[0]} x ${work[0]}" ns || continue
    (($(cut -d ' ' -f 2 "$scratch"/figures* | sort -u | wc -l) == 1)) || give_up "$title: the checksums differ"
    against_peers '<= 1'
    count_turns_won
  done
}

part_stencil() {
  need ip:iproute2:iproute
  local within=()
  stencil_on shm
  within=(isolated 0)
  stencil_on udp
  find_ucx
  within=(on_model)
  stencil_on verbs
}
