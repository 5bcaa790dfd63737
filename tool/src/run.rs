//! `seqlane run`: starts a job on seqlane, and says what carried it.

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, ValueHint};
use serde::Serialize;

use crate::job::{self, Carrier, Job, Launch, Lines, Listener, Setup, Traffic};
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
    let (mut lines, mut listener, shows_stats) = (Lines::default(), Listener::default(), job.wants_stats());
    let mut pass_on = |piece: &[u8]| {
        let mut kept = Vec::new();
        lines.feed(piece, |line| {
            let own = listener.hear(line);
            kept.extend(if shows_stats { line } else { own });
        });
        // A reader that has gone is no reason to stop the job.
        let _ = io::stderr().write_all(&kept);
    };
    let ending = job::supervise(command, reader, &mut pass_on)?;
    pass_on(&[]);

    let traffic = listener.conclude();
    // A job that fails has not reached its summaries, and has its own last words.
    let has_finished = ending.status.success() && !ending.was_interrupted;
    if has_finished || matches!(traffic.carrier, Carrier::Tcp | Carrier::Both) {
        output::note(format_args!("{}: {traffic}", job.setup()));
    }
    Ok(Outcome { status: ending.code(), traffic })
}
