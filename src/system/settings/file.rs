//! `settings.toml`. Users keep these files, so whatever one release accepts, every later one must.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use toml::de::{DeTable, DeValue};

use super::{Choice, Choices, INTERFACE_LISTS};
use crate::engine::{Error, Place};

const MOST_BYTES: usize = 64 << 10;

#[derive(Debug, thiserror::Error)]
pub enum FileError {
    #[error("cannot read {0}: {1}")]
    Unreadable(PathBuf, io::Error),
    #[error("{0}: {1}")]
    Line(Place, String),
}

impl From<FileError> for Error {
    fn from(error: FileError) -> Error {
        Error::Setting(error.to_string())
    }
}

/// Whether nobody has put a file at this place in one of our folders. A broken link, or a closed folder of ours, may
/// stand for one. A closed home does not: a job under `sudo -u` or in a container often has another user's.
pub fn is_absent(path: &Path) -> bool {
    fs::symlink_metadata(path).is_err_and(|error| match error.kind() {
        ErrorKind::NotFound => path.parent().is_none_or(|ours| ours.exists() || !ours.is_symlink()),
        ErrorKind::NotADirectory => true,
        ErrorKind::PermissionDenied => path.parent().is_some_and(|ours| fs::symlink_metadata(ours).is_err()),
        _ => false,
    })
}

fn contents(path: &Path) -> io::Result<Vec<u8>> {
    // Opening a pipe could wait for ever.
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut bytes = Vec::new();
    if File::open(path)?.take(MOST_BYTES as u64 + 1).read_to_end(&mut bytes)? > MOST_BYTES {
        return Err(io::Error::other(format!("it is larger than {} KiB", MOST_BYTES >> 10)));
    }
    Ok(bytes)
}

