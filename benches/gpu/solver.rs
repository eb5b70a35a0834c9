//! Conjugate gradient on a Poisson grid, to convergence: the graph of `examples/solver`.

#[path = "../../examples/solver/poisson.rs"]
mod poisson;

use cudarc::driver::{LaunchConfig, PushKernelArg, result};
use cudarc::nvrtc::Ptx;
use overlane::Graph;
use poisson::{BLOCKS, Poisson};
use serde_json::Value;

use crate::nvrtc::compile;
use crate::rig::{Outcome, Rig, address, ensure};

const SIDE: usize = 256;
const N: usize = SIDE * SIDE;
const TOLERANCE: f64 = 1e-8;
const MOST_TURNS: u32 = 10_000;

pub async fn cg(rig: Rig) -> Outcome<Value> {
    let ((graph, ours), load) = (Poisson::new(SIDE, MOST_TURNS.into())?, poisson::made_load(SIDE));
    let program = rig.gpu.load(graph.plan()?).await?;
    let (mut frame, mut spare) = (program.frame().await?, program.frame().await?);
    ours.fill(&mut frame, &load, TOLERANCE)?;
    ours.fill(&mut spare, &load, TOLERANCE)?;

    let module =
        rig.context.load_module(Ptx::from_binary(compile(&rig.context, poisson::SOURCE)?))?;
    let [apply, advance, turn] = [
        module.load_function("apply")?,
        module.load_function("advance")?,
        module.load_function("turn")?,
    ];
    let stream = rig.context.new_stream()?;
    let memory = stream.alloc_zeros::<f64>(10 * N)?;
    let [x, r, p, q, pq, parts, rr, old, goes_on, turns] =
        std::array::from_fn(|nth| address(&memory) + (nth * N * 8) as u64);
    let (limit, first_rr) = (poisson::limit(&load, TOLERANCE), poisson::limit(&load, 1.0));
    let residual = rig.gpu.host_buffer::<f64>("residual", 1).await?;
    let config = LaunchConfig {
        grid_dim: (BLOCKS as u32, 1, 1),
        block_dim: (BLOCKS as u32, 1, 1),
        shared_mem_bytes: 0,
    };
    let (side, n) = (SIDE as u32, N as u32);
    let mut by_hand = || -> Outcome<u32> {
        let (mut residual, raw, mut count) = (residual.as_mut_slice()?, stream.cu_stream(), 0);
        residual[0] = first_rr;
        rig.context.bind_to_thread()?;
        // SAFETY: every address has room for `N` elements, and the host waits before it reads.
        unsafe {
            result::memcpy_htod_async(r, &spare[ours.load], raw)?;
            result::memcpy_htod_async(rr, &residual[..], raw)?;
            result::memcpy_dtod_async(p, r, 8 * N, raw)?;
            result::memset_d8_async(x, 0, 8 * N, raw)?;
            while residual[0] > limit && count < MOST_TURNS {
                stream.launch_builder(&apply).arg(&p).arg(&q).arg(&pq).arg(&side).launch(config)?;
                let mut launch = stream.launch_builder(&advance);
                [&x, &r, &p, &q, &pq, &rr, &old, &parts]
                    .into_iter()
                    .fold(&mut launch, |launch, it| launch.arg(it))
                    .arg(&n)
                    .launch(config)?;
                let mut launch = stream.launch_builder(&turn);
                [&p, &r, &parts, &old, &rr, &goes_on, &turns]
                    .into_iter()
                    .fold(&mut launch, |launch, it| launch.arg(it))
                    .arg(&limit)
                    .arg(&n)
                    .launch(config)?;
                result::memcpy_dtoh_async(&mut residual[..], rr, raw)?;
                stream.synchronize()?;
                count += 1;
            }
            result::memcpy_dtoh_async(&mut spare[ours.solution], x, raw)?;
        }
        stream.synchronize()?;
        Ok(count)
    };
    let (mut their_turns, on_streams) = (0, rig.gpu.stats().on_streams);
    let samples = interleave!(15, 2, frame = program.run(frame).await?, their_turns = by_hand()?);
    ensure(rig.gpu.stats().on_streams == on_streams, "the loop left the device")?;
    ensure(frame[ours.turns] == [their_turns], "the turns")?;
    for frame in [&frame, &spare] {
        ensure(
            poisson::residual(&load, &frame[ours.solution], SIDE) < 2.0 * TOLERANCE,
            "the residual",
        )?;
    }
    let mut line =
        samples.report("the same kernels on a stream, the host reading the residual each turn");
    line["turns"] = their_turns.into();
    Ok(line)
}

/// The same method with no kernel of its own. Each of its two sums takes a second kernel.
pub async fn in_expressions(rig: Rig) -> Outcome<Value> {
    let (mut graph, load) = (Graph::new(), poisson::made_load(SIDE));
    let (r, x) = (graph.input::<f64>("load", N), graph.output::<f64>("solution", N));
    let (padded, new) =
        (graph.buffer::<f64>("p", (SIDE + 2).pow(2)), graph.buffer::<f64>("r.r", 1));
    let goes_on = graph.buffer::<u32>("goes on", 1);
    let at = |row, column| padded.region(SIDE + 2, row..row + SIDE, column..column + SIDE);
    let (p, limit) = (at(1, 1), poisson::limit(&load, TOLERANCE));
    graph.assign(padded, 0.0)?;
    graph.assign(goes_on, 1)?;
    graph.assign_all([x.set(0.0), p.set(r), new.set((r * r).sum())])?;
    graph.repeat_while("conjugate gradient", goes_on, u64::from(MOST_TURNS), |body| {
        let [q, pq, old] =
            [("q", N), ("p.q", 1), ("old r.r", 1)].map(|it| body.buffer::<f64>(it.0, it.1));
        let applied = 4.0 * p - (at(1, 0) + at(1, 2) + at(0, 1) + at(2, 1));
        body.assign_all([q.set(&applied), pq.set((p * &applied).sum()), old.set((r * r).sum())])?;
        let alpha = old.single() / pq.single();
        let left = r - &alpha * q;
        let squares = (&left * &left).sum();
        body.assign_all([
            x.set(x + alpha * p),
            r.set(left),
            new.set(&squares),
            goes_on.set(squares.gt(limit).cast::<u32>()),
        ])?;
        body.assign(p, r + new.single() / old.single() * p)
    })?;
    let (by_hand, kernels) = Poisson::new(SIDE, MOST_TURNS.into())?;
    let [ours, theirs] = [rig.gpu.load(graph.plan()?).await?, rig.gpu.load(by_hand.plan()?).await?];
    let (mut frame, mut other) = (ours.frame().await?, theirs.frame().await?);
    frame[r].copy_from_slice(&load);
    kernels.fill(&mut other, &load, TOLERANCE)?;
    let samples =
        interleave!(10, 2, frame = ours.run(frame).await?, other = theirs.run(other).await?);
    ensure(poisson::residual(&load, &frame[x], SIDE) < 2.0 * TOLERANCE, "the residual")?;
    Ok(samples.report("the three kernels of `examples/solver`"))
}
