//! `seqlane info`: what seqlane finds on this host, and beside each problem the command that mends it.

mod devices;
mod ethtool;
mod key;
mod mpis;
mod network;
mod open_mpi;
mod settings;

use std::fmt::{self, Display, Formatter};

use anyhow::{Result, ensure};
use serde::Serialize;

use self::key::Key;
use self::mpis::Mpis;
use self::network::Network;
pub use self::network::{mtu, offloads_udp};
use self::open_mpi::OpenMpi;
use self::settings::Listing;
use crate::output::{Output, printable, quoted};

#[derive(Serialize)]
struct Problem {
    /// seqlane cannot start, rather than being slower or unused.
    fatal: bool,
    what: String,
    mend: String,
}

#[derive(Default, Serialize)]
struct Problems(Vec<Problem>);

impl Problems {
    /// Once, however many addresses and interfaces share the cause.
    fn warn(&mut self, what: impl Display, mend: impl Display) {
        let what = what.to_string();
        if self.0.iter().all(|known| known.what != what) {
            self.0.push(Problem { fatal: false, what, mend: mend.to_string() });
        }
    }

    fn fail(&mut self, what: impl Display, mend: impl Display) {
        self.0.push(Problem { fatal: true, what: what.to_string(), mend: mend.to_string() });
    }

    fn are_fatal(&self) -> bool {
        self.0.iter().any(|problem| problem.fatal)
    }
}

#[derive(Serialize)]
struct Report {
    version: &'static str,
    wire_version: u8,
    #[serde(flatten)]
    network: Network,
    mpis: Mpis,
    open_mpi: OpenMpi,
    #[serde(flatten)]
    key: Key,
    #[serde(flatten)]
    settings: Listing,
    problems: Problems,
}

pub fn run(output: &Output) -> Result<()> {
    let mut problems = Problems::default();
    let (listed, mut settings) = settings::inspect(&mut problems);
    let key = Key::inspect(settings.as_mut(), &mut problems);
    let mpis = Mpis::inspect(&mut problems);
    let report = Report {
        version: env!("CARGO_PKG_VERSION"),
        wire_version: seqlane::wire::VERSION,
        network: Network::inspect(settings.as_ref(), &mut problems),
        open_mpi: OpenMpi::inspect(&mpis, &mut problems),
        mpis,
        key,
        settings: listed,
        problems,
    };
    output.report(&report)?;
    ensure!(!report.problems.are_fatal(), "seqlane cannot start on this host as it is set up");
    Ok(())
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "seqlane {}, wire version {}\n", self.version, self.wire_version)?;
        writeln!(f, "{}\n{}\n{}{}\n{}", self.network, self.mpis, self.open_mpi, self.key, self.settings)?;
        writeln!(f, "{}", if self.problems.0.is_empty() { "No problems found." } else { "Problems" })?;
        self.problems.0.iter().try_for_each(|Problem { fatal, what, mend }| {
            let severity = if *fatal { "error" } else { "warning" };
            writeln!(f, "  {severity}: {}\n    $ {}", printable(what), printable(mend))
        })
    }
}
