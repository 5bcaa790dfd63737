//! The plain command: a job's own words, with what makes its launcher give variables to every host.

use std::borrow::Cow;
use std::env;
use std::ffi::OsString;
use std::fmt::{self, Display, Formatter};
use std::process::Command;

use serde::{Serialize, Serializer};

use super::line::Line;
use super::mpi::Family;
use super::recipe::{COMPONENT_PATH, Variables};
use crate::output::quoted;

const OPEN_MPI_EXPORTS: &str = "OMPI_MCA_mca_base_env_list";
const PMIX_PATH: &str = "PMIX_MCA_mca_base_component_path";
const SLURM_EXPORTS: &str = "SLURM_EXPORT_ENV";

#[derive(Serialize)]
pub struct Launch {
    environment: Variables,
    #[serde(rename = "command", serialize_with = "as_text")]
    words: Vec<OsString>,
    /// The job's own flags that chose otherwise.
    #[serde(skip)]
    pub overruled: Vec<String>,
}

fn text(words: &[OsString]) -> impl Iterator<Item = Cow<'_, str>> {
    words.iter().map(|word| word.to_string_lossy())
}

fn as_text<S: Serializer>(words: &[OsString], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(text(words))
}

/// Open MPI's launcher passes its own variables on. But that of 5.0 also applies the search path to PMIx, which complains.
fn is_passed_unasked(name: &str) -> bool {
    name.starts_with("OMPI_") && name != COMPONENT_PATH
}

impl Launch {
    pub fn new(line: &Line, family: Family, mut variables: Variables) -> Launch {
        // What stands in place of each word.
        let mut places: Vec<Vec<OsString>> = line.words.iter().map(|word| vec![word.clone()]).collect();
        let launcher = line.launcher.as_ref();
        let mut add_flags =
            |start: usize, flags: &[String]| places[start - 1].extend(flags.iter().map(Into::into));
        let mut environment = variables.clone();
        match (launcher, family) {
            (Some(launcher), _) if launcher.is_srun() => {
                export_through_slurm(line, &mut places, &mut environment)
            }
            (_, Family::OpenMpi) => {
                let foreign = || variables.iter().filter(|(name, _)| !is_passed_unasked(name));
                let listed = line.given(OPEN_MPI_EXPORTS);
                // Beside an appfile, -x is ignored.
                if launcher.is_some() && listed.is_none() && !line.has_flag(&["app"]) {
                    let flags = foreign().flat_map(|(name, value)| ["-x".into(), format!("{name}={value}")]);
                    let flags: Vec<_> = flags.collect();
                    line.flag_starts().into_iter().for_each(|start| add_flags(start, &flags));
                    environment.retain(|name, _| is_passed_unasked(name));
                } else if variables.keys().any(|name| !name.starts_with("OMPI_")) {
                    // Open MPI refuses -x beside this list.
                    let names: Vec<_> =
                        listed.into_iter().chain(foreign().map(|(name, _)| name.clone())).collect();
                    environment.insert(OPEN_MPI_EXPORTS.into(), names.join(";"));
                }
                // Debian 13's PMIx configuration overwrites what the launcher passes.
                if let Some(search) = variables.get(COMPONENT_PATH) {
                    for at in line.plain_programs() {
                        places[at].splice(..0, ["env".into(), format!("{COMPONENT_PATH}={search}").into()]);
                    }
                }
            }
            // As flags they survive -genvnone, and the scripts that Intel's mpirun sources.
            (Some(launcher), _) => {
                let flags =
                    variables.iter().flat_map(|(name, value)| ["-genv", name, value].map(String::from));
                add_flags(launcher.at + 1, &flags.collect::<Vec<_>>());
                environment.clear();
            }
            (None, _) => {}
        }

        variables.extend(environment.clone());
        let mut overruled = Vec::new();
        for assignment in line.assignments() {
            let Some(value) = variables.get(&assignment.name) else { continue };
            // A search path is only made longer.
            if !value.split([':', ';']).any(|part| assignment.value.split([':', ';']).any(|own| own == part))
            {
                overruled.push(text(&line.words[assignment.words.clone()]).collect::<Vec<_>>().join(" "));
            }
            places[assignment.words].fill(Vec::new());
        }
        Launch { environment, words: places.concat(), overruled }
    }

    /// Given the component path in its environment, 5.0's mpirun has PMIx search it too, which complains.
    pub fn keep_pmix_path(&mut self, folder: &str) {
        if self.environment.contains_key(COMPONENT_PATH) && env::var_os(PMIX_PATH).is_none() {
            self.environment.insert(PMIX_PATH.into(), folder.into());
        }
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.words[0]);
        command.args(&self.words[1..]).envs(&self.environment);
        command
    }
}

/// srun passes its whole environment on, unless a flag or a variable lists what to pass.
fn export_through_slurm(line: &Line, places: &mut [Vec<OsString>], environment: &mut Variables) {
    let names = environment.keys().cloned().collect::<Vec<_>>().join(",");
    let widened = |list: &str| match list.split(',').next().unwrap_or_default().to_uppercase().as_str() {
        "ALL" => list.to_owned(),
        "NONE" | "NIL" | "" => names.clone(),
        _ => format!("{list},{names}"),
    };
    for at in line.flags() {
        let flag = line.words[at].to_string_lossy();
        if let Some(list) = flag.strip_prefix("--export=") {
            places[at] = vec![format!("--export={}", widened(list)).into()];
        } else if let Some(list) = line.words.get(at + 1).filter(|_| flag == "--export") {
            places[at + 1] = vec![widened(&list.to_string_lossy()).into()];
        }
    }
    if let Ok(list) = env::var(SLURM_EXPORTS) {
        environment.insert(SLURM_EXPORTS.into(), widened(&list));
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
