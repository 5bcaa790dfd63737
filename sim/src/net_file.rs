//! Reads a net in ibsim's format, which is also what ibnetdiscover prints.

use std::path::Path;

use rustc_hash::FxHashMap;
use seqlane::wire::MAX_RAILS;

use crate::cable_options::CableOptions;
use crate::net::{Cable, Net, NodeKind, PortId};
use crate::script::Script;
use crate::syntax::{self, Cursor, Line, ParseError};

/// A node's number must fit in its IP address.
const MOST_NODES: usize = 1 << 16;
const MOST_INCLUDES: usize = 256;
/// They set identifiers that only a subnet manager cares about.
const IGNORED: [&str; 8] =
    ["vendid", "devid", "sysimgguid", "switchguid", "caguid", "hcaguids", "rtguid", "pdebug"];

#[derive(Clone, Debug, PartialEq)]
pub struct NetFile {
    pub net: Net,
    /// The file's `do` lines.
    pub script: Script,
}

impl NetFile {
    pub fn read(path: &Path) -> Result<Self, ParseError> {
        Self::parse(&syntax::read(path)?, path)
    }

    /// `path` names the text in errors, and is where its `include` lines start from.
    pub fn parse(text: &str, path: &Path) -> Result<Self, ParseError> {
        let mut reader = Reader::default();
        reader.read_text(text, path)?;
        reader.connect()?;
        if reader.net.hosts() == 0 {
            return Err(ParseError::new(path.display(), "it has no Hca with a cable"));
        }
        let mut script = Script::default();
        reader.commands.iter().try_for_each(|line| script.append_line(line, &reader.net))?;
        Ok(NetFile { net: reader.net, script })
    }
}

/// A cable as one of its ends lists it.
struct End {
    line: Line,
    near: PortId,
    far_name: String,
    far_port: u8,
    cable: Cable,
}

#[derive(Default)]
struct Reader {
    net: Net,
    nodes: FxHashMap<String, usize>,
    defaults: CableOptions,
    ends: Vec<End>,
    commands: Vec<Line>,
    includes: usize,
}

impl Reader {
    fn read_text(&mut self, text: &str, path: &Path) -> Result<(), ParseError> {
        let mut node = None;
        for line in syntax::lines(text, path) {
            let mut rest = Cursor(&line.text);
            let keyword = rest.word().to_lowercase();
            let result = match keyword.as_str() {
                "" if line.text.starts_with('[') => self.read_link(node, &line),
                "hca" | "ca" => self.read_node(NodeKind::Host, rest).map(|new| node = Some(new)),
                "switch" | "rt" => self.read_node(NodeKind::Switch, rest).map(|new| node = Some(new)),
                "include" => {
                    self.include(&line, rest, path)?;
                    Ok(())
                }
                "do" => {
                    self.commands.push(Line { text: rest.0.into(), ..line.clone() });
                    Ok(())
                }
                keyword if IGNORED.contains(&keyword) => Ok(()),
                // ibnetdiscover's headings, when it groups nodes.
                "chassis" | "non-chassis" => Ok(()),
                _ if rest.skip('=') => read_options(&mut self.defaults, Cursor(&line.text)),
                _ => Err(format!("`{:.40}` is not a node, a cable or a setting", line.text)),
            };
            result.map_err(|problem| line.error(problem))?;
        }
        Ok(())
    }

    fn include(&mut self, line: &Line, mut rest: Cursor, from: &Path) -> Result<(), ParseError> {
        let path = from.with_file_name("").join(rest.name().map_err(|problem| line.error(problem))?);
        self.includes += 1;
        if self.includes > MOST_INCLUDES {
            return Err(
                line.error(format!("more than {MOST_INCLUDES} includes: does a file include itself?"))
            );
        }
        self.read_text(&syntax::read(&path).map_err(|error| line.error(error))?, &path)
    }

    fn read_node(&mut self, kind: NodeKind, mut rest: Cursor) -> Result<usize, String> {
        let ports = syntax::port_number(rest.word())?;
        let name = rest.name()?;
        rest.finish()?;
        if self.nodes.len() == MOST_NODES {
            return Err(format!("a net may have at most {MOST_NODES} nodes"));
        }
        let node = self.net.add_node(name, kind, ports);
        match self.nodes.insert(name.into(), node) {
            Some(_) => Err(format!("there is already a node called \"{name}\"")),
            None => Ok(node),
        }
    }

    fn read_link(&mut self, node: Option<usize>, line: &Line) -> Result<(), String> {
        let node = node.ok_or("a cable must follow a Switch or Hca line")?;
        let mut rest = Cursor(&line.text);
        let near = self.net.port(node, rest.port()?.unwrap_or(1))?;
        let (far_name, far_port) = (rest.name()?.into(), rest.port()?.unwrap_or(1));
        let mut options = self.defaults;
        options.read_comment(&line.comment);
        read_options(&mut options, rest)?;
        self.ends.push(End { line: line.clone(), near, far_name, far_port, cable: options.cable() });
        Ok(())
    }

    fn connect(&mut self) -> Result<(), ParseError> {
        for end in std::mem::take(&mut self.ends) {
            self.connect_end(&end).map_err(|problem| end.line.error(problem))?;
        }
        Ok(())
    }

    /// A cable that both ends list has the lesser rate and the greater delay, and each end's own queue.
    fn connect_end(
        &mut self,
        &End { near, ref far_name, far_port, mut cable, .. }: &End,
    ) -> Result<(), String> {
        let far_node =
            self.nodes.get(far_name).ok_or_else(|| format!("there is no node called \"{far_name}\""))?;
        let far = self.net.port(*far_node, far_port)?;
        if near == far {
            return Err("a port cannot be linked to itself".into());
        }
        for (this, other) in [(near, far), (far, near)] {
            if let Some((taken, _)) = self.net.slot(this).filter(|(taken, _)| *taken != other) {
                return Err(format!(
                    "{} is already linked to {}",
                    self.net.describe(this),
                    self.net.describe(taken)
                ));
            }
        }
        let (_, back) = self.net.slot(far).get_or_insert((near, cable));
        back.bits_per_second = back.bits_per_second.min(cable.bits_per_second);
        back.delay = back.delay.max(cable.delay);
        (cable.bits_per_second, cable.delay) = (back.bits_per_second, back.delay);
        *self.net.slot(near) = Some((far, cable));
        for node in [near, far].map(|end| &self.net.nodes[end.node]) {
            if node.kind == NodeKind::Host && node.ports.iter().flatten().count() > MAX_RAILS {
                return Err(format!(
                    "\"{}\" has more than {MAX_RAILS} cables, the most for a host",
                    node.name
                ));
            }
        }
        Ok(())
    }
}

fn read_options(options: &mut CableOptions, mut rest: Cursor) -> Result<(), String> {
    while !rest.is_empty() {
        let (here, name) = (rest.0.trim(), rest.word().to_lowercase());
        if !(rest.skip('=') && options.set(&name, rest.word())?) {
            return Err(format!(
                "expected one of w=, s=, e=, gbit=, delay=, buffer=, ecn= and mtu= at `{here:.40}`"
            ));
        }
    }
    Ok(())
}
