//! The `seqlane` command. `docs/tool.md` is its manual.

mod check;
mod cipher;
mod compare;
mod generate;
mod info;
mod installed;
mod job;
mod keygen;
mod output;
mod perf;
mod run;
mod sim;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use crate::output::Output;

/// What reads the words of other programs. It is visible only so that `fuzz/` can drive it.
pub mod parsers {
    pub use crate::check::{Channel, Invitation, Request, pmi_exchange};
    pub use crate::compare::figure;
    pub use crate::job::{Launcher, Line, Mpi, Tally};
    pub use crate::perf::Hello;
}

/// Run MPI jobs on seqlane, compare it with TCP, and check hosts and networks.
///
/// Settings come from settings.toml and SEQLANE_* variables; `seqlane info` lists them.
/// The exit status is 0 on success, 1 on failure, and 2 for a wrong command line.
#[derive(Parser)]
#[command(name = "seqlane", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print the report as one JSON object
    #[arg(long, global = true, display_order = 100)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Run an MPI job on seqlane, and say what carried it
    ///
    /// Finds out which MPI the job uses, and sets what that needs on every host.
    /// Output, signals and the exit status are the job's.
    Run(run::Options),
    /// Run an MPI job over its own transport and over seqlane by turns, and compare the times
    Compare(compare::Options),
    /// Measure every pair of hosts, with TCP beside seqlane, and name the host or link at fault
    ///
    /// Starts itself on each of --hosts, where it must be installed at the same path. Without
    /// --hosts it runs under mpirun or srun. The exit status is 1 if something is at fault.
    Check(check::Options),
    /// Show what seqlane finds on this host, and how to mend what is wrong
    Info,
    /// Make a key, with which all that seqlane carries for you is encrypted
    ///
    /// Only you can read the file, and an existing one is never overwritten. Every host needs the same key.
    Keygen {
        /// Where to write it [default: seqlane/key in your configuration folder]
        path: Option<PathBuf>,
    },
    /// Measure latency between two hosts, like ib_send_lat
    Lat(perf::LatencyOptions),
    /// Measure bandwidth between two hosts, like ib_send_bw
    Bw(perf::BandwidthOptions),
    /// Run seqlane's protocol over a simulated fabric
    Sim(sim::Options),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write man pages and completion scripts under PREFIX/share
    #[command(hide = true)]
    Generate { prefix: PathBuf },
    /// Print how fast this host seals and opens large messages
    #[command(hide = true)]
    Cipher,
    /// Take part in a check, on standard input and output
    #[command(hide = true)]
    Agent,
    /// Print what an MPI library says of itself
    #[command(hide = true)]
    Identify { library: PathBuf },
    /// Stand in for srun, in a job script
    #[command(hide = true)]
    Step { folder: PathBuf, names: String, arguments: Vec<OsString> },
    /// Start a rank of Intel MPI, in a job script
    #[command(hide = true)]
    Rank { program: OsString, arguments: Vec<OsString> },
}

fn run(command: Command, output: &Output) -> Result<ExitCode> {
    match command {
        Command::Run(options) => return run::run(options, output),
        Command::Compare(options) => compare::run(options, output),
        Command::Check(options) => return check::run(options, output),
        Command::Cipher => output::print(cipher::measure()?),
        Command::Agent => check::serve(),
        Command::Info => info::run(output),
        Command::Keygen { path } => keygen::run(path, output),
        Command::Lat(options) => perf::run(options.into(), output),
        Command::Bw(options) => perf::run(options.into(), output),
        Command::Sim(options) => sim::run(options, output),
        Command::Completions { shell } => output::print(generate::completions(shell, &Cli::command())?),
        Command::Generate { prefix } => generate::write_all(Cli::command(), &prefix),
        Command::Identify { library } => output::print(job::load_version(&library)?),
        Command::Rank { program, arguments } => job::run_rank(program, arguments),
        Command::Step { folder, names, arguments } => job::run_step(&folder, &names, arguments),
    }?;
    Ok(ExitCode::SUCCESS)
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let output = Output::new(cli.json);
    match run(cli.command, &output) {
        Ok(status) => status,
        Err(error) => {
            output.fail(&error);
            ExitCode::FAILURE
        }
    }
}

/// What two ends must agree on.
pub fn version() -> String {
    format!("{} (wire {})", env!("CARGO_PKG_VERSION"), seqlane::wire::VERSION)
}

/// Reads a size such as 4096, 64KiB or 1MB.
fn parse_size(text: &str) -> Result<u64, &'static str> {
    let size: bytesize::ByteSize =
        text.trim().parse().map_err(|_| "expected a size such as 4096 or 64KiB")?;
    Ok(size.as_u64())
}
