//! What net files and scripts have in common: lines, comments, and the names of ports.

use std::io::Read;
use std::path::Path;

const LARGEST_FILE: u64 = 64 << 20;

/// What is wrong with a file, and where.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{place}: {problem}")]
pub struct ParseError {
    place: String,
    problem: String,
}

impl ParseError {
    pub(crate) fn new(place: impl ToString, problem: impl ToString) -> Self {
        ParseError { place: place.to_string(), problem: problem.to_string() }
    }
}

#[derive(Clone)]
pub struct Line {
    /// The file and the line's number.
    pub place: String,
    pub text: String,
    pub comment: String,
}

impl Line {
    pub fn error(&self, problem: impl ToString) -> ParseError {
        ParseError::new(&self.place, problem)
    }
}

pub fn read(path: &Path) -> Result<String, ParseError> {
    let mut text = String::new();
    match std::fs::File::open(path).and_then(|file| file.take(LARGEST_FILE + 1).read_to_string(&mut text)) {
        Ok(len) if len as u64 > LARGEST_FILE => {
            Err(ParseError::new(path.display(), "it is larger than 64 MiB"))
        }
        Ok(_) => Ok(text),
        Err(error) => Err(ParseError::new(path.display(), error)),
    }
}

/// The lines that say something.
pub fn lines(text: &str, path: &Path) -> impl Iterator<Item = Line> {
    let line = move |(number, line): (usize, &str)| {
        let mut is_quoted = false;
        let starts_comment = |letter| {
            is_quoted ^= letter == '"';
            letter == '#' && !is_quoted
        };
        let (text, comment) = line.split_once(starts_comment).unwrap_or((line, ""));
        Line {
            place: format!("{}:{number}", path.display()),
            text: text.trim().into(),
            comment: comment.into(),
        }
    };
    (1..)
        .zip(text.trim_start_matches('\u{feff}').lines().flat_map(|line| line.split('\r')))
        .map(line)
        .filter(|line| !line.text.is_empty())
}

/// What is left of a line.
pub struct Cursor<'a>(pub &'a str);

impl<'a> Cursor<'a> {
    /// Ends at a space, or at any of `"[=+`.
    pub fn word(&mut self) -> &'a str {
        let rest = self.0.trim_start();
        let end = rest.find(|letter: char| letter.is_whitespace() || "\"[=+".contains(letter));
        let word;
        (word, self.0) = rest.split_at(end.unwrap_or(rest.len()));
        word
    }

    pub fn skip(&mut self, mark: char) -> bool {
        self.0.trim_start().strip_prefix(mark).map(|rest| self.0 = rest).is_some()
    }

    /// What stands between `open` and `close`, if `open` comes next.
    pub fn between(&mut self, open: char, close: char) -> Result<Option<&'a str>, String> {
        if !self.skip(open) {
            return Ok(None);
        }
        let inner;
        (inner, self.0) = self.0.split_once(close).ok_or_else(|| format!("a closing {close} is missing"))?;
        Ok(Some(inner))
    }

    pub fn name(&mut self) -> Result<&'a str, String> {
        self.between('"', '"')?.ok_or_else(|| format!("expected a name in double quotes {}", self.here()))
    }

    /// `[3]`, if that comes next. ibnetdiscover may add an outer port's number and a GUID.
    pub fn port(&mut self) -> Result<Option<u8>, String> {
        let Some(number) = self.between('[', ']')? else { return Ok(None) };
        if self.0.starts_with("[ext") {
            self.between('[', ']')?;
        }
        self.between('(', ')')?;
        port_number(number.trim()).map(Some)
    }

    pub fn is_empty(&self) -> bool {
        self.0.trim().is_empty()
    }

    pub fn finish(&self) -> Result<(), String> {
        if self.is_empty() { Ok(()) } else { Err(format!("expected the end of the line {}", self.here())) }
    }

    fn here(&self) -> String {
        if self.is_empty() { "at the end of the line".into() } else { format!("at `{:.40}`", self.0.trim()) }
    }
}

pub fn port_number(text: &str) -> Result<u8, String> {
    let number = text.parse().ok().filter(|&number| number > 0);
    number.ok_or_else(|| format!("`{text:.40}` is not a port number from 1 to 255"))
}
