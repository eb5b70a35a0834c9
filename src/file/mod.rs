//! Graph files: a graph's structure as JSON, with no code. `docs/formats.md` defines the format.

mod build;
mod document;
mod names;
mod rehearse;
mod stand_in;
mod text;
mod write;

use std::fmt;
use std::sync::Arc;

pub use rehearse::Rehearsal;

use crate::base::bytes::Bytes;
use crate::base::error::{Error, ErrorKind, Result};
use crate::graph::{Buffer, Graph, GraphData};
use crate::plan::{Plan, PlanOptions};

/// The newest version of the format, which is the one written.
const VERSION: u64 = 1;

/// A graph file that has been read and checked: buffers, ops, accesses and costs. Cheap to clone.
///
/// It can be planned and rehearsed. [`Graph::to_json`] writes one.
///
/// ```
/// use overlane::{GraphFile, PlanOptions};
///
/// let file = GraphFile::parse(br#"{
///     "buffers": [{"name": "x", "bytes": 4096, "kind": "input"},
///                 {"name": "y", "bytes": 4096, "kind": "output"}],
///     "ops": [{"name": "f", "cost_us": 12.5, "reads": ["x"], "writes": ["y"]}]
/// }"#)?;
/// let plan = file.plan(PlanOptions::new())?;
/// assert_eq!(plan.memory().arena.get(), 8192);
/// # Ok::<(), overlane::Error>(())
/// ```
#[derive(Clone)]
pub struct GraphFile {
    graph: Arc<GraphData>,
    /// The host buffers that a run writes, including the host sides of outputs.
    results: Arc<[Buffer<u8>]>,
}

impl GraphFile {
    /// The size of the largest file that is read. Later releases may raise it.
    pub const LARGEST: Bytes = Bytes(512 << 20);

    /// Reads a file's contents, in UTF-8, or in UTF-16 with a byte-order mark.
    ///
    /// # Errors
    /// [`ErrorKind::File`], with the place and the cause, for anything that is wrong with the
    /// contents.
    pub fn parse(contents: &[u8]) -> Result<Self> {
        build::build(document::parse(&text::decode(contents)?)?)
    }

    /// The graph's name, if the file gives one.
    pub fn name(&self) -> Option<&str> {
        self.graph.name.as_deref()
    }

    /// Plans the graph. The plan's ops have no code: [`rehearse`](Self::rehearse) runs it.
    ///
    /// # Errors
    /// As for [`Graph::plan_with`], such as [`ErrorKind::Budget`] if the budget is too small.
    pub fn plan(&self, options: PlanOptions) -> Result<Plan> {
        let mut graph = Graph::new();
        graph.data = self.graph.clone();
        graph.plan_with(options)
    }
}

impl fmt::Debug for GraphFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("GraphFile").field(&self.graph.name()).finish()
    }
}

fn file_error(place: impl fmt::Display, problem: impl fmt::Display) -> Error {
    ErrorKind::File { place: place.to_string(), problem: problem.to_string() }.into()
}
