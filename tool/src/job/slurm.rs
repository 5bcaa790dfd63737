//! srun passes its whole environment on, unless a flag or a variable lists what to pass. Ours are added to such lists.

use std::env;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use super::line::{Launcher, Line};
use super::recipe::mend_providers;
use crate::installed;
use crate::output::quoted;

const LISTS: [&str; 2] = ["SLURM_EXPORT_ENV", "SRUN_EXPORT_ENV"];

/// An item that gives one of `names` a value would beat ours.
fn widened(list: &str, names: &[&str]) -> String {
    let is_kept = |item: &&str| {
        let name = item.split('=').next().unwrap_or_default();
        !names.contains(&name) && !["NONE", "NIL", ""].contains(&name.to_uppercase().as_str())
    };
    let kept: Vec<_> = list.split(',').filter(is_kept).collect();
    let has_all = kept.iter().any(|item| item.eq_ignore_ascii_case("ALL"));
    [&kept[..], if has_all { &[][..] } else { names }].concat().join(",")
}

/// Changes the `words` of an srun, and returns the variables to start it with.
pub fn export(line: &Line, words: &mut [OsString], names: &[&str]) -> Vec<(String, String)> {
    for (at, list) in line.exports() {
        let flag = if words[at].as_encoded_bytes().starts_with(b"--export=") { "--export=" } else { "" };
        words[at] = format!("{flag}{}", widened(&list, names)).into();
    }
    LISTS.iter().filter_map(|&name| Some((name.into(), widened(&env::var(name).ok()?, names)))).collect()
}

/// An `srun` for the front of a script's PATH, which passes each step through [`run_step`].
pub struct StandIn(TempDir);

impl StandIn {
    /// `None` where there is no Slurm. The folder is under the user's home, because the PATH may travel to other
    /// hosts, where anyone could make one of the same name in /tmp.
    pub fn new(names: &[&str]) -> Option<StandIn> {
        which::which("srun").ok()?;
        let caches = env::home_dir()?.join(".cache");
        fs::create_dir_all(&caches).ok()?;
        let folder = tempfile::Builder::new().prefix("seqlane-").tempdir_in(caches).ok()?;
        let words = [installed::program().ok()?.to_str()?, "step", folder.path().to_str()?, &names.join(",")]
            .map(quoted);
        let mut file =
            File::options().write(true).create_new(true).mode(0o700).open(folder.path().join("srun")).ok()?;
        writeln!(file, "#!/bin/bash -p\nexec {} -- \"$@\"", words.join(" ")).ok()?;
        Some(StandIn(folder))
    }

    pub fn search_path(&self) -> Option<OsString> {
        let rest = env::var_os("PATH")?;
        env::join_paths([self.0.path().to_owned()].into_iter().chain(env::split_paths(&rest))).ok()
    }
}

/// Becomes the srun that the stand-in in `folder` hides, with `names` exported.
pub fn run_step(folder: &Path, names: &str, arguments: Vec<OsString>) -> Result<()> {
    let search = env::var_os("PATH").unwrap_or_default();
    let search = env::join_paths(env::split_paths(&search).filter(|it| it != folder))?;
    let path = which::which_in("srun", Some(&search), ".").context("cannot find srun")?;
    let mut words = [vec![path.clone().into()], arguments].concat();
    let line = Line { words: words.clone(), launcher: Some(Launcher { at: 0, path }), library: None };
    let names: Vec<_> = names.split(',').filter(|name| env::var_os(name).is_some()).collect();
    let lists = export(&line, &mut words, &names);
    let mut command = Command::new(&words[0]);
    if names.contains(&"FI_PROVIDER") && env::var_os("I_MPI_ROOT").is_some() {
        mend_providers(&mut command)?;
    }
    let error = command.args(&words[1..]).envs(lists).env("PATH", search).exec();
    Err(error).with_context(|| format!("cannot start {:?}", words[0]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_list_passes_our_values() {
        let lists = ["NONE", "", "HOME,A=1", "all", "ALL,B=other,C=2", "nil"];
        let expected = ["B", "B", "HOME,A=1,B", "all", "ALL,C=2", "B"];
        assert_eq!(lists.map(|list| widened(list, &["B"])), expected);
    }
}
