//! Graphs whose conflicts, rows or loops far outnumber what their ops should cost.

use overlane::petgraph::algo::{DfsSpace, has_path_connecting};
use overlane::petgraph::graph::NodeIndex;
use overlane::{Buffers, Dag, ErrorKind, Executor, Graph, GraphFile, Op, PlanOptions, Result, ops};

use crate::harness::{Outcome, Suite, load_plan};
use crate::shapes::{self, touching};

pub fn register(suite: &mut Suite) {
    tests!(suite.plain:
        edges_go_by_ops_in_every_shape,
        a_path_leads_from_each_slice_to_just_the_windows_over_it,
        one_large_fan_in_needs_no_join,
        a_dense_dag_built_by_hand_is_proved_or_refused,
        a_graph_file_with_joins_keeps_its_own_edges,
        strided_views_cost_nothing_for_each_row,
        a_column_that_was_never_written_is_found,
        a_body_sees_what_changed_since_the_last_loop,
    );
    tests!(suite.everywhere: ops_behind_joins_see_every_write_and_hold_back_every_overwrite);
}

fn checked() -> PlanOptions {
    PlanOptions::new().check(true)
}

fn joins(graph: &Graph) -> usize {
    graph.dag().node_weights().filter(|op| op.name() == "join").count()
}

fn edges_go_by_ops_in_every_shape() -> Outcome {
    const OPS: usize = 3000;
    for (name, shape) in shapes::ALL {
        let graph = shape(OPS)?;
        let (nodes, edges) = (graph.dag().node_count(), graph.dag().edge_count());
        assert!(nodes < OPS * 3 / 2 && edges < 40 * OPS, "{name}: {nodes} nodes, {edges} edges");
        graph.plan_with(checked())?;
    }
    assert_eq!(joins(&shapes::prefix(OPS)?), 0, "a chain needs none");
    Ok(())
}

fn a_path_leads_from_each_slice_to_just_the_windows_over_it() -> Outcome {
    let (slices, width) = (600, 200);
    let graph = shapes::slices_and_windows(2 * slices, width)?;
    let (dag, mut space) = (graph.dag(), DfsSpace::default());
    assert!(joins(&graph) > 0);
    let own = Vec::from_iter(dag.node_indices().filter(|&op| dag[op].name() != "join"));
    for (slice, window) in
        (0..slices).step_by(7).flat_map(|at| (0..=400).step_by(25).map(move |it| (at, it)))
    {
        let has_path = has_path_connecting(dag, own[slice], own[slices + window], Some(&mut space));
        assert_eq!(has_path, (window..window + width).contains(&slice), "{slice} to {window}");
    }
    Ok(())
}

fn one_large_fan_in_needs_no_join() -> Outcome {
    let mut graph = Graph::new();
    let x = graph.buffer::<f32>("x", 30_000);
    (0..30_000).try_for_each(|at| graph.add(touching([x.range(at..=at).write()])).map(drop))?;
    graph.add(touching([x.read()]))?;
    assert_eq!((graph.dag().node_count(), graph.dag().edge_count()), (30_001, 30_000));
    Ok(())
}

fn a_dense_dag_built_by_hand_is_proved_or_refused() -> Outcome {
    let build = |left_out: Option<usize>| {
        let (mut buffers, mut dag) = (Buffers::new(), Dag::new());
        let (x, barrier) = (buffers.device::<f32>("x", 500), dag.add_node(Op::barrier()));
        for at in 0..500 {
            let writer = dag.add_node(touching([x.range(at..=at).write()]).named(format!("w{at}")));
            dag.add_edge(writer, barrier, ());
        }
        for at in 0..500 {
            let reader = dag.add_node(touching([x.read()]).named(format!("r{at}")));
            let before = if left_out == Some(at) {
                (1..500).map(NodeIndex::new).collect()
            } else {
                vec![barrier]
            };
            dag.extend_with_edges(before.into_iter().map(|earlier| (earlier, reader)));
        }
        Graph::from_dag(buffers, dag).map(|graph| (graph, x))
    };
    assert_error!(build(Some(450)), ErrorKind::Race { .. }, "`w499`", "`r450`", "`x`");
    let (mut graph, x) = build(None)?;
    assert_eq!(graph.dag().node_count(), 1001);
    (0..500).try_for_each(|at| graph.add(touching([x.range(at..=at).write()])).map(drop))?;
    graph.plan_with(checked())?;
    Ok(())
}

