//! The counters of each rail, for callers and for the summary at close.

use super::{Runtime, print_line};
use crate::engine::Error;
use crate::protocol::{Counters, RailState, Tally, WorstPeer};
use crate::time::Duration;
use crate::wire::RailAddress;

pub struct RailReport {
    pub interface: String,
    pub name: String,
    pub counters: Counters,
    pub rtt: Duration,
    pub packet_size: u16,
}

impl<T> Runtime<T> {
    pub fn rails(&self) -> Result<Vec<RailReport>, Error> {
        let report = |((interface, address), rail): ((&String, &RailAddress), &RailState)| RailReport {
            interface: interface.clone(),
            name: address.name.to_string(),
            counters: rail.counters,
            rtt: rail.rtt,
            packet_size: rail.packet_size,
        };
        self.inspect(|transport| {
            self.interfaces
                .iter()
                .zip(&transport.address().rails)
                .zip(transport.rails())
                .map(report)
                .collect()
        })
    }

    pub(super) fn print_summary(&self) -> Result<(), Error> {
        let label = self.inspect(|transport| transport.address().label.clone())?;
        print_line(format_args!("{label}: total: {}", self.counters()?));
        for RailReport { interface, name, counters, rtt, packet_size } in self.rails()? {
            let rtt = rtt.as_nanos().div_ceil(1000);
            print_line(format_args!(
                "{label}: rail {interface} {name}: {counters} rtt_us={rtt} packet_size={packet_size}"
            ));
        }
        let worst = self.inspect(|transport| transport.worst_peer())?;
        if let Some(WorstPeer { label: peer, tally: Tally { sent, resent } }) = worst {
            let percent = 100.0 * resent as f64 / sent as f64;
            print_line(format_args!(
                "{label}: worst peer: {peer}, with {resent} of {sent} segments resent ({percent:.1}%)"
            ));
        }
        Ok(())
    }
}
