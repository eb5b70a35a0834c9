//! Building a graph: which edges are inferred, and what is refused.

use overlane::petgraph::algo::has_path_connecting;
use overlane::petgraph::graph::NodeIndex;
use overlane::{Buffers, Dag, ErrorKind, Graph, Grid, Op, Rows, ops};

use crate::harness::{Outcome, Suite};
use crate::kernels;

pub fn register(suite: &mut Suite) {
    tests!(suite.plain:
        ops_are_ordered_exactly_when_they_conflict,
        edges_stay_in_proportion_to_ops,
        bad_views_and_handles_are_refused_and_change_nothing,
        bad_launches_are_refused,
        reading_what_nothing_wrote_is_refused,
        an_imported_dag_must_order_its_conflicts,
        a_million_ops_in_a_chain_plan_and_a_cycle_through_them_is_named,
    );
}

fn ops_are_ordered_exactly_when_they_conflict() -> Outcome {
    for seed in 0..150 {
        let (mut random, mut graph) = (fastrand::Rng::with_seed(seed), Graph::new());
        let buffer = graph.host::<u16>("x", 120);
        // The model: an op follows each earlier one that it conflicts with, and all that those follow.
        let mut model: Vec<(u128, bool, u32)> = Vec::new();
        for later in 0..20 {
            let pitch = [6, 10, 12, 120][random.usize(..4)];
            let [rows, columns] = [120 / pitch, pitch].map(|len| {
                let start = random.usize(..len);
                start..random.usize(start..=len)
            });
            let bits = rows
                .clone()
                .flat_map(|row| columns.clone().map(move |column| 1u128 << (row * pitch + column)))
                .sum();
            let (view, writes) = (buffer.region(pitch, rows, columns), random.bool());
            graph.add(Op::host(
                [if writes { view.update() } else { view.read() }],
                |_: Rows<u16>| {},
            ))?;
            let conflicting =
                model.iter().enumerate().filter(|(_, old)| old.0 & bits != 0 && (old.1 || writes));
            let follows = conflicting.fold(0, |all, (at, old)| all | old.2 | 1 << at);
            model.push((bits, writes, follows));
            for earlier in 0..later {
                let has_path = has_path_connecting(
                    graph.dag(),
                    NodeIndex::new(earlier),
                    NodeIndex::new(later),
                    None,
                );
                assert_eq!(
                    has_path,
                    follows >> earlier & 1 == 1,
                    "seed {seed}: {earlier} -> {later}"
                );
            }
        }
    }
    Ok(())
}

fn edges_stay_in_proportion_to_ops() -> Outcome {
    let mut graph = Graph::new();
    let (x, total) = (graph.buffer::<u32>("x", 64), graph.buffer::<u32>("total", 1));
    for _ in 0..200 {
        (0..64).try_for_each(|at| graph.add(ops::fill(x.range(at..=at), 1)).map(drop))?;
        graph.add(ops::sum(x, total))?;
    }
    assert!(graph.dag().edge_count() < 4 * graph.dag().node_count());
    Ok(())
}

fn bad_views_and_handles_are_refused_and_change_nothing() -> Outcome {
    let mut graph = Graph::new();
    let (x, y, host) =
        (graph.buffer::<f32>("x", 12), graph.buffer::<f32>("y", 12), graph.host::<f32>("host", 12));
    let (huge, length) = (graph.buffer::<f64>("huge", usize::MAX / 2), graph.length("n", 13));
    let mut sibling = graph.clone();
    let (foreign, foreign_scalar) =
        (sibling.buffer::<f32>("z", 12), sibling.scalar::<f32>("k", ..));
    let _same_index = (graph.buffer::<f32>("z", 12), graph.scalar::<f32>("k", ..));

    assert_error!(
        graph.add(ops::fill(foreign, 0.0).named("f")),
        ErrorKind::Foreign { .. },
        "`f`",
        "graphs.rs"
    );
    assert_error!(graph.add(ops::scale(x, foreign_scalar)), ErrorKind::Foreign { .. });
    assert_error!(
        graph.add(ops::fill(x.range(4..13), 0.0)),
        ErrorKind::OutOfRange { end: 13, len: 12, .. },
        "`x`"
    );
    assert_error!(
        graph.add(ops::fill(x.range(..4).range(2..6), 0.0)),
        ErrorKind::OutOfRange { len: 4, .. }
    );
    assert_error!(graph.add(ops::fill(x.range(..=usize::MAX), 0.0)), ErrorKind::OutOfRange { .. });
    assert_error!(
        graph.add(ops::fill(x.region(5, 0..3, 0..3), 0.0)),
        ErrorKind::OutOfRange { end: 13, .. }
    );
    assert_error!(
        graph.add(ops::fill(x.region(usize::MAX, .., 1..), 0.0)),
        ErrorKind::OutOfRange { .. }
    );
    assert_error!(
        graph.add(ops::fill(x.region(4, .., ..2).range(..1), 0.0)),
        ErrorKind::Invalid { .. }
    );
    assert_error!(
        graph.add(ops::fill(x.first(length), 0.0)),
        ErrorKind::OutOfRange { end: 13, .. }
    );
    assert_error!(graph.add(ops::fill(huge, 0.5)), ErrorKind::Limit { .. }, "`huge`");
    assert_error!(graph.copy(x, y.range(1..)), ErrorKind::ShapeMismatch { .. }, "12", "11");
    assert_error!(
        graph.copy(x.region(4, .., ..2), y.region(6, .., ..3)),
        ErrorKind::ShapeMismatch { .. }
    );
    assert_error!(graph.add(ops::sum(x, y)), ErrorKind::ShapeMismatch { .. });
    assert_error!(graph.copy(x.range(..6), x.range(5..11)), ErrorKind::SelfOverlap { .. });
    assert_error!(
        graph.add(ops::add(x.range(..6), y.range(..6), x.range(1..7))),
        ErrorKind::SelfOverlap { .. }
    );
    assert_error!(graph.add(ops::scale(host, 2.0)), ErrorKind::WrongSpace { .. });
    assert_error!(graph.add(Op::host([x.read()], |_: &[f32]| {})), ErrorKind::WrongSpace { .. });
    assert_error!(graph.order(0.into(), 1.into()), ErrorKind::Foreign { .. });
    assert_eq!(graph.dag().node_count(), 0);
    assert_error!(graph.plan(), ErrorKind::Limit { .. }, "`huge`");
    Ok(())
}

