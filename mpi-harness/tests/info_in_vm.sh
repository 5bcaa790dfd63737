#!/usr/bin/env bash
# info_in_vm.sh SEQLANE: the guest's side of test_vm.py's tests of `seqlane info`. It leaves the reports in $OUT.
set -euo pipefail
[[ ${OUT:-} == /run/out && -e /sys/class/net/nic0 ]] || { echo "this runs only inside mpi-harness/vm" >&2; exit 2; }
install "$1" /run/seqlane
ethtool=/run/ethtool
mv "$(command -v ethtool)" $ethtool

inspect() { # the report's name
  SEQLANE_IF_INCLUDE=br0 setpriv --reuid nobody --regid nogroup --clear-groups \
    env PATH=/nowhere /run/seqlane info --json >"$OUT/$1.json"
}

ip -batch - <<EOT
link add bond0 type bond mode 802.3ad
link set nic0 master bond0
link set nic1 master bond0
link set bond0 up
link add br0 up type bridge
link add vlan7 link bond0 master br0 up type vlan id 7
addr add 10.77.0.1/24 dev br0
addr add 10.77.0.2/24 dev br0
EOT
$ethtool -C nic1 rx-usecs 200
inspect before

grep -Eo 'sudo (ip|ethtool) [^"]*' "$OUT/before.json" | while read -r _ program arguments; do
  # shellcheck disable=SC2086
  "${program/ethtool/$ethtool}" $arguments
done
inspect after
