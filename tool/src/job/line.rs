//! A job's command line: where its launcher and its program are, and what it already chooses.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::library;

const MPI_LAUNCHERS: [&str; 4] = ["mpirun", "mpiexec", "orterun", "prterun"];
/// What packages add to those names beside numbers, as in `mpiexec.hydra`.
const SUFFIXES: [&str; 5] = ["gforker", "hydra", "mpich", "mvapich", "openmpi"];
/// These start the rest of their words as they are, in our environment. Any other program may choose its own MPI.
const WRAPPERS: &str = "chrt env ionice nice nohup numactl perf prlimit salloc setarch setsid stdbuf strace taskset time timeout";
const MCA_FLAGS: [&str; 6] = ["--mca", "-mca", "--gmca", "-gmca", "--omca", "--gomca"];
const LONGEST_SCRIPT: u64 = 1 << 20;
/// The flags of Open MPI, Hydra and Intel MPI that take one value, without their dashes.
const MPI_VALUED: &str = "H N c f n x am app bind-to binding bootstrap bootstrap-exec bootstrap-exec-args \
    cf configfile cpu-list cpu-set cpus-per-proc cpus-per-rank debugger default-hostfile demux display \
    envlist errfile-pattern genvlist gpus-per-proc gtool gwdir host hostfile hosts iface launch-agent \
    launcher launcher-exec localhost machine machinefile map-by max-restarts membind nameserver np npernode \
    npersocket ompi-server outfile-pattern output output-filename path perhost personality ppn prefix \
    preload-files prepend-pattern rank-by rankfile rankmap report-pid report-uri rf rmk runtime-options \
    stdin timeout topolib tune usize wd wdir xml-file xterm";
/// Likewise srun's, whose letters mean other things.
const SRUN_VALUED: &str = "A B C D F G J L M N S T W c d e i m n o p q r t w x account chdir clusters \
    comment constraint cores-per-socket cpu-bind cpu-freq cpu_bind cpus-per-gpu cpus-per-task dependency \
    distribution epilog error exclude export gpu-bind gpus gpus-per-node gpus-per-task gres het-group hint \
    input job-name jobid licenses mail-type mail-user mem mem-bind mem-per-cpu mem-per-gpu mpi network \
    nodefile nodelist nodes ntasks ntasks-per-core ntasks-per-gpu ntasks-per-node ntasks-per-socket \
    open-mode output partition prolog qos relative reservation signal sockets-per-node switches \
    task-epilog task-prolog threads-per-core time time-min tmp wait";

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
    /// Empty for an item of srun's `--export`.
    pub words: Range<usize>,
    pub name: String,
    pub value: String,
}

/// Launchers look in the current folder too.
fn executable(word: &OsStr) -> Option<PathBuf> {
    which::which(word).or_else(|_| which::which(Path::new(".").join(word))).ok()
}

/// A launcher is asked for its version, to which a script such as `mpirun.sh` might answer by running the job.
fn is_launcher(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let mut parts = name.split(['.', '-']);
    let is_suffix = |part: &str| {
        let letters = part.trim_end_matches(|c: char| c.is_ascii_digit());
        letters.is_empty() || SUFFIXES.contains(&letters)
    };
    name == "srun" || parts.next().is_some_and(|it| MPI_LAUNCHERS.contains(&it)) && parts.all(is_suffix)
}

/// Whether a launcher after `words` is the one on our PATH, and takes the words after it as its own.
fn are_wrappers(words: &[OsString]) -> bool {
    let is_wrapper = |path: PathBuf| WRAPPERS.split(' ').any(|name| path.ends_with(name));
    words.iter().all(|word| {
        !word.as_encoded_bytes().starts_with(b"PATH=") && which::which(word).ok().is_none_or(is_wrapper)
    })
}

