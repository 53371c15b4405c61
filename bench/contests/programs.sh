# shellcheck shell=bash disable=SC2154 # scripts/compare sets what this only reads.
# The programs that are compared: building them, and starting each so that it prints figures.

export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_CC=cc
# What a contest's programs run within, and on how many ranks.
within=() ranks=2

need() { provide "$@" || give_up "missing: ${missing[*]}"; }

build_programs() {
  (($(nproc) > 1)) || give_up "a comparison needs two CPUs"
  prepare_build
  cargo build --release --locked --workspace --lib --bins --example costs "${features[@]}" || exit 2
  release=$(realpath "${CARGO_TARGET_DIR:-target}/release")
  # shellcheck disable=SC2034 # The contests use it.
  spinwire=$release/spinwire costs=$release/examples/costs
  cc -O2 bench/peers/floor.c -o "$scratch/floor"
}

install_mpis() {
  local conda made=$cache/openmpi
  if has apt-get && provide mpirun.openmpi:openmpi-bin: has_openmpi_headers:libopenmpi-dev:; then prefixes+=(/usr); fi
  if [[ ! -x $made/bin/ucx_info ]] && conda=$(command -v micromamba || command -v conda); then
    say "installing Open MPI and UCX in $made"
    "$conda" create -q -y -p "$made" --override-channels -c conda-forge openmpi ucx >&2 || exit 2
  fi
  if [[ -x $made/bin/ucx_info ]]; then prefixes+=("$made"); else say "going without UCX: there is no conda"; fi
  ((${#prefixes[@]})) || give_up "there is no Open MPI; name one with --mpi"
}

# Debian keeps several MPIs side by side, under suffixes.
tool_of() { if [[ -x $1/bin/$2.openmpi ]]; then echo "$1/bin/$2.openmpi"; else echo "$1/bin/$2"; fi; }

# Fills `versions`, and builds the peer's programs for each prefix.
find_mpis() {
  [[ ! -e $scratch/peer0 ]] || return 0
  ((${#prefixes[@]})) || install_mpis
  local at
  for at in "${!prefixes[@]}"; do
    "$(tool_of "${prefixes[at]}" mpicc)" -O2 -w bench/peers/mpi_peer.c -o "$scratch/peer$at" ||
      give_up "${prefixes[at]} holds no Open MPI that works"
    "$(tool_of "${prefixes[at]}" mpicc)" -O2 -w bench/peers/steps.c -o "$scratch/steps$at"
    "$(tool_of "${prefixes[at]}" mpicc)" -O3 -w bench/peers/stencil.c -lm -o "$scratch/stencil$at"
    versions[at]=$("$(tool_of "${prefixes[at]}" mpirun)" --version | sed -n 's/^mpirun.* (Open.*) //p')
  done
  find_intel_mpi
}

# conda-forge's Intel MPI has no headers, and shares its binary interface with MPICH.
find_intel_mpi() {
  local conda program source name level headers=$cache/mpich
  intel=$cache/intelmpi
  if [[ ! -x $intel/bin/mpiexec || ! -e $headers/include/mpi.h ]]; then
    say "installing Intel MPI in $intel"
    if ! conda=$(command -v micromamba || command -v conda) ||
      ! "$conda" create -q -y -p "$intel" --override-channels -c conda-forge impi_rt >&2 ||
      ! "$conda" create -q -y -p "$headers" --override-channels --no-deps -c conda-forge mpich >&2; then
      say "going without Intel MPI: it needs conda and x86-64"
      intel=''
      return 0
    fi
  fi
  for program in mpi_peer:peer:2 steps:steps:2 stencil:stencil:3; do
    IFS=: read -r source name level <<<"$program"
    cc "-O$level" -w "bench/peers/$source.c" -I"$headers/include" -L"$intel/lib" -Wl,-rpath,"$intel/lib" -lmpi -lm \
      -o "$scratch/$name-intel"
  done
}

# each_mpi shm|tcp ACTION: runs `ACTION NAME INDEX COMMAND...` for each way to start the peer.
each_mpi() {
  find_mpis
  local at start transport
  for at in "${!prefixes[@]}"; do
    start=("$(tool_of "${prefixes[at]}" mpirun)" -n "$ranks" --oversubscribe --bind-to core)
    ((ranks <= $(nproc))) || start[-1]=none
    [[ ${versions[at]} == 4.* ]] && transport=vader || transport=sm
    [[ $1 == shm ]] || transport=tcp start+=(--mca btl_tcp_if_include lo)
    "$2" "Open MPI ${versions[at]} $transport" "$at" "${start[@]}" --mca pml ob1 --mca btl "self,$transport"
    if [[ $1 == shm && -x ${prefixes[at]}/bin/ucx_info ]]; then
      "$2" "Open MPI ${versions[at]} UCX" "$at" "${start[@]}" --mca pml ucx --mca btl self \
        --mca opal_common_ucx_tls any --mca opal_common_ucx_devices any -x UCX_TLS=sm,self
    fi
  done
}

# The same with Intel MPI, on shared memory.
each_peer() {
  each_mpi "$@"
  if [[ $1 == shm && $intel ]]; then
    "$2" "Intel MPI" -intel env I_MPI_ROOT="$intel" I_MPI_FABRICS=shm "$intel/bin/mpiexec" -host 127.0.0.1 -n "$ranks"
  fi
}

enter_peer() { enter "$1" "${within[@]}" "${@:3}" "$scratch/peer$2" "${work[@]}"; }

# enter_all shm|tcp TEST BYTES ITERATIONS [FLAG...]: spinwire with those flags, and every peer.
enter_all() {
  work=("${@:2:3}")
  enter spinwire bench "${@:2}"
  each_peer "$1" enter_peer
}

# Turns the JSON of TEST into its figure, and then its p50, p99 and p99.9.
figures_of() {
  local field json
  read -r json
  case $1 in rate) field=msgs_per_s ;; bandwidth) field=mb_per_s ;; *) field=mean_ns ;; esac
  for field in $field p50_ns p99_ns p999_ns; do
    [[ $json =~ \"$field\":([0-9.]+) ]] && echo "${BASH_REMATCH[1]}"
  done | paste -s -d ' '
}

# bench TEST BYTES ITERATIONS [FLAG...]
bench() {
  local size=(--size "$2")
  case $1 in barrier | atomic | handoff) size=() ;; esac
  "${within[@]}" "$spinwire" bench "$1" "${size[@]}" --iters "$3" --ranks "$ranks" "${@:4}" --format json | figures_of "$1"
}
