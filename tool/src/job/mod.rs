//! A user's MPI job, as `seqlane run` and `seqlane compare` start it.

mod launch;
mod library;
mod line;
mod mpi;
mod process;
mod recipe;
mod traffic;

use std::ffi::OsString;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use seqlane::engine::Settings;
use serde::Serialize;

pub use self::launch::Launch;
pub use self::library::load_version;
use self::line::Line;
use self::mpi::Mpi;
pub use self::process::supervise;
use self::recipe::{Plugin, Recipe};
pub use self::traffic::{Carrier, Lines, Listener, Traffic};

pub struct Job {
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
    /// `words` is not empty.
    pub fn new(words: Vec<OsString>) -> Result<Job> {
        // One message here, and not one from each rank.
        Settings::gather([])?;
        which::which(&words[0]).ok().with_context(|| format!("cannot find the program {:?}", words[0]))?;
        let line = Line::read(words);
        let mpi = Mpi::of(&line)?;
        Ok(Job { recipe: Recipe::new(&mpi, &line)?, line, mpi })
    }

    pub fn setup(&self) -> Setup {
        Setup { mpi: self.mpi.to_string(), plugin: self.recipe.plugin }
    }

    pub fn has_launcher(&self) -> bool {
        self.line.launcher.is_some()
    }

    /// Whether ranks of one host would leave TCP aside. Open MPI's mtl/ofi gives seqlane their messages too.
    pub fn shares_memory_beside_tcp(&self) -> bool {
        self.recipe.tcp.get("OMPI_MCA_btl").is_some_and(|btls| btls != "self,tcp")
    }

    /// The name of TCP's choice of interface, if the user has made only seqlane's.
    pub fn missing_tcp_interface(&self) -> Option<&'static str> {
        self.recipe.plugin.missing_tcp_interface(self.mpi.family, &self.line)
    }

    pub fn listener(&self) -> Listener {
        Listener::new(self.recipe.plugin == Plugin::Btl)
    }

    /// Whether the user has turned the `stats` setting on.
    pub fn wants_stats(&self) -> bool {
        let given =
            [self.recipe.plugin, Plugin::Provider].map(|plugin| self.line.given(&plugin.variable("stats")));
        let settings =
            given.iter().flatten().next().map(|value| Settings::gather([("stats", value.as_str())]));
        settings.is_some_and(|settings| settings.is_ok_and(|settings| settings.stats))
    }

    /// `reports`: the ranks print what a [`Listener`] needs.
    pub fn over_seqlane(&self, reports: bool) -> Launch {
        let mut variables = self.recipe.seqlane.clone();
        if reports {
            // Every rank must report, also where a flag asks it of one program only.
            let name = self.recipe.plugin.variable("stats");
            let value = self.line.given(&name).filter(|_| self.wants_stats());
            variables.insert(name, value.unwrap_or("on".into()));
        }
        Launch::new(&self.line, self.mpi.family, variables)
    }

    /// If seqlane slips in all the same, its ranks report it.
    pub fn over_tcp(&self) -> Launch {
        let mut variables = self.recipe.tcp.clone();
        variables.insert(self.recipe.plugin.variable("stats"), "on".into());
        Launch::new(&self.line, self.mpi.family, variables)
    }
}

/// The standard output of a command that succeeds.
fn answer_of(command: &mut Command) -> Option<String> {
    let output = command.stdin(Stdio::null()).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).into_owned())
}
