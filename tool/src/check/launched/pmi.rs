//! A broadcast by PMI-1's lines of text, which the launchers of MPICH and Intel MPI speak, and `srun --mpi=pmi2`.

use std::env;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, ensure};

use super::PATIENCE;

/// `None` if the launcher does not speak it.
pub fn broadcast(text: Option<&str>) -> Option<Result<String>> {
    let descriptor = env::var("PMI_FD").ok()?.parse().ok().filter(|&descriptor| descriptor >= 0)?;
    // SAFETY: the launcher left this descriptor open for us, and it is borrowed only to be duplicated.
    let socket = unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned().ok()?;
    Some(exchange(socket.into(), text).context("cannot find rank 0 through the launcher's PMI"))
}

pub fn exchange(socket: UnixStream, text: Option<&str>) -> Result<String> {
    socket.set_read_timeout(Some(PATIENCE))?;
    let mut reader = BufReader::new(&socket);
    let mut ask = |command: &str, wanted: &str| {
        (&socket).write_all(format!("cmd={command}\n").as_bytes())?;
        let mut answer = String::new();
        reader.read_line(&mut answer)?;
        let field =
            |name| answer.split_whitespace().find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
        ensure!(field("rc").is_none_or(|code| code == "0"), "it answers {answer:?}");
        field(wanted).map(String::from).with_context(|| format!("it answers {answer:?}"))
    };
    ask("init pmi_version=1 pmi_subversion=1", "cmd")?;
    let key = format!("kvsname={} key=seqlane", ask("get_my_kvsname", "kvsname")?);
    if let Some(text) = text {
        ask(&format!("put {key} value={text}"), "cmd")?;
    }
    ask("barrier_in", "cmd")?;
    let value = ask(&format!("get {key}"), "value")?;
    ask("finalize", "cmd")?;
    Ok(value)
}
