//! The coordinator's hold on one host, and how it starts an agent there by a remote shell.

use std::io::Read;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;

use super::keys::Key;
use super::messages::{Channel, Hello, Interface, Request, Surveyed};
use crate::output::quoted;

/// A login can be slow.
const START_PATIENCE: Duration = Duration::from_secs(20);
/// Beside the longest `--duration`, this leaves room for every wait that an agent makes by itself.
const ANSWER_PATIENCE: Duration = Duration::from_secs(20);
/// Prompts from many hosts at once could not be answered.
const SSH: [&str; 3] = ["ssh", "-oBatchMode=yes", "-oConnectTimeout=10"];
const MOST_COMPLAINT: u64 = 16 << 10;

pub struct Host {
    pub name: String,
    pub interfaces: Vec<Interface>,
    pub key: Key,
    /// Whether its key is why it takes no part.
    pub has_wrong_key: bool,
    /// Or why it takes no more part.
    channel: Result<Channel, String>,
    shell: Option<Shell>,
}

struct Shell {
    child: Child,
    /// Its standard error, once that has ended.
    complaint: Receiver<String>,
}

impl Drop for Shell {
    fn drop(&mut self) {
        // Its input has been closed, so it is ending by itself, unless it is stuck.
        let _ = self.complaint.recv_timeout(Duration::from_millis(200));
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// The remote shell's own words. They are split as a shell would, and nothing in them is expanded.
pub fn shell_words(rsh: Option<&str>) -> Result<Vec<String>> {
    let words = match rsh {
        None => SSH.map(String::from).into(),
        Some(rsh) if which::which(rsh).is_ok() => vec![rsh.into()],
        Some(rsh) => shlex::split(rsh).unwrap_or_default(),
    };
    let is_found = words.first().is_some_and(|program| which::which(program).is_ok());
    ensure!(is_found, "cannot find the remote shell {:?}; --rsh names another", rsh.unwrap_or(SSH[0]));
    Ok(words)
}

impl Host {
    pub fn new(name: String, channel: Result<Channel, String>) -> Host {
        Host { name, interfaces: Vec::new(), key: Key::None, has_wrong_key: false, channel, shell: None }
    }

    pub fn start(name: &str, shell: &[String]) -> Result<Host> {
        let program = crate::installed::program()?;
        let program = program.to_str().context("this program's path is not UTF-8")?;
        let mut child = (Command::new(&shell[0]).args(&shell[1..]))
            // The host's shell reads these words again.
            .args([name, &quoted(program), "agent"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .with_context(|| format!("cannot start {:?}", shell[0]))?;
        let pipes = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
        let ((input, output), errors) = pipes.expect("all three are piped");
        let (sender, complaint) = mpsc::channel();
        std::thread::spawn(move || {
            let mut bytes = Vec::new();
            let _ = errors.take(MOST_COMPLAINT).read_to_end(&mut bytes);
            sender.send(String::from_utf8_lossy(&bytes).into_owned())
        });
        let host = Host::new(name.into(), Ok(Channel::new(output, input)));
        Ok(Host { shell: Some(Shell { child, complaint }), ..host })
    }

    /// Why it takes no more part.
    pub fn failure(&self) -> Option<&str> {
        self.channel.as_ref().err().map(String::as_str)
    }

    pub fn greet(&mut self, settings: &[(String, String)]) {
        let mut survey = || {
            self.hear::<Hello>(START_PATIENCE)?.check()?;
            self.ask(Request::Survey(settings.to_vec()));
            self.answer()
        };
        match survey() {
            Ok(Surveyed { interfaces, key }) => (self.interfaces, self.key) = (interfaces, key),
            Err(error) => self.give_up(&error),
        }
    }

    pub fn refuse_for_key(&mut self, objection: String) {
        (self.channel, self.has_wrong_key) = (Err(objection), true);
    }

    /// A failure shows in the answer.
    pub fn ask(&mut self, request: Request) {
        let _ = self.channel.as_mut().map(|channel| channel.send(Ok(request)));
    }

    pub fn answer<T: DeserializeOwned>(&mut self) -> Result<T> {
        self.hear(ANSWER_PATIENCE)
    }

    fn hear<T: DeserializeOwned>(&mut self, patience: Duration) -> Result<T> {
        let heard = self.channel.as_mut().map_err(|why| anyhow!("{why}"))?.receive(patience);
        heard.inspect_err(|error| self.give_up(error))?
    }

    fn give_up(&mut self, error: &anyhow::Error) {
        if self.channel.is_ok() {
            let said =
                self.shell.as_ref().and_then(|it| it.complaint.recv_timeout(Duration::from_millis(200)).ok());
            let last_words = said.as_deref().and_then(|said| said.trim().lines().last());
            self.channel =
                Err(format!("{error:#}{}", last_words.map_or(String::new(), |it| format!(" ({it})"))));
        }
    }
}
