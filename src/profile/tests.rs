//! What only the crate can ask of a profile.

use std::sync::Arc;

use super::{HostTimes, Profile, RunMode, RunTimes};
use crate::{Graph, Op};

#[test]
fn medians_go_by_outline_and_pass_over_skipped_ops() {
    let mut graph = Graph::new();
    (0..3).for_each(|_| drop(graph.add(Op::barrier())));
    let plan = graph.plan().unwrap();
    let (ours, theirs) = (RunTimes::predicted(&plan.0), RunTimes::predicted(&plan.0));
    let measured = |like: &RunTimes, took: [Option<f64>; 3]| RunTimes {
        mode: RunMode::Streams,
        ops: took.map(|us| Some((500.0, 500.0 + us?))).into(),
        host: Some(HostTimes::default()),
        ..like.clone()
    };
    let runs = vec![
        measured(&ours, [Some(900.0), Some(2.0), None]),
        measured(&theirs, [Some(1.0); 3]),
        measured(&ours, [Some(10.0), None, None]),
        measured(&ours, [Some(12.0), Some(4.0), None]),
    ];
    let profile = Profile::new("test", runs, 0);
    assert_eq!(profile.medians_us(&ours.outline), [Some(12.0), Some(3.0), None]);
    assert_eq!(profile.medians_us(&Arc::new((*ours.outline).clone())), [None; 3]);
}
