//! A job's command line: where its launcher and its program are, and what it already chooses.

use std::ffi::{OsStr, OsString};
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::library;

/// Debian and others add suffixes, as in `mpiexec.hydra`.
const MPI_LAUNCHERS: [&str; 4] = ["mpirun", "mpiexec", "orterun", "prterun"];
const MCA_FLAGS: [&str; 4] = ["--mca", "-mca", "--gmca", "-gmca"];

#[derive(Clone)]
pub struct Launcher {
    /// It may come after a wrapper, such as `time`.
    pub at: usize,
    pub path: PathBuf,
}

impl Launcher {
    pub fn is_srun(&self) -> bool {
        self.path.ends_with("srun")
    }
}

#[derive(Clone)]
pub struct Line {
    pub words: Vec<OsString>,
    pub launcher: Option<Launcher>,
    /// The MPI library of the first program in it that links one.
    pub library: Option<PathBuf>,
}

/// A flag of the launcher's that gives a variable, or an MCA parameter by its variable's name.
pub struct Assignment {
    pub words: Range<usize>,
    pub name: String,
    pub value: String,
}

/// Launchers look in the current folder too.
fn executable(word: &OsStr) -> Option<PathBuf> {
    which::which(word).or_else(|_| which::which(Path::new(".").join(word))).ok()
}

fn is_launcher(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name == "srun" || MPI_LAUNCHERS.contains(&name.split(['.', '-']).next().unwrap_or_default())
}

impl Line {
    pub fn read(words: Vec<OsString>) -> Line {
        let (mut launcher, mut library) = (None, None);
        for (at, path) in words.iter().enumerate().filter_map(|(at, word)| Some((at, executable(word)?))) {
            if !is_launcher(&path) {
                library = library::linked_by(&path);
            } else if launcher.is_none() {
                launcher = Some(Launcher { at, path });
            }
            if library.is_some() {
                break;
            }
        }
        Line { words, launcher, library }
    }

    /// Where the launcher's flags start: after it, and after each `:` that begins another program.
    pub fn flag_starts(&self) -> Vec<usize> {
        let Some(Launcher { at, .. }) = self.launcher else { return Vec::new() };
        (at..self.words.len()).filter(|&i| i == at || self.words[i] == ":").map(|i| i + 1).collect()
    }

    /// The places of the launcher's own flags. They end at the first executable that is no flag's value.
    pub fn flags(&self) -> Vec<usize> {
        let mut flags = Vec::new();
        for mut at in self.flag_starts() {
            while let Some(word) = self.words.get(at).filter(|&word| word != ":") {
                let text = word.to_string_lossy();
                if text.starts_with('-') {
                    flags.push(at);
                } else if executable(word).is_some() {
                    break;
                }
                at += 1 + self.known_values(at);
            }
        }
        flags
    }

    /// How many words belong to the flag at `at`, if they might be mistaken for the program.
    fn known_values(&self, at: usize) -> usize {
        let flag = self.words[at].to_string_lossy();
        let has_equals =
            || self.words.get(at + 1).is_some_and(|next| next.as_encoded_bytes().contains(&b'='));
        match &*flag {
            "-genv" | "-env" if has_equals() => 1,
            "-genv" | "-env" | "--prtemca" | "--pmixmca" => 2,
            flag if MCA_FLAGS.contains(&flag) => 2,
            flag if flag.starts_with("-launcher") || flag.starts_with("-bootstrap") => 1,
            _ => 0,
        }
    }

    pub fn assignments(&self) -> Vec<Assignment> {
        let text = |at: usize| self.words.get(at)?.to_str();
        let read = |at: usize| {
            let (count, name, value) = match (text(at)?, text(at + 1)?.split_once('=')) {
                ("-x" | "-genv" | "-env", Some((name, value))) => (2, name.into(), value),
                ("-genv" | "-env", None) => (3, text(at + 1)?.into(), text(at + 2)?),
                (flag, _) if MCA_FLAGS.contains(&flag) => {
                    (3, format!("OMPI_MCA_{}", text(at + 1)?), text(at + 2)?)
                }
                _ => return None,
            };
            Some(Assignment { words: at..at + count, name, value: value.into() })
        };
        self.flags().into_iter().filter_map(read).collect()
    }

    /// A variable's value as the job would have it: from the launcher's flags, or else from our environment.
    pub fn given(&self, name: &str) -> Option<String> {
        let flagged = self.assignments().into_iter().rfind(|assignment| assignment.name == name);
        let value = flagged.map(|assignment| assignment.value).or_else(|| std::env::var(name).ok());
        value.filter(|value| !value.trim().is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assigned(line: &str) -> Vec<String> {
        let words = line.split(' ').map(OsString::from).collect();
        let line = Line { words, launcher: Some(Launcher { at: 0, path: "mpirun".into() }), library: None };
        line.assignments().iter().map(|it| format!("{:?} {}={}", it.words, it.name, it.value)).collect()
    }

    #[test]
    fn each_launchers_way_to_set_a_variable_is_read() {
        assert_eq!(
            assigned("mpirun -n 2 --mca agent sh -x A=1=2 -x B -genv C 3 -launcher sh -env D=4 sh"),
            ["3..6 OMPI_MCA_agent=sh", "6..8 A=1=2", "10..13 C=3", "15..17 D=4"]
        );
    }

    #[test]
    fn a_programs_arguments_are_not_the_launchers() {
        assert_eq!(assigned("mpirun sh --mca btl tcp : -x A=1 sh -x B=2"), ["6..8 A=1"]);
        assert!(assigned("mpirun --mca btl").is_empty());
    }
}
