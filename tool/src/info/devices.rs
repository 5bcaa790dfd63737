//! The bonds and NICs under an interface, and those of their settings that hold UDP back.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use super::ethtool::{self, Coalescing};
use super::{Problems, quoted};

/// This fixed delay would be several times the latency of a small message.
const HEAVY_COALESCING_US: u32 = 50;
/// The least that Intel's drivers take as a time. To them smaller numbers are modes, or errors.
const LIGHT_COALESCING_US: u32 = 10;

pub fn inspect(interface: &str, is_ipv6: bool, uses_udp: bool, problems: &mut Problems) {
    let net = Path::new("/sys/class/net");
    for name in stack(net, interface) {
        let folder = net.join(&name);
        if let Some(bond) = Bond::read(&folder) {
            bond.judge(&name, problems);
        }
        let queues = entries(&folder.join("queues"), "rx-").len();
        if uses_udp {
            judge_hash(&name, is_ipv6, queues, ethtool::hashes_udp_ports(&name, is_ipv6), problems);
        }
        if let Some(coalescing) = ethtool::coalescing(&name) {
            judge_coalescing(&name, coalescing, problems);
        }
    }
}

/// The names in `folder` that start with `prefix`, without it.
fn entries(folder: &Path, prefix: &str) -> Vec<String> {
    let names = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.file_name());
    names.filter_map(|name| Some(name.to_str()?.strip_prefix(prefix)?.to_owned())).collect()
}

/// The device of `interface`, which may be an alias such as `eth0:1`, and all the devices below it.
fn stack(net: &Path, interface: &str) -> BTreeSet<String> {
    let device = interface.split_once(':').map_or(interface, |(device, _)| device);
    let (mut found, mut waiting) = (BTreeSet::new(), vec![device.to_owned()]);
    while let Some(name) = waiting.pop() {
        if found.insert(name.clone()) {
            waiting.extend(entries(&net.join(name), "lower_"));
        }
    }
    found
}

struct Bond {
    mode: String,
    policy: String,
    balances_by_load: bool,
    links: usize,
}

impl Bond {
    fn read(folder: &Path) -> Option<Bond> {
        // Each file holds a name and then its number, as in "802.3ad 4".
        let first_word = |file| {
            let text = fs::read_to_string(folder.join("bonding").join(file)).ok()?;
            text.split_whitespace().next().map(String::from)
        };
        Some(Bond {
            mode: first_word("mode")?,
            policy: first_word("xmit_hash_policy")?,
            balances_by_load: first_word("tlb_dynamic_lb").is_none_or(|word| word != "0"),
            links: entries(folder, "lower_").len(),
        })
    }

    fn judge(&self, name: &str, problems: &mut Problems) {
        let Bond { mode, policy, balances_by_load, links } = self;
        let follows_policy = match mode.as_str() {
            "802.3ad" | "balance-xor" | "balance-tlb" => true,
            "balance-alb" => !balances_by_load,
            _ => false,
        };
        if follows_policy && *links > 1 && !policy.ends_with("3+4") {
            problems.warn(
                format!(
                    "{name} picks a cable by {policy}, which ignores ports, so all that goes to one host takes \
                     one of its {links} cables; the switch must hash ports too"
                ),
                format!("sudo ip link set dev {} type bond xmit_hash_policy layer3+4", quoted(name)),
            );
        }
    }
}

fn judge_hash(name: &str, is_ipv6: bool, queues: usize, hashes_ports: Option<bool>, problems: &mut Problems) {
    if queues > 1 && hashes_ports == Some(false) {
        let flow = if is_ipv6 { "udp6" } else { "udp4" };
        problems.warn(
            format!(
                "{name} does not hash the ports of {flow}, so all that comes from one host takes one of its \
                 {queues} receive queues, and one core"
            ),
            format!("sudo ethtool -N {} rx-flow-hash {flow} sdfn", quoted(name)),
        );
    }
}

