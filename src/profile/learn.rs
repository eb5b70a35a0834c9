//! Gives a graph's ops the costs that a profile has measured.

use std::collections::HashSet;
use std::sync::Arc;

use super::outline::BufferOutline;
use super::{Profile, RunMode, RunTimes};
use crate::base::error::{Error, Result};
use crate::graph::Graph;

impl Graph {
    /// Sets each op's [cost](crate::Op::cost) to the median of its measured times, for the next
    /// plan. Returns how many ops got a cost. Handles stay valid.
    ///
    /// A run is used if its graph matches this one in its name, its arena buffers, and the names
    /// and order of its ops. So a profile loaded from a file works too.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Invalid`](crate::ErrorKind::Invalid) if no measured run matches.
    pub fn learn(&mut self, profile: &Profile) -> Result<usize> {
        let (name, ops) = (self.data.name(), self.dag().node_count());
        let buffers = self.data.buffers.list.iter().map(|it| (&*it.name, it.padded()));
        let buffers = HashSet::<_>::from_iter(buffers);
        // The planner sizes a loop's workspace, and a part of a buffer that is fetched for one op.
        let workspaces = self.data.buffers.list.iter().filter(|it| it.is_workspace());
        let workspaces = HashSet::<_>::from_iter(workspaces.map(|it| &*it.name));
        let is_our_buffer = |it: &BufferOutline| {
            buffers.contains(&(&*it.name, it.bytes))
                || workspaces.contains(&*it.name)
                || (it.ops.len() <= 2 && it.ops.iter().any(|&op| op as usize >= ops))
        };
        let is_ours = |run: &&RunTimes| {
            let Some((own, spills)) = run.outline.ops.split_at_checked(ops) else { return false };
            (run.mode != RunMode::Predicted && *run.outline.graph == *name)
                && own.iter().map(|op| &*op.name).eq(self.dag().node_weights().map(|op| op.name()))
                && spills.iter().all(|op| op.source.is_none())
                && run.outline.buffers.iter().all(is_our_buffer)
        };
        let runs = Vec::from_iter(profile.0.runs.iter().filter(is_ours));
        if runs.is_empty() {
            return Err(Error::invalid(format!(
                "the profile has no measured run of `{name}` with these ops"
            )));
        }
        let median = |op: usize| {
            let mut all = Vec::from_iter(
                runs.iter().filter_map(|run| run.ops[op]).map(|(start, end)| end - start),
            );
            all.sort_unstable_by(f64::total_cmp);
            Some((all.get(all.len() / 2)? + all[(all.len() - 1) / 2]) / 2.0)
        };
        let ops = Arc::make_mut(&mut self.data).dag.node_weights_mut().enumerate();
        Ok(ops.filter_map(|(at, op)| median(at).map(|us| op.cost_us = Some(us))).count())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Op;

    #[test]
    fn medians_go_by_graph_and_pass_over_skipped_ops() {
        let [mut ours, mut theirs] = ["ours", "theirs"].map(Graph::named);
        for graph in [&mut ours, &mut theirs] {
            (0..3).for_each(|_| drop(graph.add(Op::barrier())));
        }
        let measured = |graph: &Graph, took: [Option<f64>; 3]| RunTimes {
            mode: RunMode::Streams,
            ops: took.map(|us| Some((500.0, 500.0 + us?))).into(),
            ..RunTimes::predicted(&graph.plan().unwrap().0)
        };
        let runs = vec![
            measured(&ours, [Some(900.0), Some(2.0), None]),
            measured(&theirs, [Some(1.0); 3]),
            measured(&ours, [Some(10.0), None, None]),
            measured(&ours, [Some(12.0), Some(4.0), None]),
        ];
        assert_eq!(ours.learn(&Profile::new("test", runs, 0)).unwrap(), 2);
        let costs = Vec::from_iter(ours.dag().node_weights().map(|op| op.cost_us));
        assert_eq!(costs, [Some(12.0), Some(3.0), None]);
    }
}