/// The value as a variable would hold it.
fn text_of(name: &str, value: &DeValue<'_>) -> Result<String, &'static str> {
    match value {
        DeValue::String(text) => Ok(text.to_string()),
        DeValue::Integer(number) => i64::from_str_radix(number.as_str(), number.radix())
            .map(|number| number.to_string())
            .map_err(|_| "the number is too large"),
        DeValue::Float(number) => Ok(number.as_str().into()),
        DeValue::Boolean(is_on) => Ok(is_on.to_string()),
        DeValue::Array(items) if INTERFACE_LISTS.contains(&name) => {
            let words: Option<Vec<_>> = items.iter().map(|item| item.get_ref().as_str()).collect();
            words.map(|words| words.join(",")).ok_or("expected a list of texts in quotes")
        }
        DeValue::Array(_) => Err("expected one value, and not a list"),
        DeValue::Datetime(_) => Err("TOML takes this value for a date or a time; put it in quotes"),
        DeValue::Table(_) => Err("the file has no sections or tables; write each setting as NAME = VALUE"),
    }
}

impl Choices {
    pub(super) fn read(path: &Path) -> Result<Choices, FileError> {
        if is_absent(path) {
            return Ok(Choices::default());
        }
        Choices::parse(path, &contents(path).map_err(|error| FileError::Unreadable(path.into(), error))?)
    }

    /// Every line is checked, even one that a stronger source will replace.
    pub fn parse(path: &Path, bytes: &[u8]) -> Result<Choices, FileError> {
        let place = |offset| {
            let line = 1 + bytes.iter().take(offset).filter(|&&byte| byte == b'\n').count();
            Place { file: path.into(), line }
        };
        let text = str::from_utf8(bytes).map_err(|error| {
            FileError::Line(place(error.valid_up_to()), "this is not UTF-8, as TOML must be".into())
        })?;
        let table = DeTable::parse(text).map_err(|error| {
            let why = format!("{}. A line of TOML looks like: port_range = \"20000-20999\"", error.message());
            FileError::Line(place(error.span().map_or(0, |span| span.start)), why)
        })?;
        let mut entries: Vec<_> = table.get_ref().iter().collect();
        entries.sort_by_key(|(key, _)| key.span().start);

        let mut choices = Choices::default();
        for (key, value) in entries {
            let place = place(key.span().start);
            let fault = |why| FileError::Line(place.clone(), why);
            let name = key.get_ref().trim().to_ascii_lowercase().replace('-', "_");
            if choices.get(&name).is_some() {
                return Err(fault(format!("{name} is set twice")));
            }
            let value = text_of(&name, value.get_ref()).map_err(|why| fault(format!("{name}: {why}")))?;
            choices.0.push(Choice { place: Some(place.clone()), ..Choice::new(&name, &value) });
            choices.settings().map_err(|error| fault(error.to_string()))?;
        }
        Ok(choices)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::Settings;

    fn parse(text: impl AsRef<[u8]>) -> Result<Settings, String> {
        let choices =
            Choices::parse(Path::new("s.toml"), text.as_ref()).map_err(|error| error.to_string())?;
        Ok(Settings { places: Default::default(), ..choices.settings().unwrap() })
    }

    #[test]
    fn lines_as_people_type_them_equal_the_variables() {
        for (typed, name, value) in [
            (
                "\u{feff}# the site's\r\n\r\n  Port-Range\t= '5000 - 5010' # open\r\n",
                "port_range",
                "5000-5010",
            ),
            ("port_range = 5000", "port_range", "5000-5000"),
            ("IF_INCLUDE = [\n 'eth0',\n \"10.0.0.0/8\", # fast\n]", "if_include", "eth0,10.0.0.0/8"),
            ("if_include = []\nif_exclude = 'a, b'", "if_exclude", "a,b"),
            ("socket_buffer = 212_992", "socket_buffer", "208KiB"),
            ("peer_timeout = 0.5", "peer_timeout", "500ms"),
            ("peer_timeout = +1_000.5", "peer_timeout", "1000.5"),
            ("dscp = 0x2E", "dscp", "ef"),
            ("checksum = true", "checksum", "on"),
            ("gso = 0", "gso", "off"),
            ("\"links\" = \"TCP\"", "links", "tcp"),
            ("links = ''", "links", "auto"),
            ("", "links", "auto"),
        ] {
            assert_eq!(parse(typed), Ok(Choices::from_iter([(name, value)]).settings().unwrap()), "{typed}");
        }
    }

    #[test]
    fn a_fault_gets_its_file_line_and_cause() {
        for (line, cause) in [
            (&b"prot_range = '1-2'"[..], "no such setting; there are provider, links"),
            (b"port_range = '9-2'", "port_range = \"9-2\": expected FIRST-LAST"),
            (b"port_range = 20000-20999", "looks like: port_range = \"20000-20999\""),
            (b"port_range = [1, 2]", "not a list"),
            (b"port_range = 2000-10-10", "put it in quotes"),
            (b"links = udp", "quoted"),
            (b"stats = true", "duplicate"),
            (b"STATS = true", "stats is set twice"),
            (b"if_exclude = 'b'", "both set"),
            (b"if_exclude = [['b']]", "list of texts"),
            (b"dscp = 99999999999999999999", "too large"),
            (b"[seqlane]\nlinks = 'udp'", "no sections"),
            (b"# caf\xe9", "not UTF-8"),
        ] {
            let message =
                parse([b"stats = true\r\nif_include = 'a'\n\n", line, b"\necn = 7"].concat()).unwrap_err();
            assert!(message.starts_with("s.toml, line 4: ") && message.contains(cause), "{message}");
        }
    }

    /// Never edit this text. If a setting goes, its name must still be accepted in a file.
    #[test]
    fn a_file_of_the_first_release_that_read_one_still_opens() {
        let text = r#"
            provider = "seqlane"
            links = "udp"
            if_include = ["eth0", "10.1.0.0/16"]
            if_exclude = ""
            port_range = "20000-20999"
            socket_buffer = "8MiB"
            peer_timeout = 120
            detect_exits = false
            close_timeout = "10s"
            path_policy = "first"
            checksum = true
            key_file = "none"
            stats = "on"
            report_to = ""
            log = "info"
            gso = false
            ecn = false
            io_uring = "auto"
            read_ahead = 0
            source_ports = 8
            dscp = "AF41"
            busy_poll = true
        "#;
        let settings = parse(text).unwrap();
        assert_eq!((settings.port_range, settings.dscp, settings.checksum), (Some(20000..=20999), 34, true));
    }
}