fn a_graph_file_with_joins_keeps_its_own_edges() -> Outcome {
    let write = |at| {
        format!(r#"{{"name": "w{at}", "writes": [{{"buffer": "x", "offset": {at}, "bytes": 1}}]}}"#)
    };
    let read = |at| format!(r#"{{"name": "r{at}", "reads": ["x"]}}"#);
    let last = r#"{"name": "last", "after": ["r299"]}"#.to_owned();
    let ops = Vec::from_iter((0..300).map(write).chain((0..300).map(read)).chain([last])).join(",");
    let text = format!(r#"{{"buffers": [{{"name": "x", "bytes": 300}}], "ops": [{ops}]}}"#);
    let plan = GraphFile::parse(text.as_bytes())?.plan(checked())?;
    let find =
        |name| plan.dag().node_indices().find(|&op| plan.dag()[op].name() == name).ok_or(name);
    find("join")?;
    assert!(plan.dag().contains_edge(find("r299")?, find("last")?));
    Ok(())
}

/// Row by row, this many would take days.
fn strided_views_cost_nothing_for_each_row() -> Outcome {
    for is_in_loop in [false, true] {
        let plan = shapes::interleave(1 << 40, is_in_loop)?.plan_with(checked())?;
        assert!((6 << 40..7 << 40).contains(&plan.memory().arena.get()));
    }
    Ok(())
}

fn a_column_that_was_never_written_is_found() -> Outcome {
    const ROWS: usize = 1 << 36;
    let mut graph = Graph::new();
    let x = graph.buffer::<u8>("x", 3 * ROWS);
    graph.add(touching([x.region(3, .., 0..2).write()]))?;
    graph.add(touching([x.region(3, ..ROWS - 5, 2..3).write()]))?;
    graph.add(touching([x.read()]))?;
    let error = graph.plan().unwrap_err();
    let first_gap = 3 * (ROWS as u64 - 5) + 2;
    assert!(
        matches!(error.kind(), ErrorKind::Unwritten { offset, .. } if *offset == first_gap),
        "{error}"
    );
    Ok(())
}

fn a_body_sees_what_changed_since_the_last_loop() -> Outcome {
    let mut graph = Graph::new();
    let (x, mut local) = (graph.slot::<f32>("x", 4), None);
    let nested = |graph: &mut Graph, op: Op| {
        graph.repeat("outer", 2, |body| body.repeat("inner", 2, |body| body.add(op)))
    };
    nested(&mut graph, ops::shift(x, 1.0))?;
    graph.repeat("declares", 2, |body| {
        let own = *local.insert(body.buffer::<f32>("own", 4));
        body.repeat("fills", 1, |body| body.add(ops::fill(own, 0.0)))
    })?;
    assert_error!(
        nested(&mut graph, ops::fill(local.ok_or("no body")?, 1.0)),
        ErrorKind::Invalid { .. },
        "`own`"
    );
    let y = graph.slot::<f32>("y", 4);
    nested(&mut graph, ops::shift(y, 1.0))?;
    graph.place(x, 1)?;
    nested(&mut graph, ops::shift(x, 1.0))?;
    assert_error!(graph.plan(), ErrorKind::Invalid { .. }, "`x`", "device 1");
    Ok(())
}

/// Two rounds in which slices are filled, and then windows of them are summed.
fn sums_of_windows(slices: usize, width: usize) -> Result<(Graph, overlane::Buffer<u32>)> {
    let mut graph = Graph::new();
    let (x, sums) = (graph.buffer::<u32>("x", slices), graph.output::<u32>("sums", 2 * width));
    for round in 0..2 {
        for at in 0..slices {
            graph.add(ops::fill(x.range(at..=at), (at * (round + 1)) as u32))?;
        }
        for (at, sum) in (0..width).zip(round * width..) {
            graph.add(ops::sum(x.range(at..at + width), sums.range(sum..=sum)))?;
        }
    }
    Ok((graph, sums))
}

async fn ops_behind_joins_see_every_write_and_hold_back_every_overwrite(gpu: Executor) -> Outcome {
    let width = 160;
    let (graph, sums) = sums_of_windows(2 * width, width)?;
    assert!(joins(&graph) > 10);
    let of_round =
        |factor| (0..width).map(move |at| ((at..at + width).sum::<usize>() * factor) as u32);
    let expected = Vec::from_iter((1..=2).flat_map(of_round));
    for resident in [overlane::Resident::Never, overlane::Resident::Auto] {
        let program = load_plan(&gpu, graph.plan_with(checked().resident(resident))?).await?;
        let mut frame = program.frame().await?;
        for _ in 0..3 {
            frame[sums].fill(0);
            frame = program.run(frame).await?;
            assert_eq!(frame[sums], expected);
        }
    }
    Ok(())
}
