//! One graph inside another.

use overlane::{ErrorKind, Executor, Graph, Links, Op, ops};

use crate::harness::{Outcome, Suite, load};
use crate::random::Case;

pub fn register(suite: &mut Suite) {
    tests!(suite.plain: a_link_that_is_missing_or_wrong_is_refused_and_changes_nothing, explicit_edges_come_along);
    tests!(suite.everywhere: a_graph_with_a_loop_is_inlined_twice_on_parts_of_a_buffer, inlined_random_graphs_give_the_same_bytes, an_input_that_is_changed_is_copied_and_a_gate_holds_only_its_own_ops);
}

fn a_link_that_is_missing_or_wrong_is_refused_and_changes_nothing() -> Outcome {
    let mut inner = Graph::new();
    let (from, to, k) =
        (inner.input::<u32>("from", 4), inner.slot::<u32>("to", 4), inner.scalar::<u32>("k", ..));
    let (len, mut own) = (inner.length("len", 4), None);
    inner.repeat("loop", 0, |body| Ok(own.replace(body.buffer::<u32>("own", 4))))?;
    inner.copy(from, to)?;
    inner.add(ops::scale(to, k))?;
    let mut graph = Graph::new();
    let (x, host, ours) =
        (graph.input::<u32>("x", 8), graph.host::<u32>("host", 4), graph.scalar("ours", ..));
    let (longer, before) = (graph.length("longer", 5), format!("{graph:?}"));
    let input = || Links::new().view(from, x.range(..4));
    let mut inline = |links| graph.inline(&inner, links);
    assert_error!(inline(Links::new()), ErrorKind::Invalid { .. }, "`from`", "no link");
    assert_error!(inline(input()), ErrorKind::Invalid { .. }, "`to`");
    assert_error!(inline(input().view(to, x.range(4..))), ErrorKind::Invalid { .. }, "`k`");
    assert_error!(inline(input().view(to, x)), ErrorKind::ShapeMismatch { .. }, "8 elements");
    assert_error!(
        inline(input().view(own.unwrap(), x.range(4..))),
        ErrorKind::Invalid { .. },
        "`own`"
    );
    assert_error!(inline(input().view(to, host)), ErrorKind::WrongSpace { .. });
    assert_error!(
        inline(input().view(to.first(2), x.first(2))),
        ErrorKind::Invalid { .. },
        "all of `to`"
    );
    assert_error!(
        inline(input().view(to, x.region(4, .., ..2))),
        ErrorKind::Invalid { .. },
        "contiguous"
    );
    assert_error!(inline(input().view(to, x.range(6..10))), ErrorKind::OutOfRange { .. });
    assert_error!(inline(input().view(x.range(4..), to)), ErrorKind::Foreign { .. });
    assert_error!(inline(input().length(len, longer)), ErrorKind::ShapeMismatch { .. });
    assert_error!(
        inline(input().view(to, x.range(2..6)).scalar(k, ours)),
        ErrorKind::Invalid { .. },
        "overlaps another"
    );
    assert_eq!(format!("{graph:?}"), before);
    Ok(())
}

fn explicit_edges_come_along() -> Outcome {
    let mut inner = Graph::new();
    let [a, b] = ["a", "b"].map(|name| inner.buffer::<u8>(name, 1));
    let (first, second) = (inner.add(ops::fill(a, 1))?, inner.add(ops::fill(b, 1))?);
    inner.order(second, first)?;
    let mut graph = Graph::new();
    graph.add(Op::barrier())?;
    let nodes = graph.inline(&inner, Links::new())?;
    assert!(
        graph.dag().contains_edge(nodes[second.index()].unwrap(), nodes[first.index()].unwrap())
    );
    Ok(())
}

