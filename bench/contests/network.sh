# shellcheck shell=bash disable=SC2154,SC2034 # Its variables are shared with the files beside it.
# Contests on UDP and on Soft-RoCE.

# isolated LOSS COMMAND...: in a network of its own, with only a loopback of MTU 1500, which drops
# that percentage of datagrams.
isolated() {
  # shellcheck disable=SC2016 # The inner shell expands it.
  unshare --map-root-user --net bash -c 'ip link set lo mtu 1500 up && { (($0 == 0)) ||
    nft "table ip loss { chain input { type filter hook input priority 0;
      meta l4proto { udp, tcp } numgen random mod 100 < $0 drop; }; }"; } && exec "$@"' "$@"
}

bench_with_loss() {
  local within=(isolated 1)
  bench "$@"
}

# far_apart MTU COMMAND: runs it beside the namespaces of scripts/veth, which a round trip of 2 ms joins.
far_apart() {
  # shellcheck disable=SC2016 # The inner shell expands it.
  scripts/veth -- "$scratch/delay 1000 & until ip link show far >/dev/null 2>&1; do sleep 0.1; done
    mtu=$1"'; for end in a:near:1 b:far:2; do
      IFS=: read -r space link host <<<"$end"
      ip -n $space link set eth0 down
      ip link set $link netns $space && ip -n $space link set $link mtu $mtu txqueuelen 10000 up
      ip -n $space address add 10.2.0.$host/24 dev $link
    done; '"$2"
}

spinwire_far_apart() {
  local bench="$spinwire bench bandwidth --size 1MiB --duration 2s --fabric udp --format json"
  far_apart "$1" "export SPINWIRE_SIZE=2 SPINWIRE_ROOT=10.2.0.1:7000 SPINWIRE_KEY=k SPINWIRE_IDLE=sleep
    SPINWIRE_RANK=1 ip netns exec b $bench & SPINWIRE_RANK=0 ip netns exec a $bench" | figures_of bandwidth
}

tcp_far_apart() {
  far_apart "$1" "ip netns exec b iperf3 -s -1 >/dev/null & sleep 0.3; ip netns exec a iperf3 -c 10.2.0.2 -t 2 -l 1M -f m" |
    awk '/receiver/ { print $(NF - 2) / 8 }'
}

# Prints so many in a million of an incast's datagrams: those that were sent again.
incast() {
  "${within[@]}" "$spinwire" bench incast --ranks "$1" --fabric "$2" --duration 2s --format json 2>"$scratch/incast" |
    jq '.counters | 1e6 * .retransmits / .datagrams_sent'
}

# The same for those that the model NIC dropped.
incast_drops() {
  local within=(env MODEL_NIC_CARDS=depth=512 scripts/model-nic)
  incast 9 verbs >/dev/null
  awk '/^model NIC/ { print 1e6 * $3 / $(NF - 7) }' "$scratch/incast"
}

part_congestion() {
  local mtu
  need iperf3:iperf3:iperf3 jq:jq:jq ip:iproute2:iproute
  cc -O2 bench/peers/delay.c -o "$scratch/delay"
  enter spinwire incast_drops
  if contest "Incast, 9 ranks, model NIC" "drops in a million"; then show drops "$(median 0)" '<= 100'; fi
  enter spinwire incast 64 udp
  if contest "Incast, 64 ranks, UDP" "retransmits in a million"; then show retransmits "$(median 0)" '<= 10000'; fi
  for mtu in 1500 9000; do
    enter spinwire spinwire_far_apart $mtu
    enter TCP tcp_far_apart $mtu
    if contest "UDP bandwidth, round trip of 2 ms, MTU $mtu" MB/s; then
      show "spinwire / TCP" "$(median 0) / $(median 1)" '>= 0.9'
    fi
  done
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
