//! The `align` example, against one launch for each anti-diagonal of the same tiles.

#[path = "../../examples/align/wavefront.rs"]
mod wavefront;

use std::time::Instant;

use cudarc::driver::CudaSlice;
use overlane::{PlanOptions, Resident};
use serde_json::{Value, json};
use wavefront::{SOURCE, Scoring, Tile, Wavefront, made_pair, plain_score};

use crate::by_hand::{HandGraph, Launch};
use crate::rig::{Outcome, Rig, address, ensure, micros, quantile};

const LEN: usize = 30_000;
const SCORING: Scoring = Scoring { same: 2, different: -3, gap: -4 };

/// The baseline has its letters on the device already, and leaves its scores there.
struct Diagonals {
    graph: HandGraph,
    tile: Tile,
    /// The scores above the tiles, and then the sides.
    scores: CudaSlice<i32>,
}

impl Diagonals {
    fn new(rig: &Rig, letters: &CudaSlice<u8>, tile: Tile) -> Outcome<Self> {
        let (rows, columns) = (LEN.div_ceil(tile.height), LEN.div_ceil(tile.width));
        let source = format!(
            "#define TILE_COLUMNS {}\n{SOURCE}{}",
            tile.width / 32,
            include_str!("diagonal.cu")
        );
        let (diagonal, clear) =
            (rig.load_raw("diagonal", source.clone())?, rig.load_raw("clear", source)?);
        let scores = letters.stream().alloc_zeros::<i32>(LEN + rows * tile.side_len())?;
        letters.stream().synchronize()?;
        let (mut graph, letters, top) = (HandGraph::new(rig)?, address(letters), address(&scores));
        let (count, len, height) = (scores.len() as u32, LEN as u32, tile.height as u32);
        let launch =
            Launch { function: clear, blocks: count.div_ceil(256), threads: 256, shared_bytes: 0 };
        // SAFETY: it touches `count` scores.
        unsafe { graph.add_launch(launch, &[&top, &count], &[]) }?;
        for at in 0..rows + columns - 1 {
            let first_row = (at + 1).saturating_sub(columns);
            let blocks = (rows.min(at + 1) - first_row) as u32;
            let launch = Launch {
                function: diagonal,
                blocks,
                threads: 32,
                shared_bytes: tile.shared_bytes() as u32,
            };
            let (first_row, number) = (first_row as u32, at as u32);
            // SAFETY: each block has a tile within the two sequences.
            unsafe {
                graph.add_launch(
                    launch,
                    &[&letters, &len, &height, &top, &SCORING, &first_row, &number],
                    &[at],
                )
            }?;
        }
        Ok(Self { graph, tile, scores })
    }

    fn score(&self) -> Outcome<Option<i32>> {
        let scores = self.scores.stream().clone_dtoh(&self.scores)?;
        Ok(scores[LEN..].iter().step_by(self.tile.side_len()).copied().max())
    }
}

pub async fn align(rig: Rig) -> Outcome<Value> {
    let [down, across] = made_pair(LEN, 1);
    let expected = plain_score(&down, &across, SCORING);
    let letters = rig.context.new_stream()?.clone_htod(&[&down[..], &across[..]].concat())?;
    let mut tried = Vec::new();
    for tile in [64, 96, 112, 128, 160, 256]
        .into_iter()
        .flat_map(|height| [64, 96, 128, 160, 192, 256].map(|width| Tile { height, width }))
    {
        let mut theirs = Diagonals::new(&rig, &letters, tile)?;
        let time = |_| {
            let start = Instant::now();
            theirs.graph.run().map(|()| micros(start))
        };
        let us = quantile(&(0..7).map(time).collect::<Outcome<Vec<_>>>()?, 0.5);
        ensure(theirs.score()? == Some(expected), "the baseline's score")?;
        tried.push((us, theirs));
    }
    let (_, mut theirs) =
        tried.into_iter().min_by(|a, b| a.0.total_cmp(&b.0)).ok_or("no tile was tried")?;

    let load = async |tile, options| -> Outcome<_> {
        let wavefront = Wavefront::new([LEN; 2], SCORING, tile)?;
        let program = rig.gpu.load(wavefront.graph.plan_with(options)?).await?;
        let mut frame = program.frame().await?;
        frame[wavefront.down].copy_from_slice(&down);
        frame[wavefront.across].copy_from_slice(&across);
        Ok((program, frame, wavefront.score))
    };
    let (program, mut frame, score) = load(Tile::BEST, PlanOptions::new()).await?;
    let samples = interleave!(20, 5, frame = program.run(frame).await?, theirs.graph.run()?);
    ensure(frame[score] == [expected] && theirs.score()? == Some(expected), "the score")?;
    let mut line = samples.report("one launch for each anti-diagonal, in a CUDA Graph");
    line["tiles"] =
        json!({ "ours": format!("{:?}", Tile::BEST), "baseline": format!("{:?}", theirs.tile) });
    line["chose_resident"] = (!program.plan().regions().is_empty()).into();

    let (program, mut frame, score) =
        load(Tile::BEST, PlanOptions::new().resident(Resident::Never)).await?;
    for _ in 0..2 {
        frame = program.run(frame).await?;
    }
    program.recorded().await?;
    let samples = interleave!(3, 2, frame = program.run(frame).await?, {});
    ensure(frame[score] == [expected], "the score without a resident kernel")?;
    line["never_us"] = quantile(&samples.ours, 0.5).into();
    Ok(line)
}