fn bad_launches_are_refused() -> Outcome {
    let (mut graph, kernel, one) = (Graph::new(), kernels::slow_increment(), Grid::new(1, 1));
    let (x, wide) = (graph.buffer::<u32>("x", 1), graph.buffer::<u64>("wide", 1));
    // SAFETY: nothing runs.
    unsafe {
        assert_error!(
            graph.launch(&kernel, one, [x.update()]),
            ErrorKind::Arguments { .. },
            "takes 2",
            "given 1"
        );
        assert_error!(
            graph.launch(&kernel, one, (x.update(), 1u64)),
            ErrorKind::Arguments { .. },
            "argument 2",
            "u64"
        );
        assert_error!(
            graph.launch(&kernel, one, (x.update(), usize::MAX)),
            ErrorKind::Arguments { .. }
        );
        assert_error!(
            graph.launch(&kernel, one, (x.read(), 1u32)),
            ErrorKind::Arguments { .. },
            "read-only"
        );
        assert_error!(
            graph.launch(&kernel, one, (wide.update(), 1u32)),
            ErrorKind::Arguments { .. }
        );
        let mut launch = |grid| graph.launch(&kernel, grid, (x.update(), 1u32));
        assert_error!(launch(Grid::new(1usize << 31, 1)), ErrorKind::Limit { .. }, "2147483648");
        assert_error!(launch(Grid::new((1, 65_536), 1)), ErrorKind::Limit { .. }, "along y");
        assert_error!(launch(Grid::new(1, (64, 32))), ErrorKind::Limit { .. }, "2048");
        assert_error!(launch(Grid::cover(5, 0)), ErrorKind::Invalid { .. });
        assert_error!(launch(Grid::new(5, 1).cluster(2)), ErrorKind::Invalid { .. });
    }
    Ok(())
}

fn reading_what_nothing_wrote_is_refused() -> Outcome {
    let mut graph = Graph::new();
    let out = graph.output::<u32>("out", 8);
    assert_error!(graph.plan(), ErrorKind::Unwritten { offset: 0, .. }, "download out");
    graph.add(ops::fill(out.region(4, .., ..3), 1))?;
    assert_error!(graph.plan(), ErrorKind::Unwritten { offset: 12, .. });
    graph.add(ops::fill(out.region(4, .., 3..), 2))?;
    graph.plan()?;

    // A run with a short length would leave the rest as another run had it.
    let (n, x) = (graph.length("n", 8), graph.buffer::<u32>("x", 8));
    graph.add(ops::fill(x.first(n), 1))?;
    graph.copy(x.first(n), out.first(n))?;
    graph.plan()?;
    graph.copy(x, out)?;
    assert_error!(graph.plan(), ErrorKind::Unwritten { .. }, "`x`");
    Ok(())
}

fn an_imported_dag_must_order_its_conflicts() -> Outcome {
    let (mut buffers, mut dag) = (Buffers::new(), Dag::new());
    let all: Vec<_> =
        (0..100).map(|index| buffers.device::<u32>(&format!("x{index}"), 4)).collect();
    // Nodes in another order than they run in, and more conflicts than one batch of the search takes.
    let readers: Vec<_> =
        all.iter().map(|&x| dag.add_node(ops::scale(x, 2).named("late"))).collect();
    let writers: Vec<_> =
        all.iter().map(|&x| dag.add_node(ops::fill(x, 1).named("early"))).collect();
    let middle = dag.add_node(Op::barrier());
    dag.extend_with_edges(readers.iter().map(|&reader| (middle, reader)));
    dag.extend_with_edges(writers[..99].iter().map(|&writer| (writer, middle)));
    assert_error!(
        Graph::from_dag(buffers.clone(), dag.clone()),
        ErrorKind::Race { .. },
        "early",
        "late",
        "x99"
    );

    dag.add_edge(writers[99], middle, ());
    let mut graph = Graph::from_dag(buffers, dag)?;
    assert_eq!((graph.dag().edge_count(), graph.dag()[readers[7]].name()), (200, "late"));
    let next = graph.add(ops::shift(all[7], 1))?;
    assert!(graph.dag().contains_edge(readers[7], next));
    Ok(graph.plan()?.check()?)
}

fn a_million_ops_in_a_chain_plan_and_a_cycle_through_them_is_named() -> Outcome {
    let mut graph = Graph::new();
    let x = graph.buffer::<u32>("x", 1);
    let first = graph.add(ops::fill(x, 0).named("first"))?;
    let last = (1..1_000_000).try_fold(first, |_, _| graph.add(ops::fill(x, 1)))?;
    assert_eq!(graph.plan_with(overlane::PlanOptions::new().check(false))?.lanes().len(), 1);
    graph.order(last, first)?;
    assert_error!(graph.plan(), ErrorKind::Cycle { len: 1_000_000, .. }, "fill");
    Ok(())
}