/// An adaptive NIC shortens its delay by itself while packets are few.
fn judge_coalescing(name: &str, coalescing: Coalescing, problems: &mut Problems) {
    let Coalescing { microseconds, frames, is_adaptive } = coalescing;
    if microseconds >= HEAVY_COALESCING_US && frames != 1 && !is_adaptive {
        problems.warn(
            format!(
                "{name} coalesces interrupts for {microseconds} µs, which a small message may have to wait"
            ),
            format!("sudo ethtool -C {} rx-usecs {LIGHT_COALESCING_US}", quoted(name)),
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mends(judge: impl FnOnce(&mut Problems)) -> Vec<String> {
        let mut problems = Problems::default();
        judge(&mut problems);
        problems.0.into_iter().map(|problem| problem.mend).collect()
    }

    #[test]
    fn a_bond_is_named_only_where_its_policy_picks_the_link_and_ignores_ports() {
        let is_named = |mode: &str, policy: &str, balances_by_load, links| {
            let bond = Bond { mode: mode.into(), policy: policy.into(), balances_by_load, links };
            !mends(|problems| bond.judge("bond0", problems)).is_empty()
        };
        for mode in ["802.3ad", "balance-xor", "balance-tlb"] {
            for policy in ["layer2", "layer2+3", "encap2+3", "vlan+srcmac"] {
                assert!(
                    is_named(mode, policy, true, 2) && !is_named(mode, policy, true, 1),
                    "{mode} {policy}"
                );
            }
            assert!(!is_named(mode, "layer3+4", true, 2) && !is_named(mode, "encap3+4", true, 2), "{mode}");
        }
        for mode in ["active-backup", "balance-rr", "broadcast", "balance-alb"] {
            assert!(!is_named(mode, "layer2", true, 2), "{mode}");
        }
        assert!(is_named("balance-alb", "layer2", false, 2));
    }

    #[test]
    fn a_bond_and_its_nics_are_found_under_a_bridge_and_a_vlan() {
        let net = tempfile::tempdir().unwrap();
        let layers = ["br0/lower_bond0.7", "bond0.7/lower_bond0", "bond0/lower_eth0", "bond0/lower_eth1"];
        for folder in layers.into_iter().chain(["bond0/bonding", "bond0/upper_bond0.8", "br1/lower_eth2"]) {
            fs::create_dir_all(net.path().join(folder)).unwrap();
        }
        assert_eq!(Vec::from_iter(stack(net.path(), "br0:1")), ["bond0", "bond0.7", "br0", "eth0", "eth1"]);

        fs::write(net.path().join("bond0/bonding/mode"), "802.3ad 4\n").unwrap();
        fs::write(net.path().join("bond0/bonding/xmit_hash_policy"), "layer2+3 2\n").unwrap();
        let bond = Bond::read(&net.path().join("bond0")).unwrap();
        let mend = "sudo ip link set dev bond0 type bond xmit_hash_policy layer3+4";
        assert_eq!(mends(|problems| bond.judge("bond0", problems)), [mend]);
        assert!(Bond::read(&net.path().join("br0")).is_none());
    }

    #[test]
    fn a_hash_without_ports_matters_only_among_several_queues() {
        let judge =
            |is_ipv6, queues, hashes| mends(|problems| judge_hash("eth0", is_ipv6, queues, hashes, problems));
        assert_eq!(judge(false, 2, Some(false)), ["sudo ethtool -N eth0 rx-flow-hash udp4 sdfn"]);
        assert_eq!(judge(true, 2, Some(false)), ["sudo ethtool -N eth0 rx-flow-hash udp6 sdfn"]);
        for (queues, hashes) in [(1, Some(false)), (8, Some(true)), (8, None)] {
            assert!(judge(false, queues, hashes).is_empty(), "{queues} {hashes:?}");
        }
    }

    #[test]
    fn coalescing_is_heavy_only_if_a_lone_packet_waits_long() {
        let judge = |microseconds, frames, is_adaptive| {
            mends(|problems| {
                judge_coalescing("eth0", Coalescing { microseconds, frames, is_adaptive }, problems)
            })
        };
        assert_eq!(judge(50, 0, false), ["sudo ethtool -C eth0 rx-usecs 10"]);
        assert_eq!(judge(200, 64, false).len(), 1);
        assert!([judge(49, 0, false), judge(200, 1, false), judge(200, 64, true)].iter().all(Vec::is_empty));
    }
}
