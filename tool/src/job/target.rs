//! Which MPIs a job may run.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::line::Line;
use super::mpi::{Family, Mpi};

pub enum Target {
    /// The command shows it, by its launcher or its program's library.
    Seen(Mpi),
    /// The user has named it.
    Told(Mpi),
    /// A script may choose any. These are the ones at hand, the likeliest first.
    Any(Vec<Mpi>),
    /// The launcher is of an MPI that we do not know.
    Foreign(String),
}

impl Target {
    pub fn of(line: &Line, told: Option<&Path>) -> Result<Target> {
        let told = told.map(Mpi::at).transpose().context("--mpi")?;
        let launcher = line.launcher.as_ref().filter(|launcher| !launcher.is_srun());
        let launching = launcher.and_then(|launcher| Mpi::of_launcher(&launcher.path));
        // Asking a library means loading it, which is slow.
        let is_unknown = |library: &&Path| launching.as_ref().is_none_or(|mpi| !mpi.has_library(library));
        let linked = line.library.as_deref().filter(is_unknown).and_then(Mpi::of_library);
        let seen = match (launching, linked) {
            (Some(launching), Some(linked)) => {
                let [starts, needs] = [&launching, &linked].map(|mpi| mpi.family == Family::OpenMpi);
                ensure!(
                    starts == needs,
                    "the program is linked with {linked} ({}), but the launcher is that of {launching} ({}). \
                     Use the launcher of the program's own MPI",
                    linked.file.display(),
                    launching.file.display()
                );
                // Where the two are one Open MPI, the launcher is the surer way to its ompi_info.
                Some(if needs && launching.version == linked.version { launching } else { linked })
            }
            (launching, linked) => launching.or(linked),
        };
        Ok(match (seen, told, launcher) {
            (Some(seen), Some(told), _) if seen.to_string() != told.to_string() => {
                bail!("--mpi names {told}, but the command uses {seen} ({})", seen.file.display())
            }
            (Some(seen), ..) => Target::Seen(seen),
            (_, Some(told), _) => Target::Told(told),
            (.., Some(launcher)) => Target::Foreign(format!(
                "`{} --version` fails, or names none of Open MPI, MPICH and Intel MPI. If it starts one of them, \
                 name that with --mpi",
                launcher.path.display()
            )),
            _ => Target::Any(Mpi::at_hand()),
        })
    }

    pub fn seen(&self) -> Option<&Mpi> {
        if let Target::Seen(mpi) = self { Some(mpi) } else { None }
    }

    pub fn only(&self) -> Option<&Mpi> {
        if let Target::Seen(mpi) | Target::Told(mpi) = self { Some(mpi) } else { None }
    }

    /// `None` if the job runs no MPI of these families. Otherwise the likeliest of them, if any is at hand.
    pub fn among(&self, families: &[Family]) -> Option<Option<&Mpi>> {
        let is_among = |mpi: &&Mpi| families.contains(&mpi.family);
        match self {
            Target::Any(found) => Some(found.iter().find(is_among)),
            _ => self.only().filter(is_among).map(Some),
        }
    }

    /// As [`Target::check_way`], but a script is judged by the MPI that it would get without choosing.
    pub fn check_likeliest(&self) -> Result<()> {
        let Target::Any(found) = self else { return self.check_way() };
        let way = found.first().map_or(Ok(()), |mpi| mpi.way().map(drop));
        way.map_err(|why| anyhow!("{why}. If the job chooses another MPI, name that with --mpi"))
    }

    pub fn check_way(&self) -> Result<()> {
        match self {
            Target::Seen(mpi) | Target::Told(mpi) => mpi.way().map(drop),
            Target::Any(_) => Ok(()),
            Target::Foreign(why) => bail!("{why}"),
        }
    }
}
