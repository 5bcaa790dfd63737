#!/usr/bin/env bash
# in_vm.sh SEQLANE SIZE COUNT: the guest's side of test_vm.py. It leaves the reports of verified transfers in $OUT.
set -euo pipefail
[[ ${OUT:-} == /run/out && -e /sys/class/net/nic0 ]] || { echo "this runs only inside mpi-harness/vm" >&2; exit 2; }
seqlane=$1 size=$2 count=$3
export SEQLANE_PEER_TIMEOUT=30 SEQLANE_STATS=1

transfer() { # name, operation, the client's namespace
  "$seqlane" bw --bind 10.77.0.1 >"$OUT/$1.server" 2>&1 &
  until grep -qs 'waiting for a client' "$OUT/$1.server" || ! kill -0 $!; do sleep 0.5; done
  ip netns exec "$3" "$seqlane" bw --json --op "$2" --verify -s "$size" -n "$count" -t 8 10.77.0.1 \
    >"$OUT/$1.json" 2>"$OUT/$1.client" || kill $! || true
  wait $! || true
}

ip netns attach near $$
ip netns add far
ip link set nic1 netns far
ip addr add 10.77.0.1/24 dev nic0
ip -n far addr add 10.77.0.2/24 dev nic1
ip link set nic0 up
ip -n far link set nic1 up
until ip -brief link show nic0 | grep -qw UP && ip -n far -brief link show nic1 | grep -q LOWER_UP; do sleep 0.5; done

transfer driver send far
tc -n far qdisc add dev nic1 root netem loss 3% duplicate 3% delay 2ms reorder 20%
transfer netem send far

modprobe rdma_rxe
rdma link add rxe0 type rxe netdev nic0
# The device's second GID is its IPv4 address.
SEQLANE_PROVIDER=verbs FI_VERBS_GID_IDX=1 transfer verbs put near
