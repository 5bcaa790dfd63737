//! A user's MPI job, as `seqlane run` and `seqlane compare` start it.
//!
//! `line` reads the command, and `target` decides which MPIs it may run. `recipe` has the variables for each of those,
//! and `launch` gets them to the ranks. The ranks report to the `collector`, and only that says what carried the job.

mod collector;
mod intel;
mod launch;
mod library;
mod line;
mod mpi;
mod ompi_info;
mod parameters;
mod process;
mod recipe;
mod slurm;
mod target;
mod traffic;
mod witness;

use std::ffi::OsString;
use std::path::{self, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use clap::{Args, ValueHint};
use seqlane::engine::Settings;
use seqlane::seal::Secret;
use seqlane::system::{key_path, load_secret};
use serde::Serialize;

pub use self::collector::Collector;
pub use self::intel::run_rank;
pub use self::launch::Launch;
pub use self::library::load_version;
pub use self::line::{Launcher, Line};
pub use self::mpi::{Mpi, Way};
pub use self::process::{supervise, without_signals};
pub use self::recipe::Baseline;
use self::recipe::Recipe;
pub use self::slurm::run_step;
use self::target::Target;
pub use self::traffic::{Carrier, Tally, Traffic};

#[derive(Args)]
#[group(id = "job")]
pub struct Options {
    /// The mpiexec of the MPI that a job script will choose, or the folder that it is installed in
    #[arg(long, value_name = "PATH", value_hint = ValueHint::AnyPath)]
    mpi: Option<PathBuf>,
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
    target: Target,
    key: Option<(PathBuf, Secret)>,
    /// No other transport may stand in for seqlane.
    is_strict: bool,
}

/// A job's MPI and seqlane's way into it, as far as its command shows them. A script shows neither.
#[derive(Serialize)]
pub struct Setup {
    pub mpi: Option<String>,
    plugin: Option<&'static str>,
}

impl Setup {
    /// Such as "MPICH 4.3.2, through the libfabric provider".
    pub fn describe(&self) -> Option<String> {
        let plugin = if self.plugin? == "btl" { "the BTL" } else { "the libfabric provider" };
        Some(format!("{}, through {plugin}", self.mpi.as_ref()?))
    }
}

impl Job {
    /// With a key, or if seqlane `is_required`, it fails for a job that seqlane cannot carry.
    pub fn new(Options { mpi, report_port, command: words }: Options, is_required: bool) -> Result<Job> {
        // One message here, and not one from each rank.
        Settings::gather([])?;
        which::which(&words[0]).ok().with_context(|| format!("cannot find the program {:?}", words[0]))?;
        let line = Line::read(words);
        let target = Target::of(&line, mpi.as_deref())?;
        let mut job =
            Job { report_port: report_port.unwrap_or(0), line, target, key: None, is_strict: is_required };

        let chosen = job.recipe().jobs_key_file();
        let settings = Settings::gather(chosen.as_deref().map(|file| ("key_file", file)))?;
        job.key = key_path(&settings).map(path::absolute).transpose()?.zip(load_secret(&settings)?);
        if let Some((path, _)) = &job.key {
            job.is_strict = true;
            job.target.check_likeliest().with_context(|| {
                format!("there is a key, {}, and the job would not be encrypted. SEQLANE_KEY_FILE=none allows that", path.display())
            })?;
        } else if is_required {
            job.check_way()?;
        }
        Ok(job)
    }

    pub fn has_key(&self) -> bool {
        self.key.is_some()
    }

    /// Fails if the job's MPI is known to have no way to seqlane.
    pub fn check_way(&self) -> Result<()> {
        self.target.check_way()
    }

    pub fn setup(&self) -> Setup {
        let seen = self.target.seen();
        let way = seen.and_then(|mpi| mpi.way().ok());
        let plugin = way.map(|way| if way == Way::Component { "btl" } else { "provider" });
        Setup { mpi: seen.map(Mpi::to_string), plugin }
    }

    pub fn has_launcher(&self) -> bool {
        self.line.launcher.is_some()
    }

    pub fn is_script(&self) -> bool {
        self.line.is_script()
    }

    pub fn shows_its_mpi(&self) -> bool {
        self.target.seen().is_some()
    }

    /// Whether only the job itself knows which MPI it runs.
    pub fn may_choose_its_mpi(&self) -> bool {
        matches!(self.target, Target::Any(_))
    }

    fn recipe(&self) -> Recipe<'_> {
        Recipe { line: &self.line, target: &self.target, is_strict: self.is_strict }
    }

    /// Whether ranks of one host would leave TCP aside.
    pub fn shares_memory_beside_tcp(&self) -> bool {
        self.recipe().shares_memory_beside_tcp()
    }

    /// The name of TCP's choice of interface, if the user has made only seqlane's.
    pub fn missing_tcp_interface(&self) -> Option<&'static str> {
        self.recipe().missing_tcp_interface()
    }

    /// Each run has its own, so that no late report counts for the next.
    pub fn collector(&self) -> Result<Collector> {
        Collector::open(self.report_port, self.key.as_ref().map(|(_, secret)| secret.clone()))
    }

    pub fn over_seqlane(&self, collector: Option<&Collector>) -> Result<Launch> {
        let key_file =
            self.key.as_ref().map(|(path, _)| path.to_str().context("the key's path is not UTF-8"));
        let variables =
            self.recipe().seqlane(collector.map(|it| it.address.as_str()), key_file.transpose()?)?;
        Ok(Launch::new(&self.line, self.target.only(), variables))
    }

    /// If seqlane slips in all the same, its ranks report it.
    pub fn over_baseline(&self, baseline: Baseline, collector: &Collector) -> Result<Launch> {
        let variables =
            Recipe { is_strict: false, ..self.recipe() }.baseline(baseline, &collector.address)?;
        Ok(Launch::new(&self.line, self.target.only(), variables))
    }
}

/// The standard output of a command that succeeds.
fn answer_of(command: &mut Command) -> Option<String> {
    let output = command.stdin(Stdio::null()).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).into_owned())
}
