//! Draws a plan in Graphviz's DOT language.

use std::collections::BTreeMap;
use std::fmt::{self, Write};

use petgraph::graph::NodeIndex;

use super::Plan;
use crate::base::printable::steers;
use crate::graph::{Body, Stage};

const MAX_LABEL_CHARS: usize = 200;

/// Why one op follows another. If several reasons hold for a pair, the last variant is drawn.
#[derive(Clone, Copy)]
enum Link {
    Lane,
    Edge,
    Wait,
    /// A wait that no edge of the graph asks for directly, as when memory is reused.
    AddedWait,
}

impl Plan {
    /// The plan in Graphviz's DOT language, with the ops coloured by lane.
    ///
    /// Edges of the graph are grey, and a dotted line leads to a lane's next op where no edge does.
    /// Waits between lanes are red, and dashed where the graph has no such edge.
    pub fn to_dot(&self) -> String {
        Dot(self).to_string()
    }
}

struct Dot<'a>(&'a Plan);

impl fmt::Display for Dot<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (graph, lanes) = (&self.0.0.graph, self.0.lanes());
        writeln!(f, "digraph \"{}\" {{", Escaped(graph.name()))?;
        writeln!(f, "  node [shape=box, style=\"filled,rounded\", fontname=Helvetica];")?;
        writeln!(f, "  edge [color=gray45, fontname=Helvetica, fontsize=10];")?;

        let mut lane_of = vec![None; graph.dag.node_count()];
        for (lane, ops) in lanes.iter().enumerate() {
            ops.iter().for_each(|op| lane_of[op.index()] = Some(lane));
        }
        let is_drawn = |op: NodeIndex| graph.dag[op].stage == Stage::Main;
        for node in graph.dag.node_indices().filter(|&node| is_drawn(node)) {
            let (op, id) = (&graph.dag[node], node.index());
            write!(f, "  {id} [label=\"{}\\n", Escaped(op.name()))?;
            match lane_of[id] {
                // Steps of the golden ratio keep any number of hues apart.
                Some(lane) => {
                    let hue = (0.58 + lane as f64 * 0.618).fract();
                    write!(f, "lane {lane}\", fillcolor=\"{hue:.3} 0.35 1\"")?
                }
                None => write!(f, "host\", fillcolor=white")?,
            }
            f.write_str(match op.body {
                Body::Copy => ", shape=ellipse];\n",
                Body::Barrier | Body::Gate | Body::Checkpoint => {
                    ", shape=octagon, style=filled];\n"
                }
                _ => "];\n",
            })?;
        }

        let neighbours = lanes.iter().flat_map(|ops| ops.windows(2));
        let mut links: BTreeMap<_, _> =
            neighbours.map(|pair| ((pair[0], pair[1]), Link::Lane)).collect();
        let edges = graph.dag.raw_edges().iter();
        links.extend(edges.map(|edge| ((edge.source(), edge.target()), Link::Edge)));
        for wait in self.0.waits() {
            links.entry(wait).and_modify(|link| *link = Link::Wait).or_insert(Link::AddedWait);
        }
        for ((from, to), link) in links {
            const WAIT: &str = "label=\" wait\", color=red3, fontcolor=red3, penwidth=2";
            let style = match link {
                Link::Lane => "style=dotted".to_owned(),
                Link::Edge => String::new(),
                Link::Wait => WAIT.to_owned(),
                Link::AddedWait => format!("{WAIT}, style=dashed"),
            };
            if is_drawn(from) && is_drawn(to) {
                writeln!(f, "  {} -> {} [{style}];", from.index(), to.index())?;
            }
        }
        writeln!(f, "}}")
    }
}

/// Text escaped for a quoted DOT string, so that Graphviz shows it literally. A character that
/// [`steers`] is shown as its escape sequence.
struct Escaped<'a>(&'a str);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (nth, character) in self.0.chars().enumerate() {
            match character {
                _ if nth == MAX_LABEL_CHARS => return f.write_str("..."),
                '"' | '\\' => write!(f, "\\{character}")?,
                // Labels may hold HTML entities.
                '&' => f.write_str("&amp;")?,
                _ if steers(character) => write!(f, "\\{}", character.escape_default())?,
                _ => f.write_char(character)?,
            }
        }
        Ok(())
    }
}
