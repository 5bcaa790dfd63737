//! The MCA parameters that a job has been given, as Open MPI would find them.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::{env, fs};

use super::line::Line;

pub struct Parameters<'a> {
    line: &'a Line,
    /// The text of each file, the strongest first.
    users_files: Vec<String>,
    sites_file: String,
}

pub fn variable(parameter: &str) -> String {
    format!("OMPI_MCA_{parameter}")
}

fn read(path: PathBuf) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

/// A line is `name = value`, or `--mca name value`. The last one counts.
fn value_in(text: &str, name: &str) -> Option<String> {
    let value = text.lines().rev().find_map(|line| {
        let words: Vec<_> = line.split_whitespace().collect();
        let flagged = words.windows(3).rfind(|it| matches!(it[0], "-mca" | "--mca") && it[1] == name);
        let assigned = line.split_once('=').filter(|(left, _)| left.trim() == name).map(|(_, right)| right);
        assigned.or(flagged.filter(|_| words[0].starts_with('-')).map(|it| it[2]))
    })?;
    Some(value.trim().trim_matches(['"', '\'']).to_owned())
}

impl<'a> Parameters<'a> {
    pub fn read(line: &'a Line, sites_file: Option<PathBuf>) -> Self {
        let listed = |list: &str| list.split(',').map(PathBuf::from).collect::<Vec<_>>();
        let mut paths: Vec<_> = line.values_of(&["tune", "am"]).iter().flat_map(|it| listed(it)).collect();
        let replacements = line.given(&variable("mca_base_param_files"));
        let usual = || Vec::from_iter(env::home_dir().map(|home| home.join(".openmpi/mca-params.conf")));
        paths.extend(replacements.as_deref().map_or_else(usual, listed));
        let sites_file = sites_file.filter(|_| replacements.is_none()).map(read).unwrap_or_default();
        Parameters { line, users_files: paths.into_iter().map(read).collect(), sites_file }
    }

    /// From flags, variables and the user's files.
    pub fn users(&self, name: &str) -> Option<String> {
        let filed = || self.users_files.iter().find_map(|text| value_in(text, name));
        self.line.given(&variable(name)).or_else(filed).filter(|value| !value.is_empty())
    }

    /// Likewise, or else from the installation's own file.
    pub fn given(&self, name: &str) -> Option<String> {
        self.users(name).or_else(|| value_in(&self.sites_file, name)).filter(|value| !value.is_empty())
    }
}

/// A framework's choice of components, as those that it leaves out. A list of those to use would end the job on any
/// host, and under any Open MPI, that lacks one of them.
pub struct Excluded(BTreeSet<String>);

impl Excluded {
    /// `selection` is such as `self,tcp` or `^ofi`. One of the first kind leaves out the rest of the `known`.
    pub fn by(selection: Option<&str>, known: &[&str]) -> Excluded {
        let selection = selection.unwrap_or("^").trim();
        let listed = selection.trim_start_matches('^').split(',').map(str::trim).filter(|it| !it.is_empty());
        let listed: BTreeSet<_> = listed.map(String::from).collect();
        if selection.starts_with('^') {
            return Excluded(listed);
        }
        Excluded(known.iter().map(|it| it.to_string()).filter(|it| !listed.contains(it)).collect())
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains(name)
    }

    pub fn with(mut self, names: &[&str]) -> Excluded {
        self.0.extend(names.iter().map(|it| it.to_string()));
        self
    }

    pub fn without(mut self, names: &[&str]) -> Excluded {
        self.0.retain(|it| !names.contains(&it.as_str()));
        self
    }

    pub fn selection(&self) -> String {
        format!("^{}", Vec::from_iter(self.0.iter().map(String::as_str)).join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_are_read_as_people_write_them() {
        for text in [
            "btl = self,tcp",
            "btl=^tcp\r\n\r\n  btl\t=  self,tcp \r\nbtl_tcp_if_include = eth0\r\n",
            "btl = \"self,tcp\"\n# btl = self\n#-mca btl self\n",
            "-x A=1 --mca pml ob1 -mca btl self,tcp\n",
        ] {
            assert_eq!(value_in(text, "btl").as_deref(), Some("self,tcp"), "{text}");
        }
        assert_eq!(value_in("btl_base_verbose = 1\n\n=\n-mca btl", "btl"), None);
    }

    #[test]
    fn either_kind_of_list_becomes_one_of_exclusions() {
        let of =
            |selection| Excluded::by(selection, &["a", "b", "c"]).with(&["z"]).without(&["c"]).selection();
        assert_eq!([None, Some("^b, c,x"), Some(" a,x")].map(of), ["^z", "^b,x,z", "^b,z"]);
    }
}
