# shellcheck shell=bash disable=SC2154,SC2034 # Its variables are shared with the files beside it.
# Contests on UDP and on Soft-RoCE.

# isolated LOSS COMMAND...: in a network of its own, with only a loopback of MTU 1500, which drops
# that percentage of datagrams.
isolated() {
  # shellcheck disable=SC2016 # The inner shell expands it.
  unshare --map-root-user --net bash -c 'ip link set lo mtu 1500 up && { (($0 == 0)) ||
    nft "table ip loss { chain input { type filter hook input priority 0;
      meta l4proto udp numgen random mod 100 < $0 drop; }; }"; } && exec "$@"' "$@"
}

bench_with_loss() {
  local within=(isolated 1)
  bench "$@"
}

part_udp() {
  need ip:iproute2:iproute nft:nftables:nftables
  local within=(isolated 0)
  enter spinwire bench latency 8 50000 --fabric udp
  enter "bare UDP" "${within[@]}" "$scratch/floor" udp
  enter "spinwire at 1% loss" bench_with_loss latency 8 50000 --fabric udp
  work=(latency 8 20000)
  each_mpi tcp enter_peer
  if contest "UDP latency, 8 B" ns; then
    show "spinwire / bare UDP" "$(median 0) / $(median 1)" '<= 1.25'
    show "at 1% loss / without" "$(median 2) / $(median 0)" '<= 2'
    show "p99.9 at 1% loss, in us" "$(median 2 4) / 1000" '<= 300'
    against_peers
  fi
  enter_all tcp rate 8 1000 --fabric udp
  if contest "UDP rate, 8 B, plain" messages/s; then against_peers '>= 5'; fi
  enter_all tcp rate 8 1000 --fabric udp --batch
  if contest "UDP rate, 8 B, batch" messages/s; then against_peers '>= 20'; fi
  enter_all tcp bandwidth 1048576 10 --fabric udp
  if contest "UDP bandwidth, 1 MiB" MB/s; then against_peers '>= 0.9'; fi
}

# in_guests TITLE UNIT TARGET HOSTS LOSS TEST: a contest whose runs all take place in one boot.
in_guests() {
  local line who
  names=(spinwire "UCX ud_verbs")
  [[ $6 != bandwidth ]] || names[1]="UCX rc_verbs"
  open_contest "$1" || return 0
  scripts/softroce --hosts "$4" --timeout $((120 + 60 * runs)) -- \
    "$(printf '%q ' bench/contests/guest "$spinwire" "$perftest" "$runs" "${@:4}")" >"$scratch/log" ||
    give_up "$1: $(cat "$scratch/log")"
  while read -r who line; do
    case $who in
      spinwire) figures_of "$6" <<<"$line" >>"$scratch/figures0" ;;
      ucx) echo "$line" >>"$scratch/figures1" ;;
    esac
  done <"$scratch/log"
  close_contest "$2"
  show "spinwire / UCX" "$(median 0) / $(median 1)" "$3"
}

part_verbs() {
  local prefix perftest=''
  [[ ${built[*]} == *verbs* ]] || give_up "verbs is not built"
  need "${GUEST_NEEDS[@]}" valgrind:valgrind:valgrind
  find_mpis
  # Debian's UCX 1.13 gives no result on Soft-RoCE, so the last one counts.
  for prefix in "${prefixes[@]}"; do [[ ! -x $prefix/bin/ucx_perftest ]] || perftest=$prefix/bin/ucx_perftest; done
  [[ $perftest ]] || give_up "no prefix has ucx_perftest"
  in_guests "Soft-RoCE latency, 8 B, one guest" ns '<= 1' 1 0 latency
  in_guests "Soft-RoCE rate, 8 B, batch, one guest" messages/s '>= 3' 1 0 rate
  in_guests "Soft-RoCE latency, 8 B, two guests" ns '<= 1' 2 0 latency
  in_guests "Soft-RoCE latency, 8 B, two guests, 1% loss" ns '<= 0.7' 2 1 latency
  in_guests "Soft-RoCE rate, 8 B, batch, two guests" messages/s '>= 3' 2 0 rate
  in_guests "Soft-RoCE bandwidth, 1 MiB, one guest" MB/s '>= 0.95' 1 0 bandwidth
  in_guests "Soft-RoCE bandwidth, 1 MiB, two guests" MB/s '>= 0.95' 2 0 bandwidth

  local runs=1 within=(scripts/softroce --)
  enter "ping-pong" instructions verbs 1
  enter "windows of 64" instructions verbs 64
  contest "Soft-RoCE instructions" "user-space instructions a message" || true
}
