//! Many small inputs that are already in the frame.

use cudarc::driver::result;
use overlane::{Graph, Grid, Kernel};
use serde_json::Value;

use crate::rig::{Outcome, Rig, address, ensure};

const INPUTS: usize = 1000;
const LEN: usize = 1024;

/// A kernel that takes every input as a parameter, and whose block i sums input i.
fn summing() -> Kernel {
    let each = |text: fn(usize) -> String| (0..INPUTS).map(text).collect::<String>();
    let parameters = each(|at| format!(", const unsigned* p{at}"));
    let cases = each(|at| format!("case {at}: input = p{at}; break;\n"));
    Kernel::cuda("sums", include_str!("sums.cu"))
        .header("parameters", parameters)
        .header("cases", cases)
}

pub async fn small(rig: Rig) -> Outcome<Value> {
    let mut graph = Graph::new();
    let inputs = [(); INPUTS].map(|()| graph.input::<u32>("input", LEN));
    let sums = graph.output::<u32>("sums", INPUTS);
    let args = Vec::from_iter([sums.write()].into_iter().chain(inputs.iter().map(|it| it.read())));
    // SAFETY: a block reads the `LEN` elements of its input, and writes one sum.
    unsafe { graph.launch(&summing(), Grid::new(INPUTS, 32), args) }?;
    let program = rig.gpu.load(graph.plan()?).await?;
    let (mut frame, mut spare) = (program.frame().await?, program.frame().await?);
    let values = Vec::from_iter(0..(INPUTS * LEN) as u32);
    for (&input, values) in inputs.iter().zip(values.chunks(LEN)) {
        frame[input].copy_from_slice(values);
        spare[input].copy_from_slice(values);
    }

    // The baseline only copies. Ours also sums the inputs, as an input that nothing reads is dead.
    let stream = rig.context.new_stream()?;
    let theirs = stream.alloc_zeros::<u32>(INPUTS * LEN)?;
    let target = address(&theirs);
    let samples = interleave!(30, 5, frame = program.run(frame).await?, {
        rig.context.bind_to_thread()?;
        for (&input, to) in inputs.iter().zip((target..).step_by(4 * LEN)) {
            // SAFETY: both sides have `LEN` elements, and stay untouched until the stream has ended.
            unsafe { result::memcpy_htod_async(to, &spare[input], stream.cu_stream()) }?;
        }
        stream.synchronize()?;
    });
    let expected = Vec::from_iter(values.chunks(LEN).map(|input| input.iter().sum::<u32>()));
    ensure(frame[sums] == expected && stream.clone_dtoh(&theirs)? == values, "the inputs")?;
    Ok(samples.report("one pinned copy each"))
}