async fn a_graph_with_a_loop_is_inlined_twice_on_parts_of_a_buffer(gpu: Executor) -> Outcome {
    let mut cube = Graph::new();
    let (len, k) = (cube.length("len", 4), cube.scalar::<u32>("k", ..10));
    let (from, to) = (cube.input::<u32>("from", 4), cube.output::<u32>("to", 4));
    cube.add(ops::fill(to, k))?;
    cube.repeat("cube", 3, |body| {
        body.add(ops::mul(from.first(len), to.first(len), to.first(len)))
    })?;

    let mut graph = Graph::new();
    let (factor, used) = (graph.scalar::<u32>("factor", 1..), graph.length("used", 4));
    let (x, y) = (graph.input::<u32>("x", 8), graph.output::<u32>("y", 8));
    for (source, target) in [(0..4, 4..8), (4..8, 0..4)] {
        let links = Links::new().view(from, x.range(source)).view(to, y.range(target));
        let nodes = graph.inline(&cube, links.scalar(k, factor).length(len, used))?;
        assert_eq!(Vec::from_iter(nodes.iter().map(Option::is_some)), [false, false, true, true]);
    }
    let program = load(&gpu, &graph, 1).await?;
    let mut frame = program.frame().await?;
    frame[x].copy_from_slice(&[1, 2, 3, 4, 5, 6, 7, 8]);
    assert_error!(frame.set(factor, 0), ErrorKind::Parameter { .. }, "1..");
    assert_error!(frame.set(factor, 10), ErrorKind::Parameter { .. }, "..10");
    for (by, items, expected) in
        [(1, 4, [125, 216, 343, 512, 1, 8, 27, 64]), (2, 1, [250, 2, 2, 2, 2, 2, 2, 2])]
    {
        frame.set(factor, by)?;
        frame.set_len(used, items)?;
        frame = program.run(frame).await?;
        assert_eq!(frame[y], expected);
    }
    Ok(())
}

async fn inlined_random_graphs_give_the_same_bytes(gpu: Executor) -> Outcome {
    for case in (0..12).map(Case::new) {
        let (mut graph, mut links) = (Graph::new(), Links::new());
        let inputs =
            Vec::from_iter(case.inputs.iter().map(|it| graph.input::<u32>("in", it.len())));
        let outputs =
            Vec::from_iter(case.outputs.iter().map(|it| graph.output::<u32>("out", it.len())));
        let hosts = Vec::from_iter(case.hosts.iter().map(|it| graph.host::<u32>("host", it.len())));
        for (theirs, ours) in
            [(&case.inputs, &inputs), (&case.outputs, &outputs), (&case.hosts, &hosts)]
        {
            links = theirs
                .iter()
                .zip(ours)
                .fold(links, |links, (&theirs, &ours)| links.view(theirs, ours));
        }
        graph.inline(&case.graph, links)?;
        let program = load(&gpu, &graph, 1).await?;
        let ([data, expected], mut frame) = (case.sample(0), program.frame().await?);
        inputs.iter().zip(&data).for_each(|(&input, data)| frame[input].copy_from_slice(data));
        let frame = program.run(frame).await?;
        assert!(Vec::from_iter(outputs.iter().map(|&output| &frame[output])) == expected);
    }
    Ok(())
}

async fn an_input_that_is_changed_is_copied_and_a_gate_holds_only_its_own_ops(
    gpu: Executor,
) -> Outcome {
    let mut double = Graph::new();
    let (from, to) = (double.input::<u32>("from", 1), double.output::<u32>("to", 1));
    let gate = double.add(Op::gate())?;
    double.add(ops::scale(from, 2))?;
    double.copy(from, to)?;
    let mut graph = Graph::new();
    let (x, y) = (graph.input::<u32>("x", 1), graph.output::<u32>("y", 2));
    let mut gates = Vec::new();
    for at in 0..2 {
        gates.extend(
            graph.inline(&double, Links::new().view(from, x).view(to, y.range(at..=at)))?
                [gate.index()],
        );
    }
    assert!(!overlane::petgraph::algo::has_path_connecting(graph.dag(), gates[0], gates[1], None));
    let program = load(&gpu, &graph, 1).await?;
    let mut frame = program.frame().await?;
    frame[x][0] = 21;
    let mut run = program.run(frame);
    gates.into_iter().try_for_each(|gate| run.gate(gate).map(overlane::Gate::open))?;
    assert_eq!(run.await?[y], [42; 2]);
    Ok(())
}
