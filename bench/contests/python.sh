# shellcheck shell=bash disable=SC2154,SC2034 # Its variables are shared with the files beside it.
# Contests from Python, beside Gloo and mpi4py.

# Launchers listen on every interface.
with_torch() {
  isolated 0 env OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo timeout 120 "$cache/torch/bin/torchrun" --nproc-per-node 2 \
    --master-addr 127.0.0.1 bench/peers/collectives.py "$@" 2>"$scratch/log" | sed -n 's/^figures: //p'
}

with_numpy() {
  isolated 0 "$cache/mpi4py/bin/mpirun" -n 2 --bind-to core --mca btl self,sm \
    "$cache/mpi4py/bin/python" bench/peers/collectives.py "$@"
}

part_python() {
  local line target
  need ip:iproute2:iproute
  { from_conda torch pytorch-cpu numpy pytest && from_conda mpi4py openmpi mpi4py numpy pip; } || give_up "it needs conda"
  stage_python "$release" "$scratch/python"
  local -x PYTHONPATH=$scratch/python
  for line in "0.1 allreduce 4 5000" "0.35 allreduce 1048576 500" "0.75 ddp 0 500"; do
    read -r target line <<<"$line"
    read -ra work <<<"$line"
    enter spinwire with_torch torch-spinwire "${work[@]}"
    enter Gloo with_torch torch-gloo "${work[@]}"
    contest "torch, ${work[0]}, ${work[1]} B" ns || continue
    show "spinwire / Gloo" "$(median 0) / $(median 1)" "<= $target"
    [[ ${work[0]} != ddp || $(column_of 0 2) == "$(column_of 1 2)" ]] || give_up "the losses differ"
  done
  enter spinwire with_numpy spinwire allreduce 8 200000
  enter mpi4py with_numpy mpi4py allreduce 8 200000
  if contest "NumPy, allreduce, 8 B" ns; then show "spinwire / mpi4py" "$(median 0) / $(median 1)" '<= 1'; fi
}
