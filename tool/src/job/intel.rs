//! Activating Intel MPI replaces the search path for providers. So a script's launcher starts each rank through us, and
//! we put our folder back. On a host that lacks this program, that launcher ends the job and names the host.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use seqlane::system::host_name;

use super::recipe::mend_providers;
use crate::installed;

/// A command to put before each rank's, and after a colon, for which ranks.
pub const WRAPPER: &str = "I_MPI_GTOOL";

/// `None` if our path cannot be written there: the launcher knows no quotes, and a remote shell reads it again.
pub fn wrapper() -> Option<String> {
    let program = installed::program().ok()?.into_os_string().into_string().ok()?;
    let is_plain = program.chars().all(|c| c.is_alphanumeric() || "/._-+".contains(c));
    is_plain.then(|| format!("{program} rank --:all"))
}

/// Becomes the rank.
pub fn run_rank(program: OsString, arguments: Vec<OsString>) -> Result<()> {
    let mut command = Command::new(&program);
    mend_providers(&mut command).with_context(|| format!("on host {}", host_name()))?;
    let error = command.args(arguments).exec();
    Err(error).with_context(|| format!("cannot start {program:?} on host {}", host_name()))
}
