//! Which MPI a job uses. Its program's library knows best; a script has only its launcher to tell.

use std::fmt::{self, Display, Formatter};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use super::line::Line;
use super::{answer_of, library};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    OpenMpi,
    Mpich,
    IntelMpi,
}

#[derive(Debug, PartialEq)]
pub struct Mpi {
    pub family: Family,
    pub version: String,
    /// MPICH's, such as `ch4:ofi`, where it is known.
    device: Option<String>,
    /// Its launcher or its library, from which its other files are found.
    file: PathBuf,
}

impl Display for Mpi {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let name = match self.family {
            Family::OpenMpi => "Open MPI",
            Family::Mpich => "MPICH",
            Family::IntelMpi => "Intel MPI",
        };
        write!(f, "{name} {}", self.version)
    }
}

impl Mpi {
    pub fn of(line: &Line) -> Result<Mpi> {
        let launcher = line.launcher.as_ref().filter(|launcher| !launcher.is_srun());
        let launching = launcher.and_then(|launcher| Mpi::of_launcher(&launcher.path));
        let linked = line.library.as_deref().and_then(|path| Mpi::parse(&library::version(path)?, path));
        match (launching, linked) {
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
                Ok(if needs && launching.version == linked.version { launching } else { linked })
            }
            (Some(mpi), None) | (None, Some(mpi)) => Ok(mpi),
            (None, None) => {
                if let Some(launcher) = launcher {
                    bail!(
                        "`{} --version` fails, or names none of Open MPI, MPICH and Intel MPI",
                        launcher.path.display()
                    );
                }
                let mut on_path = ["mpirun", "mpiexec"].iter().filter_map(|name| which::which(name).ok());
                on_path.find_map(|path| Mpi::of_launcher(&path)).context(
                    "cannot tell which MPI the job uses: no program in the command links Open MPI, MPICH or \
                     Intel MPI, and none of them has its mpirun on PATH",
                )
            }
        }
    }

    fn of_launcher(path: &Path) -> Option<Mpi> {
        // Intel's mpirun is a script that needs its own folder on PATH.
        let folders = path.parent().map(Path::to_owned).into_iter();
        let search = std::env::var_os("PATH").unwrap_or_default();
        let search = std::env::join_paths(folders.chain(std::env::split_paths(&search))).unwrap_or(search);
        let mpi = Mpi::parse(&answer_of(Command::new(path).arg("--version").env("PATH", search))?, path)?;
        let better = || Mpi::parse(&answer_of(&mut Command::new(mpi.tool("mpichversion")?))?, path);
        (mpi.family == Family::Mpich).then(better).flatten().or(Some(mpi))
    }

    /// Reads what a library, a launcher or `mpichversion` says of itself.
    pub fn parse(text: &str, file: &Path) -> Option<Mpi> {
        let has = |marks: &[&str]| marks.iter().any(|mark| text.contains(mark));
        let family = if has(&["Intel(R) MPI"]) {
            Family::IntelMpi
        } else if has(&["Open MPI", "OpenRTE"]) {
            Family::OpenMpi
        } else {
            has(&["HYDRA", "MPICH", "MVAPICH"]).then_some(Family::Mpich)?
        };
        let mut words = text.split([' ', '\t', '\n', ',']).map(|word| word.trim_start_matches('v'));
        let version =
            words.find(|word| word.starts_with(|c: char| c.is_ascii_digit()) && word.contains('.'))?;
        let stated =
            || Some(text.split_once(" Device")?.1.lines().next()?.trim_start_matches([' ', ':', '\t']));
        let configured = || text.split_once("--with-device=")?.1.split(['\'', ' ', '\n']).next();
        let device = stated().or_else(configured).map(|device| device.trim().to_owned());
        Some(Mpi { family, version: version.into(), device, file: file.into() })
    }

    /// One of this MPI's programs: in its own prefix, wherever links to its file lead.
    pub fn tool(&self, name: &str) -> Option<PathBuf> {
        let real = self.file.canonicalize().ok()?;
        let beside = [&real, &self.file].map(|file| file.with_file_name(name));
        let above = real.ancestors().skip(2).map(|prefix| prefix.join("bin").join(name));
        beside.into_iter().chain(above).find(|path| path.exists())
    }

    /// The folder of the PMIx that was installed with an Open MPI of 5.0 or later.
    pub fn pmix_components(&self) -> Option<String> {
        let folder = self.tool("../lib/pmix").filter(|_| !self.version.starts_with(['3', '4']))?;
        folder.canonicalize().ok()?.into_os_string().into_string().ok()
    }

    /// Fails for an MPICH that cannot use libfabric. `ch4` alone means its default, which can.
    pub fn check_device(&self) -> Result<()> {
        match self.device.as_deref().filter(|_| self.family == Family::Mpich) {
            Some(device) if device != "ch4" && !(device.starts_with("ch4") && device.contains("ofi")) => {
                bail!(
                    "{self} ({}) cannot use seqlane: its device is {device}, and only ch4:ofi takes a libfabric \
                 provider. Use an MPICH built with --with-device=ch4:ofi, such as conda-forge's, or Open MPI",
                    self.file.display()
                )
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn libraries_and_launchers_are_told_apart_and_judged() {
        for (text, name, is_usable) in [
            ("Open MPI v4.1.4, package: Debian OpenMPI, ident: 4.1.4", "Open MPI 4.1.4", true),
            ("mpiexec (OpenRTE) 4.1.4\n", "Open MPI 4.1.4", true),
            ("Intel(R) MPI Library for Linux* OS, Version 2021.18.1 Build", "Intel MPI 2021.18.1", true),
            ("MPICH Version:      5.0.2\nMPICH Device:       ch4:ucx ofi\n", "MPICH 5.0.2", true),
            ("MPICH Version:\t4.0.2\nMPICH Device:\tch4:ucx\nMPICH configure: ofi", "MPICH 4.0.2", false),
            ("MVAPICH2 Version      :\t2.3.7\nMVAPICH2 Device       :\tch3:mrail\n", "MPICH 2.3.7", false),
            (
                "HYDRA build details:\n Version: 3.3.2\n '--with-device=ch3:nemesis:ofi' x",
                "MPICH 3.3.2",
                false,
            ),
            ("HYDRA build details:\n Version: 4.2.3\n Configure options: '--prefix=/x'", "MPICH 4.2.3", true),
        ] {
            let mpi = Mpi::parse(text, Path::new("file")).unwrap();
            assert_eq!((mpi.to_string(), mpi.check_device().is_ok()), (name.into(), is_usable), "{text}");
        }
        assert_eq!(Mpi::parse("slurm 22.05.8", Path::new("srun")), None);
    }
}
