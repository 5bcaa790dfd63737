//! `seqlane lat` and `seqlane bw`: a handshake over TCP, then one round over seqlane for each size.

mod buffer;
mod control;
mod handshake;
mod measure;
mod options;
mod plan;
mod report;
mod session;

use anyhow::Result;
use seqlane::engine::Settings;
use seqlane::system::{self, Choices, Identity};
use seqlane::wire::Address;
use serde_json::Value;

use self::control::Control;
pub use self::handshake::Hello;
use self::handshake::Host;
use self::options::Options;
pub use self::options::{BandwidthOptions, LatencyOptions};
use self::plan::Test;
use self::report::{Report, Row, Summary};
use self::session::{Engine, Session, Station};
use crate::output::Output;

pub fn run(options: Options, output: &Output) -> Result<()> {
    let settings = settings(&options)?;
    let (provider, secret) = (settings.provider.clone(), system::load_secret(&settings)?);
    let engine = Engine::open(Identity::default(), settings)?;
    let (control, greeting) = match &options.common.host {
        Some(host) => (Control::connect(host, options.common.port, secret.as_ref())?, None),
        None => handshake::await_client(&options, secret.as_ref())
            .map(|(control, greeting)| (control, Some(greeting)))?,
    };
    let test = || {
        let host = Host::this(&engine, &provider, control.local_ip()?)?;
        let (mut session, mut report) = agree(&options, &control, engine, host, greeting)?;
        output.text(report.heading())?;
        // Proves the path, which is no part of any sample.
        session.flush()?;
        for (round, size) in report.plan.sizes().into_iter().enumerate() {
            session.begin_round(round);
            let row = run_round(&mut session, &options, &report.plan, size)?;
            output.text(report.text(&row))?;
            report.results.push(row);
        }
        output.json(&report)?;
        session.close()
    };
    test().inspect_err(|error| control.give_up(error))
}

fn settings(options: &Options) -> Result<Settings> {
    // Somebody is watching, and a blocked port should not take a minute to show.
    let ours = Choices::from_iter([("peer_timeout", "10")]);
    let device = options.common.device.iter().map(|device| ("if_include", device.as_str()));
    Ok(ours.under(Choices::of_host()?).under(device.collect()).settings()?)
}

/// `greeting` is the client's, if we are the server.
fn agree<'a>(
    options: &Options,
    control: &'a Control,
    engine: Engine,
    host: Host,
    greeting: Option<Value>,
) -> Result<(Session<'a>, Report)> {
    let request = greeting.map(|greeting| Hello::parse(greeting, control.other)).transpose()?;
    request.iter().try_for_each(|request| request.judge(&host, options))?;
    let plan = request.as_ref().map_or_else(|| options.plan(), |request| request.plan);
    let station = Station::new(engine, &plan)?;
    control.send(&Hello::new(host.clone(), options, &station.engine, station.region_key, plan))?;

    let (is_server, encrypted) =
        (request.is_some(), Address::parse(station.engine.address())?.fingerprint.is_some());
    let theirs = request.map_or_else(|| Hello::parse(control.receive()?, control.other), Ok)?;
    let session = Session::new(station, control, plan, &theirs.address, theirs.region)?;
    let (client, server) = if is_server { (theirs.host, host) } else { (host, theirs.host) };
    Ok((session, Report { plan, encrypted, client, server, results: Vec::new(), in_gbits: options.in_gbits }))
}

fn run_round(session: &mut Session, options: &Options, plan: &plan::Plan, size: usize) -> Result<Row> {
    let is_client = options.common.host.is_some();
    let (mut ours, mut histogram) = (Summary::default(), Vec::new());
    match plan.test {
        Test::Lat if is_client => {
            let (latency, buckets) = measure::latency(session, plan, size)?;
            ours.latency = Some(latency);
            if options.with_histogram {
                histogram = buckets;
            }
        }
        Test::Bw if is_client || plan.bidirectional => ours.flow = Some(measure::flow(session, plan, size)?),
        _ => session.serve()?,
    }
    ours.resends = session.end_round()?;
    let theirs = session.exchange(&ours)?;
    let (client, server) = if is_client { (ours, theirs) } else { (theirs, ours) };
    Row::new(plan.test, size, client, server, histogram)
}