impl Line {
    pub fn read(words: Vec<OsString>) -> Line {
        let (mut launcher, mut library) = (None, None);
        for (at, path) in words.iter().enumerate().filter_map(|(at, word)| Some((at, executable(word)?))) {
            if !is_launcher(&path) {
                library = library::linked_by(&path);
            } else if launcher.is_none() {
                if !are_wrappers(&words[..at]) {
                    break;
                }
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

    /// The places of the flags from `at` on, and of the first bare word that is no flag's value.
    fn part(&self, mut at: usize) -> (Vec<usize>, usize) {
        let mut flags = Vec::new();
        while let Some(word) = self.words.get(at).and_then(|word| word.to_str()) {
            if word.starts_with('-') {
                flags.push(at);
                at += self.known_values(at);
            } else if word.parse::<u64>().is_err() {
                // A number is the value of a flag that we do not know. Any other word may be the program.
                break;
            }
            at += 1;
        }
        (flags, at)
    }

    /// The places of the launcher's own flags.
    pub fn flags(&self) -> Vec<usize> {
        self.flag_starts().into_iter().flat_map(|start| self.part(start).0).collect()
    }

    /// The places of the flags called `names`. Those have no dashes, as launchers take one or two.
    pub fn places_of(&self, names: &[&str]) -> Vec<usize> {
        let name = |at: usize| self.words[at].to_str()?.trim_start_matches('-').split('=').next();
        self.flags().into_iter().filter(|&at| name(at).is_some_and(|name| names.contains(&name))).collect()
    }

    pub fn has_flag(&self, names: &[&str]) -> bool {
        !self.places_of(names).is_empty()
    }

    /// The values of the flags called `names`, each with the place of the word that holds it.
    fn valued(&self, names: &[&str]) -> Vec<(usize, String)> {
        let read = |at: usize| match self.words[at].to_str()?.trim_start_matches('-').split_once('=') {
            Some((name, value)) => names.contains(&name).then(|| (at, value.into())),
            None if names.contains(&self.words[at].to_str()?.trim_start_matches('-')) => {
                Some((at + 1, self.words.get(at + 1)?.to_str()?.into()))
            }
            None => None,
        };
        self.flags().into_iter().filter_map(read).collect()
    }

    pub fn values_of(&self, names: &[&str]) -> Vec<String> {
        self.valued(names).into_iter().map(|(_, value)| value).collect()
    }

    /// The lists of srun's `--export`.
    pub fn exports(&self) -> Vec<(usize, String)> {
        self.valued(&["export"])
    }

    /// The places of the programs that a shell would start just as the launcher does.
    pub fn plain_programs(&self) -> Vec<usize> {
        if self.has_flag(&[
            "path",
            "preload-binary",
            "s",
            "multi-prog",
            "bcast",
            "gdb",
            "gtool",
            "debug",
            "tv",
        ]) {
            return Vec::new();
        }
        // Launchers differ on a name that is both on PATH and here. Open MPI's adds to the arguments of java.
        let is_plain = |word: &OsString| {
            let here = which::which(Path::new(".").join(word)).ok();
            let is_ambiguous = which::which(word)
                .ok()
                .zip(here)
                .is_some_and(|(on_path, here)| on_path.canonicalize().ok() != here.canonicalize().ok());
            !is_ambiguous && executable(word).is_some_and(|it| !it.ends_with("java"))
        };
        let ends = self.flag_starts().into_iter().map(|start| self.part(start).1);
        ends.filter(|&at| self.words.get(at).is_some_and(is_plain)).collect()
    }

    /// It shows neither a launcher nor an MPI program.
    pub fn is_script(&self) -> bool {
        self.launcher.is_none() && self.library.is_none()
    }

    /// Whether the command is a script, and names a file that holds `text`.
    pub fn has_script_with(&self, text: &str) -> bool {
        let holds = |path: PathBuf| {
            path.metadata().is_ok_and(|it| it.is_file() && it.len() < LONGEST_SCRIPT)
                && fs::read(path).is_ok_and(|bytes| String::from_utf8_lossy(&bytes).contains(text))
        };
        self.is_script() && self.words.iter().any(|word| holds(executable(word).unwrap_or(word.into())))
    }

    /// How many words belong to the flag at `at`.
    fn known_values(&self, at: usize) -> usize {
        let flag = self.words[at].to_string_lossy();
        let has_equals =
            || self.words.get(at + 1).is_some_and(|next| next.as_encoded_bytes().contains(&b'='));
        let is_srun = self.launcher.as_ref().is_some_and(Launcher::is_srun);
        let valued = if is_srun { SRUN_VALUED } else { MPI_VALUED };
        match flag.trim_start_matches('-') {
            "genv" | "env" if has_equals() => 1,
            "genv" | "env" | "mca" | "gmca" | "omca" | "gomca" | "prtemca" | "pmixmca" | "gpmixmca" => 2,
            name => valued.split(' ').any(|known| known == name).into(),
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
        let mut found: Vec<_> = self.flags().into_iter().filter_map(read).collect();
        for (at, list) in self.exports() {
            let items = list.split(',').filter_map(|item| item.split_once('='));
            found.extend(items.map(|(name, value)| Assignment {
                words: at..at,
                name: name.into(),
                value: value.into(),
            }));
        }
        found
    }

    pub fn assigns(&self, name: &str) -> bool {
        self.assignments().iter().any(|assignment| assignment.name == name)
    }

    /// A variable of our environment, unless a flag gives it: that may be meant for one program of several.
    pub fn inherited(&self, name: &str) -> Option<String> {
        self.given(name).filter(|_| !self.assigns(name))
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
