#!/usr/bin/env bash
# bond_in_vm.sh SEQLANE SIZE COUNT: transfers over a real bond and Linux's queueing disciplines, for test_vm_bond.py.
# The links are slow, so that they and not the emulated processor are the limit.
set -euo pipefail
[[ ${OUT:-} == /run/out && -e /sys/class/net/nic0 ]] || { echo "this runs only inside mpi-harness/vm" >&2; exit 2; }
seqlane=$1 size=$2 count=$3
export SEQLANE_PEER_TIMEOUT=30 SEQLANE_STATS=1 SEQLANE_IF_INCLUDE=10.77.0.0/24
modprobe --all bonding sch_netem sch_fq sch_fq_codel sch_tbf

connect() { # links
  local side leg
  for side in 1 2; do
    ip netns add "side$side"
    ip -n "side$side" link add bond type bond mode balance-xor xmit_hash_policy layer3+4
  done
  for leg in $(seq "$1"); do
    ip -n side1 link add "leg$leg" type veth peer name "leg$leg" netns side2
    for side in 1 2; do ip -n "side$side" link set "leg$leg" master bond; done
    tc -n side1 qdisc add dev "leg$leg" root handle 1: tbf rate 16mbit burst 24kb limit 256kb
  done
  for side in 1 2; do
    ip -n "side$side" addr add "10.77.0.$side/24" dev bond
    ip -n "side$side" link set bond address "02:00:00:00:00:0$side" up
    # ARP has a fixed link too, and would not survive its death.
    ip -n "side$side" neighbour add "10.77.0.$((3 - side))" lladdr "02:00:00:00:00:0$((3 - side))" dev bond
  done
}

transfer() { # name
  ip netns exec side2 "$seqlane" bw --bind 10.77.0.2 >"$OUT/$1.server" 2>&1 &
  until grep -qs 'waiting for a client' "$OUT/$1.server" || ! kill -0 $!; do sleep 0.5; done
  ip netns exec side1 "$seqlane" bw --json --verify -s "$size" -n "$count" 10.77.0.2 \
    >"$OUT/$1.json" 2>"$OUT/$1.client" || kill $! || true
  wait $! || true
  ip -n side1 -json -statistics link show master bond >"$OUT/$1.links"
  ip -all netns delete
}

connect 4
transfer bond

connect 2
# CoDel's times are stretched as the links are slowed.
for leg in 1 2; do tc -n side1 qdisc add dev "leg$leg" parent 1:1 fq_codel target 250ms interval 4s; done
transfer fair_bond

connect 1
tc -n side1 qdisc add dev leg1 parent 1:1 fq
transfer fq

for loss in 0 1; do
  connect 1
  tc -n side1 qdisc replace dev leg1 root netem delay 2ms 500us rate 16mbit loss "$loss%"
  transfer "netem$loss"
done
