//! The plain command: a job's own words, with what makes its launcher give variables to every host.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt::{self, Display, Formatter};
use std::path::Path;
use std::process::Command;

use serde::{Serialize, Serializer};

use super::line::{Launcher, Line};
use super::mpi::{Family, Mpi};
use super::recipe::Variables;
use super::slurm::{self, StandIn};
use crate::output::quoted;

/// Unlike dash it passes every variable on, and with `-p` it reads no file.
const SHELL: [&str; 3] = ["/bin/bash", "-p", "-c"];
/// Starts each rank that needs the provider. On a host that lacks it the MPI would name neither the host nor the cause,
/// and MPICH's launcher ends the other ranks only for one that dies of a signal. Launchers look in the current folder too.
const GUARD: &str = r#"command -v -- "$1" >/dev/null || set -- "./$@"; IFS=:; for f in ${FI_PROVIDER_PATH#@}; do [ ! -r "$f/libseqlane-fi.so" ] || exec -- "$@"; done; echo "seqlane: host $HOSTNAME has no libseqlane-fi.so in $FI_PROVIDER_PATH. Install seqlane at the same path on every host" >&2; kill $$"#;

#[derive(Serialize)]
pub struct Launch {
    environment: BTreeMap<String, String>,
    #[serde(rename = "command", serialize_with = "as_text")]
    words: Vec<OsString>,
    /// The job's own flags that chose otherwise.
    #[serde(skip)]
    pub overruled: Vec<String>,
    /// It must last until the job ends.
    #[serde(skip)]
    srun: Option<StandIn>,
}

fn text(words: &[OsString]) -> impl Iterator<Item = Cow<'_, str>> {
    words.iter().map(|word| word.to_string_lossy())
}

fn as_text<S: Serializer>(words: &[OsString], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(text(words))
}

impl Launch {
    pub fn new(line: &Line, mpi: Option<&Mpi>, variables: Variables) -> Launch {
        let Variables { values, merged, for_launcher, need_provider } = variables;
        let names: Vec<_> = values.keys().map(String::as_str).collect();
        let (mut words, mut environment, mut srun) = (line.words.clone(), values.clone(), None);
        let mut hydra = None;
        match &line.launcher {
            _ if values.is_empty() => {}
            Some(launcher) if launcher.is_srun() => {
                environment.extend(slurm::export(line, &mut words, &names))
            }
            Some(launcher) if mpi.is_some_and(|mpi| mpi.family != Family::OpenMpi) => hydra = Some(launcher),
            // Open MPI's passes its own variables on.
            Some(_) => {}
            None => srun = line.is_script().then(|| StandIn::new(&names)).flatten(),
        }

        // What stands in place of each word.
        let mut places: Vec<_> = words.into_iter().map(|word| vec![word]).collect();
        if let Some(Launcher { at, .. }) = hydra {
            let flags = |flag: &'static str| {
                values.iter().flat_map(move |(name, value)| [flag, name, value].map(OsString::from))
            };
            // As flags they survive -genvnone, and the scripts that Intel's mpirun sources.
            places[*at].extend(flags("-genv"));
            environment.clear();
            // Under Intel MPI these drop even the flags above.
            let is_intel = mpi.is_some_and(|mpi| mpi.family == Family::IntelMpi);
            for at in line.places_of(&["envnone", "envlist"]).into_iter().filter(|_| is_intel) {
                places[at].splice(..0, flags("-env"));
            }
        }
        if need_provider && mpi.is_some() && Path::new(SHELL[0]).exists() {
            for at in line.plain_programs() {
                places[at].splice(..0, SHELL.into_iter().chain([GUARD, "seqlane"]).map(OsString::from));
            }
        }
        environment.extend(for_launcher);
        let mut overruled = Vec::new();
        for assignment in line.assignments().into_iter().filter(|it| !it.words.is_empty()) {
            let Some(value) = values.get(&assignment.name) else { continue };
            if *value != assignment.value && !merged.contains(&assignment.name) {
                overruled.push(text(&line.words[assignment.words.clone()]).collect::<Vec<_>>().join(" "));
            }
            places[assignment.words].fill(Vec::new());
        }
        Launch { environment, words: places.concat(), overruled, srun }
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.words[0]);
        command.args(&self.words[1..]).envs(&self.environment);
        command.envs(self.srun.as_ref().and_then(StandIn::search_path).map(|search| ("PATH", search)));
        command
    }
}

/// As it would be typed in a shell.
impl Display for Launch {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let settings = self.environment.iter().map(|(name, value)| format!("{name}={}", quoted(value)));
        let words: Vec<_> = settings.chain(text(&self.words).map(|word| quoted(&word))).collect();
        writeln!(f, "{}{}", if self.environment.is_empty() { "" } else { "env " }, words.join(" "))
    }
}
