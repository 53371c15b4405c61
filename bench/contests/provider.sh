# shellcheck shell=bash disable=SC2154,SC2034 # Its variables are shared with the files beside it.
# Contests of unchanged MPI programs on the libfabric provider.

# on_provider INDEX FLAG COMMAND...: under that MPI. FLAG is one of `spinwire mpi`, or `--`.
on_provider() {
  local flags=("$2")
  [[ $2 == -- ]] || flags+=(--)
  "${within[@]}" "$scratch/layer$1/bin/spinwire" mpi "${flags[@]}" "$(tool_of "${prefixes[$1]}" mpirun)" -n 2 --bind-to core \
    "${@:3}" 2>"$scratch/said"
  grep -q 'provider was used by' "$scratch/said"
}

part_provider() {
  local line product=1
  find_ucx
  install_layer "$ucx" "$(tool_of "${prefixes[ucx]}" mpicc)"
  work=(latency 8 500000)
  enter provider on_provider "$ucx" --no-layer "$scratch/peer$ucx" "${work[@]}"
  each_peer shm enter_peer
  if contest "provider, latency, 8 B" ns; then against_peers '<= 1'; fi

  for line in "${STEPS[@]}"; do
    read -ra work <<<"$line"
    enter "provider and layer" on_provider "$ucx" -- "$scratch/steps$ucx" "${work[@]}"
    each_peer shm enter_steps
    contest "provider, steps, ${work[0]}, ${work[1]} B" ns || { product='' && continue; }
    against_peers
    product=${product:+"$product * $(median 0) / $(best_peer)"}
  done
  title="provider, steps"
  [[ ! $product ]] || show "geometric mean" "($product) ^ (1 / ${#STEPS[@]})" '<= 0.9'

  local within=(scripts/model-nic env SPINWIRE_FABRIC=verbs UCX_LOG_LEVEL=fatal)
  enter provider on_provider "$ucx" --no-layer "$scratch/peer$ucx" latency 8 300000
  enter "Open MPI ${versions[ucx]} UCX ud_verbs" ucx_on_model "$ucx" peer latency 8 300000
  if contest "provider, model latency, 8 B" ns; then against_peers '<= 1'; fi
}

# milliseconds COMMAND...: its whole run, in a folder of its own.
milliseconds() {
  local start=${EPOCHREALTIME/./}
  (cd "$scratch" && "$@" >printed) && echo $(((${EPOCHREALTIME/./} - start) / 1000))
}

# Debian's programs, and so its Open MPI. Loss strikes TCP and UDP alike.
part_programs() {
  local program words plain=(mpirun.openmpi -n 2 --bind-to core --mca pml ob1)
  # shellcheck disable=SC2317 # It is called by name.
  has_melt() { [[ -e /usr/share/lammps/examples/melt/in.melt ]]; }
  need lmp:lammps: has_melt:lammps-examples: hpcc:hpcc: nft:nftables:
  local prefixes=(/usr)
  install_layer 0 mpicc.openmpi
  sed 's/^run.*/run 1000/' /usr/share/lammps/examples/melt/in.melt >"$scratch/in.melt"
  sed 's/^2\( *Ps\)/1\1/' /usr/share/doc/hpcc/examples/_hpccinf.txt >"$scratch/hpccinf.txt"
  local -x OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
  for program in "LAMMPS lmp -in in.melt -log none" "HPCC hpcc"; do
    read -ra words <<<"$program"
    within=(isolated 0)
    enter spinwire milliseconds on_provider 0 -- "${words[@]:1}"
    enter "Open MPI alone" milliseconds isolated 0 "${plain[@]}" --mca btl self,vader "${words[@]:1}"
    if contest "${words[0]} on shared memory" ms; then show "spinwire / Open MPI" "$(median 0) / $(median 1)"; fi
    within=(isolated 1 env SPINWIRE_FABRIC=udp)
    enter spinwire milliseconds on_provider 0 -- "${words[@]:1}"
    enter "Open MPI over TCP" milliseconds isolated 1 "${plain[@]}" --mca btl self,tcp --mca btl_tcp_if_include lo "${words[@]:1}"
    if contest "${words[0]} at 1% loss" ms; then show "spinwire / Open MPI" "$(median 0) / $(median 1)"; fi
  done
  within=()
}
