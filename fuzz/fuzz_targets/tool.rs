//! Any text into each parser of the command's: its messages, a job's command line, and what MPIs and jobs print.
//! The first byte picks the parser. Nothing here acts on what was parsed.
#![no_main]

use std::io::{self, Cursor, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use seqlane_tool::parsers::{
    Channel, Hello, Invitation, Launcher, Line, Mpi, Request, Tally, figure, pmi_exchange,
};
use serde_json::Value;

const PARSERS: [fn(&str); 8] =
    [hello, request, invitation, pmi_answers, reports, command_line, mpi_version, printed_figure];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some((&which, text)) = bytes.split_first() {
        PARSERS[usize::from(which) % PARSERS.len()](&String::from_utf8_lossy(text));
    }
});

/// Of `lat` and `bw`. It is given our version, without which nothing else would be read.
fn hello(text: &str) {
    let Ok(Value::Object(mut greeting)) = serde_json::from_str(text) else { return };
    greeting.insert("seqlane".into(), seqlane_tool::version().into());
    let Ok(Hello { plan, .. }) = Hello::parse(greeting.into(), "the fuzzer") else { return };
    plan.parameters();
    assert!(plan.check_limits().is_err() || plan.sizes().iter().all(|&size| size <= 64 << 20));
}

/// Of `check`, to an agent.
fn request(text: &str) {
    let mut channel = Channel::new(Cursor::new(text.to_owned()), io::sink());
    while let Ok(request) = channel.receive::<Request>(Duration::from_secs(60)) {
        channel.send(request).unwrap();
    }
}

fn invitation(text: &str) {
    if let Some(text) = Invitation::parse(text).map(|it| it.to_text()) {
        assert_eq!(Invitation::parse(&text).unwrap().to_text(), text);
    }
}

fn pmi_answers(text: &str) {
    let (ours, mut launcher) = UnixStream::pair().unwrap();
    launcher.write_all(text.as_bytes()).unwrap();
    launcher.shutdown(Shutdown::Write).unwrap();
    if let Ok(value) = pmi_exchange(ours, None) {
        assert!(text.contains(&format!("value={value}")));
    }
}

/// Of ranks, to `run` and `compare`.
fn reports(text: &str) {
    let mut tally = Tally::default();
    text.split('|').for_each(|report| tally.add(report));
    let traffic = tally.conclude(true);
    assert!(traffic.hosts <= traffic.ranks && traffic.resent_percent().is_finite());
    _ = traffic.to_string();
}

fn command_line(text: &str) {
    let launcher = Launcher { at: 0, path: text.split(' ').next().unwrap().into() };
    let line =
        Line { words: text.split(' ').map(Into::into).collect(), launcher: Some(launcher), library: None };
    line.has_flag(&["app"]);
    assert!(line.assignments().iter().all(|assignment| assignment.words.end <= line.words.len()));
}

fn mpi_version(text: &str) {
    if let Some(mpi) = Mpi::parse(text, Path::new("mpirun")) {
        assert!(text.contains(&mpi.version));
        _ = mpi.is_before_5();
    }
}

/// A label, a `|`, and a line of a job's output.
fn printed_figure(text: &str) {
    let Some((label, line)) = text.split_once('|') else { return };
    let Some(start) = figure::find(label, line) else { return };
    for kind in [figure::Kind::Time(None), figure::Kind::Time(Some(1e-3)), figure::Kind::Rate] {
        if let Ok(figure) = figure::read(kind, line, start) {
            assert!(figure.value > 0.0 && figure.in_unit_of(&figure).unwrap() == figure.value);
        }
    }
}
