//! A broadcast through the home folder, for launchers that offer no way of their own, such as a plain srun.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, ensure};

use super::PATIENCE;

/// Rank 0's file, which goes when this is dropped.
pub struct Note(PathBuf);

impl Drop for Note {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

pub fn broadcast(text: Option<&str>) -> Result<(String, Option<Note>)> {
    let parts = ["PMIX_NAMESPACE", "SLURM_JOB_ID", "SLURM_STEP_ID"].map(|name| env::var(name).ok());
    let job = parts[0].clone().or_else(|| Some(format!("{}.{}", parts[1].as_ref()?, parts[2].as_ref()?)));
    let job = job.context("this launcher offers no way to find the other ranks; use --hosts")?;
    let home = env::home_dir().context("there is no home folder in which to find the other ranks")?;
    let path = home.join(format!(".seqlane-check-{}", job.replace('/', "_")));
    if let Some(text) = text {
        let file = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&path);
        file.and_then(|mut file| writeln!(file, "{text}"))
            .with_context(|| format!("cannot write {}", path.display()))?;
        return Ok((text.into(), Some(Note(path))));
    }
    let start = Instant::now();
    loop {
        // Opening the folder makes NFS forget that the file was absent.
        let _ = fs::read_dir(&home);
        if let Some(text) = fs::read_to_string(&path).unwrap_or_default().strip_suffix('\n') {
            return Ok((text.into(), None));
        }
        ensure!(
            start.elapsed() < PATIENCE,
            "rank 0 has not written {}. If the hosts share no home folder, use srun --mpi=pmi2, or --hosts",
            path.display()
        );
        thread::sleep(Duration::from_millis(100));
    }
}
