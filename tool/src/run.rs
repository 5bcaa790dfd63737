//! `seqlane run`: starts a job on seqlane, and says what carried it.

use std::ffi::OsString;
use std::io;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Args, ValueHint};
use serde::Serialize;

use crate::check::Place;
use crate::job::{self, Carrier, Job, Launch, Lines, Setup, Traffic};
use crate::output::{self, Output};

#[derive(Args)]
pub struct Options {
    /// Print the plain command that would be run, and run nothing
    #[arg(long)]
    dry_run: bool,
    /// The job, such as: mpirun -n 8 ./app
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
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
    let job = Job::new(options.command)?;
    let launch = job.over_seqlane(!options.dry_run);
    launch.overruled.iter().for_each(|flag| output::note(format_args!("leaving out `{flag}`")));
    let outcome = if options.dry_run {
        output.text(&launch)?;
        None
    } else {
        Some(watch(&job, &launch, output)?)
    };
    let status = outcome.as_ref().map_or(0, |outcome| outcome.status);
    output.json(&Report { setup: job.setup(), launch: &launch, outcome })?;
    Ok(status.into())
}

fn watch(job: &Job, launch: &Launch, output: &Output) -> Result<Outcome> {
    let (mut command, (reader, writer)) = (launch.command(), io::pipe()?);
    command.stderr(writer);
    if output.is_json() {
        command.stdout(io::stderr());
    }
    let (mut lines, mut listener, shows_stats) = (Lines::default(), job.listener(), job.wants_stats());
    let mut failure = None;
    let mut pass_on = |piece: &[u8]| {
        let mut kept = Vec::new();
        lines.feed(piece, |line| {
            let own = listener.hear(line);
            kept.extend(if shows_stats { line } else { own });
        });
        // It is no reason to stop the job.
        failure = output::write_stderr(&kept).err().or(failure.take());
    };
    let ending = job::supervise(command, reader, &mut pass_on)?;
    pass_on(&[]);
    if let Some(error) = failure.filter(|_| ending.status.success()) {
        return Err(error).context("cannot write the job's standard error");
    }

    let traffic = listener.conclude();
    // A job that fails has not reached its summaries, and has its own last words.
    let has_finished = ending.status.success() && !ending.was_interrupted;
    let is_news = match traffic.carrier {
        Carrier::Tcp | Carrier::Both => true,
        Carrier::Unknown => has_finished,
        // Started by the launcher, as in a container, we see only one rank of many.
        Carrier::Seqlane | Carrier::Nothing => {
            has_finished && (job.has_launcher() || Place::find().is_none())
        }
    };
    if is_news {
        output::note(format_args!("{}: {traffic}", job.setup()));
    }
    Ok(Outcome { status: ending.code(), traffic })
}
