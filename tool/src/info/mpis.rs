//! Each MPI that is at hand, and how `seqlane run` would reach it.

use std::fmt::{self, Display, Formatter};
use std::path::PathBuf;

use serde::Serialize;

use super::Problems;
use crate::job::{Mpi, Way};
use crate::output::Table;

#[derive(Serialize)]
struct Found {
    name: String,
    launcher: PathBuf,
    way: Option<Way>,
}

#[derive(Serialize)]
pub struct Mpis(Vec<Found>);

impl Mpis {
    pub fn inspect(problems: &mut Problems) -> Mpis {
        const MEND: &str = "pip install mpich  # or: sudo apt install openmpi-bin";
        let mut describe = |mpi: Mpi| Found {
            way: mpi.way().inspect_err(|obstacle| problems.warn(obstacle, MEND)).ok(),
            name: mpi.to_string(),
            launcher: mpi.file,
        };
        let found: Vec<_> = Mpi::at_hand().into_iter().map(&mut describe).collect();
        if found.is_empty() {
            problems.warn("no MPI is on PATH, or in the active virtual or conda environment", MEND);
        }
        Mpis(found)
    }

    /// One whose launcher does not answer is taken to be like most.
    pub fn way_into_open_mpi(&self, version: &str) -> Option<Way> {
        let name = format!("Open MPI {version}");
        self.0.iter().find(|found| found.name == name).map_or(Some(Way::Component), |found| found.way)
    }
}

impl Display for Mpis {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return writeln!(f, "MPIs\n  none");
        }
        let mut table = Table::new(["MPI", "launcher", "seqlane run reaches it"]);
        for Found { name, launcher, way } in &self.0 {
            let way = match way {
                Some(Way::Component) => "through the component",
                Some(Way::BtlOfi) => "through btl/ofi and the libfabric provider",
                Some(Way::Provider) => "through the libfabric provider",
                None => "in no way",
            };
            table.push([name.clone(), launcher.display().to_string(), way.into()]);
        }
        write!(f, "MPIs\n{table}")
    }
}
