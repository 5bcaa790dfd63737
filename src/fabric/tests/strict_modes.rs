//! What only hardware providers do.

use super::strict::{Fault, Modes, Strict};
use super::*;

#[test]
fn limits_come_from_the_provider() {
    let strict = Strict::new(Modes::BOTH_PREFIXES);
    let mut rail = open(&strict.provider(), LOOPBACK, 0).unwrap();
    assert_eq!((rail.max_datagram(), rail.room()), (strict::MAX_MESSAGE - strict::PREFIX, strict::DEPTH));
    assert_eq!(rail.receive_buffer(), strict::DEPTH * (rail.max_datagram() + 832));
    assert_eq!((rail.socket_address(), rail.wait_fd(), rail.offloads()), (None, None, Offloads::default()));
}

#[test]
fn error_entries_and_private_packets_cost_no_buffer() {
    let strict = Strict::new(Modes::BOTH_PREFIXES);
    let mut pair = Pair::on(&strict.provider(), LOOPBACK);
    let rounds = 3 * strict::DEPTH as u64;
    for _ in 0..rounds {
        for fault in [Fault::SendFails, Fault::ReceiveFails, Fault::PrivatePacket] {
            strict.spoil_next(fault);
            until("there is room", || pair.from.room() >= 2);
            pair.from.stage(pair.route, b"spoilt", &[]);
            pair.from.stage(pair.route, b"good", &[]);
            pair.from.flush();
            assert_eq!(pair.collect(1), [b"good"]);
        }
    }
    assert_eq!(pair.from.send_errors(), (rounds, Some(libc::EIO)));
}

#[test]
fn a_failure_at_any_step_of_opening_is_named_and_leaks_nothing() {
    let calls =
        ["fi_fabric", "fi_domain", "fi_av_open", "fi_cq_open", "fi_endpoint", "fi_enable", "fi_mr_reg"];
    for call in calls.into_iter().chain(["fi_getname", "fi_recvmsg"]) {
        let strict = Strict::new(Modes { failing_call: call, ..Modes::RECEIVE_PREFIX });
        let error = open(&strict.provider(), LOOPBACK, 0).err().unwrap().to_string();
        assert!(error.starts_with(&format!("{call} failed: Cannot allocate memory")), "{error}");
    }
}
