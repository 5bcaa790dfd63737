//! A user's MPI job, as `seqlane run` and `seqlane compare` start it.

mod collector;
mod launch;
mod library;
mod line;
mod mpi;
mod process;
mod recipe;
mod traffic;
mod witness;

use std::ffi::OsString;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use clap::{Args, ValueHint};
use seqlane::engine::Settings;
use serde::Serialize;

pub use self::collector::Collector;
pub use self::launch::Launch;
pub use self::library::load_version;
pub use self::line::{Launcher, Line};
pub use self::mpi::Mpi;
pub use self::process::{supervise, without_signals};
use self::recipe::{Plugin, Recipe, Variables};
pub use self::traffic::{Carrier, Tally, Traffic};

#[derive(Args)]
#[group(id = "job")]
pub struct Options {
    /// The TCP port on which the ranks report what they carried; by default any that is free
    #[arg(long, value_name = "PORT")]
    report_port: Option<u16>,
    /// The job, such as: mpirun -n 8 ./app
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

pub struct Job {
    report_port: u16,
    line: Line,
    mpi: Mpi,
    recipe: Recipe,
}

/// How a report names a job's MPI, and seqlane's way into it.
#[derive(Serialize)]
pub struct Setup {
    mpi: String,
    plugin: Plugin,
}

impl std::fmt::Display for Setup {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let plugin = if self.plugin == Plugin::Btl { "the BTL" } else { "the libfabric provider" };
        write!(f, "{}, through {plugin}", self.mpi)
    }
}

impl Job {
    pub fn new(Options { report_port, command: words }: Options) -> Result<Job> {
        // One message here, and not one from each rank.
        Settings::gather([])?;
        which::which(&words[0]).ok().with_context(|| format!("cannot find the program {:?}", words[0]))?;
        let line = Line::read(words);
        let mpi = Mpi::of(&line)?;
        Ok(Job { report_port: report_port.unwrap_or(0), recipe: Recipe::new(&mpi, &line)?, line, mpi })
    }

    pub fn setup(&self) -> Setup {
        Setup { mpi: self.mpi.to_string(), plugin: self.recipe.plugin }
    }

    pub fn has_launcher(&self) -> bool {
        self.line.launcher.is_some()
    }

    /// Whether ranks of one host would leave TCP aside.
    pub fn shares_memory_beside_tcp(&self) -> bool {
        self.recipe.tcp.get("OMPI_MCA_btl").is_some_and(|btls| btls != "self,tcp")
    }

    /// The name of TCP's choice of interface, if the user has made only seqlane's.
    pub fn missing_tcp_interface(&self) -> Option<&'static str> {
        self.recipe.plugin.missing_tcp_interface(self.mpi.family, &self.line)
    }

    /// Each run has its own, so that no late report counts for the next.
    pub fn collector(&self) -> Result<Collector> {
        Collector::open(self.report_port)
    }

    pub fn over_seqlane(&self, collector: Option<&Collector>) -> Launch {
        self.launch(self.recipe.seqlane.clone(), collector)
    }

    /// If seqlane slips in all the same, its ranks report it.
    pub fn over_tcp(&self, collector: &Collector) -> Launch {
        self.launch(self.recipe.tcp.clone(), Some(collector))
    }

    fn launch(&self, mut variables: Variables, collector: Option<&Collector>) -> Launch {
        variables.extend(collector.map(|it| (self.recipe.plugin.variable("report_to"), it.address.clone())));
        let mut launch = Launch::new(&self.line, self.mpi.family, variables);
        let is_srun = self.line.launcher.as_ref().is_some_and(Launcher::is_srun);
        if let Some(folder) = self.mpi.pmix_components().filter(|_| !is_srun) {
            launch.keep_pmix_path(&folder);
        }
        launch
    }
}

/// The standard output of a command that succeeds.
fn answer_of(command: &mut Command) -> Option<String> {
    let output = command.stdin(Stdio::null()).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).into_owned())
}
