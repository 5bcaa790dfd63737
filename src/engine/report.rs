//! The counters, for callers and for the summary at close.

use super::{Engine, Error, logger};
use crate::protocol::time::{MICROSECOND, Nanos};
use crate::protocol::{Counters, RailState};

pub struct RailReport {
    pub interface: String,
    pub name: String,
    pub counters: Counters,
    pub rtt: Nanos,
    pub packet_size: u16,
}

impl<T> Engine<T> {
    pub fn counters(&self) -> Result<Counters, Error> {
        Ok(self.lock()?.transport.rails().iter().map(|rail| rail.counters).sum())
    }

    pub fn rails(&self) -> Result<Vec<RailReport>, Error> {
        let mut state = self.lock()?;
        let interfaces: Vec<_> = state.interfaces().map(str::to_owned).collect();
        let names: Vec<_> =
            state.transport.address().rails.iter().map(|rail| rail.name.to_string()).collect();
        let rails = interfaces.into_iter().zip(names).zip(state.transport.rails());
        let report = |((interface, name), rail): (_, &mut RailState)| RailReport {
            interface,
            name,
            counters: rail.counters,
            rtt: rail.rtt,
            packet_size: rail.packet_size,
        };
        Ok(rails.map(report).collect())
    }

    pub(super) fn print_summary(&self, label: &str) -> Result<(), Error> {
        logger::print_line(&format_args!("{label}: total: {}", self.counters()?));
        for RailReport { interface, name, counters, rtt, packet_size } in self.rails()? {
            let rtt = rtt.div_ceil(MICROSECOND);
            logger::print_line(&format_args!(
                "{label}: rail {interface} {name}: {counters} rtt_us={rtt} packet_size={packet_size}"
            ));
        }
        Ok(())
    }
}
