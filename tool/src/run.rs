//! `seqlane run`: starts a job on seqlane, and says what carried it.

use std::io;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;
use serde::Serialize;

use crate::check::Place;
use crate::job::{self, Carrier, Job, Launch, Setup, Traffic};
use crate::output::{self, Output};

/// A job that fails later has got past MPI_Init.
const START: Duration = Duration::from_secs(30);

#[derive(Args)]
pub struct Options {
    /// Print the plain command that would be run, and run nothing
    #[arg(long)]
    dry_run: bool,
    /// Let no other transport stand in for seqlane, and fail unless the ranks report that seqlane carried the job
    #[arg(long)]
    require: bool,
    #[command(flatten)]
    job: job::Options,
}

#[derive(Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    setup: Setup,
    #[serde(flatten)]
    launch: &'a Launch,
    #[serde(flatten)]
    outcome: Option<Outcome>,
}

#[derive(Serialize)]
struct Outcome {
    status: u8,
    #[serde(flatten)]
    traffic: Traffic,
}

pub fn run(options: Options, output: &Output) -> Result<ExitCode> {
    let job = Job::new(options.job, options.require)?;
    let has_way = job
        .check_way()
        .inspect_err(|why| output::note(format_args!("running without seqlane: {why}")))
        .is_ok();
    let collector = (!options.dry_run).then(|| job.collector()).transpose()?;
    let launch = job.over_seqlane(collector.as_ref())?;
    launch.overruled.iter().for_each(|flag| output::note(format_args!("leaving out `{flag}`")));
    let mut report = Report { setup: job.setup(), launch: &launch, outcome: None };
    let Some(collector) = collector else {
        output.text(&launch)?;
        return output.json(&report).map(|()| ExitCode::SUCCESS);
    };

    let mut command = launch.command();
    if output.is_json() {
        command.stdout(io::stderr());
    }
    let began = Instant::now();
    let ending = job::supervise(command, None, |_| {})?;
    // A job that fails has not made all its reports, and has its own last words.
    let has_finished = ending.status.success() && !ending.was_interrupted;
    // Started by the launcher, as in a container, we see only one rank of many.
    let is_whole_job = job.has_launcher() || Place::find().is_none();
    let traffic = collector.conclude(has_finished && is_whole_job)?;
    let is_amiss = match traffic.carrier {
        Carrier::Seqlane => false,
        Carrier::Nothing => is_whole_job && options.require,
        Carrier::Tcp | Carrier::Both | Carrier::Unknown => true,
    };
    if has_finished && has_way && (is_amiss || is_whole_job) {
        output::note(summary(&job, &traffic));
    }
    let has_failed_at_once = !ending.status.success() && !ending.was_interrupted && began.elapsed() < START;
    if has_failed_at_once && has_way && is_whole_job && traffic.ranks == 0 && job.is_script() {
        output::note(
            "if the script's MPI could not start, put `seqlane run` inside the script, before the launcher. It then \
             sees that MPI and the script's settings",
        );
    }
    let is_plain = matches!(traffic.carrier, Carrier::Tcp | Carrier::Both | Carrier::Unknown);
    let failure = if is_amiss && options.require {
        Some("of --require")
    } else {
        // A script can undo our settings. Otherwise only a firewall keeps reports away.
        (is_plain && job.has_key() && !job.shows_its_mpi())
            .then_some("there is a key, and the job may not have been encrypted")
    };
    let is_failure = failure
        .filter(|_| has_finished)
        .inspect(|why| output::note(format_args!("failing, because {why}")))
        .is_some();
    report.outcome = Some(Outcome { status: ending.code(), traffic });
    output.json(&report)?;
    Ok(if is_failure { ExitCode::FAILURE } else { ending.code().into() })
}

/// It names an MPI only if the command shows it, and a way into it only if the ranks took one.
fn summary(job: &Job, traffic: &Traffic) -> String {
    let setup = job.setup();
    let name = if traffic.carrier == Carrier::Seqlane { setup.describe() } else { setup.mpi };
    let name = name.map(|name| name + ": ").unwrap_or_default();
    let is_in_doubt = traffic.carrier == Carrier::Unknown && job.may_choose_its_mpi();
    let advice = if is_in_doubt { ". If the job chooses its own MPI, name that with --mpi" } else { "" };
    format!("{name}{traffic}{advice}")
}
