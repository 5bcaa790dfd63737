//! Shortest paths between switches, over the cables that are up.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use crate::network::Port;

/// For each switch, its ports that lead one step nearer to some other switch.
type Table = FxHashMap<usize, Vec<usize>>;

/// Tables are made when first needed, so that a large net pays only for the destinations in use.
#[derive(Default)]
pub struct Routes(FxHashMap<usize, Table>);

impl Routes {
    pub fn forget(&mut self) {
        self.0.clear();
    }

    /// The equally good ports by which `from` reaches `to`. `node_ports` lists each node's ports.
    pub fn toward(&mut self, from: usize, to: usize, ports: &[Port], node_ports: &[Vec<usize>]) -> &[usize] {
        let table = self.0.entry(to).or_insert_with(|| search(to, ports, node_ports));
        table.get(&from).map_or(&[], Vec::as_slice)
    }
}

fn search(to: usize, ports: &[Port], node_ports: &[Vec<usize>]) -> Table {
    let (mut table, mut frontier) = (Table::default(), VecDeque::from([to]));
    let mut distances = FxHashMap::from_iter([(to, 0u32)]);
    while let Some(node) = frontier.pop_front() {
        let distance = distances[&node] + 1;
        for far in node_ports[node].iter().map(|&near| ports[near].far) {
            if ports[far].is_up && ports[far].rail.is_none() {
                let neighbour = ports[far].id.node;
                let known = distances.entry(neighbour).or_insert_with(|| {
                    frontier.push_back(neighbour);
                    distance
                });
                if *known == distance {
                    table.entry(neighbour).or_default().push(far);
                }
            }
        }
    }
    table
}
