//! One step of the model as a graph: from some tokens, through the cache, to the tokens that follow.
//!
//! A lone token is bound by reading the weights, so its kernels are fused and start early. A batch
//! multiplies with cuBLAS, and does the rest with expressions.

use overlane::half::bf16;
use overlane::ops::linalg::{Matrix, gemm_f32};
use overlane::{Buffer, Expr, Extent, Graph, Grid, Length, Op, Pages, Result, Slot, View, expr};

use super::config::Config;
use super::kernels::{Kernels, LONE_THREADS, Row, THREADS, blocks};

/// The tokens in a step.
pub const MAX_TOKENS: usize = 256;
/// The tokens in a step that get a successor. They are its first rows.
pub const MAX_PICKS: usize = 64;

/// What a frame or a binding fills.
#[derive(Clone, Copy)]
pub struct Handles {
    /// The tokens and the picks of a batch.
    pub counts: Option<[Length; 2]>,
    pub rows: Buffer<Row>,
    pub pages: Pages<bf16>,
    pub temperatures: Buffer<f32>,
    pub seeds: Buffer<u64>,
    pub picked: Buffer<u32>,
    pub weights: Slot<bf16>,
    pub frequencies: Slot<f32>,
    pub cache: Slot<bf16>,
    pub logits: Slot<f32>,
}

/// The gains of a normalisation, and the matrix that follows it.
type Normed = [View<bf16>; 2];

struct Layer {
    nth: usize,
    project: Normed,
    mix: View<bf16>,
    gate: Normed,
    down: View<bf16>,
}

struct Builder<'a> {
    graph: Graph,
    config: &'a Config,
    kernels: &'a Kernels,
    handles: Handles,
    tokens: Extent,
    padded: Extent,
    /// The residual stream, with a row for each token.
    x: Buffer<f32>,
}

/// Whoever runs it must give rows whose tokens are in the vocabulary, and whose pages are whole and listed.
/// `padding` makes it a graph for batches, which are padded to a multiple of that many rows.
pub fn build(
    config: &Config,
    kernels: &Kernels,
    page_count: usize,
    padding: Option<usize>,
) -> Result<(Graph, Handles)> {
    let &Config { hidden, inner, vocabulary, .. } = config;
    let is_batch = padding.is_some();
    let mut graph = Graph::named(if is_batch { "batch" } else { "token" });
    let counts =
        is_batch.then(|| [graph.length("tokens", MAX_TOKENS), graph.length("picks", MAX_PICKS)]);
    let [tokens, picks] = counts.map_or([1.into(); 2], |it| it.map(Extent::from));
    let padded = padding.map_or(tokens, |step| tokens.in_steps(step));
    let cache = graph.slot("cache", page_count * config.page_len());
    let handles = Handles {
        counts,
        rows: graph.input("rows", tokens),
        pages: graph.pages("pages", cache, page_count)?,
        temperatures: graph.input("temperatures", picks),
        seeds: graph.input("seeds", picks),
        picked: graph.output("picked", picks),
        weights: graph.slot("weights", config.weights_len()),
        frequencies: graph.slot("frequencies", config.frequencies.len()),
        cache,
        logits: graph.slot("logits", MAX_PICKS * vocabulary),
    };
    let x = graph.buffer("x", padded * hidden);
    let mut it = Builder { graph, config, kernels, handles, tokens, padded, x };

    // In the order of `Config::tensors`. Neighbours that take the same input count as one matrix.
    let mut end = 0;
    let mut next = |len: usize| {
        end += len;
        handles.weights.range(end - len..end)
    };
    let table = next(vocabulary * hidden);
    let args = (x.write(), table.read(), handles.rows.read(), tokens);
    // SAFETY: there is a block for each row of `x`, and each token has a row of the table.
    unsafe { it.graph.launch(&kernels.embed, Grid::new(padded, THREADS), args) }?;
    for nth in 0..config.layers {
        let layer = Layer {
            nth,
            project: [next(hidden), next(config.projected() * hidden)],
            mix: next(hidden * config.queries()),
            gate: [next(hidden), next(2 * inner * hidden)],
            down: next(hidden * inner),
        };
        if is_batch { it.batch_layer(layer) } else { it.token_layer(layer) }?;
    }
    let (gain, matrix) =
        (next(hidden), if config.is_tied { table } else { next(vocabulary * hidden) });
    if is_batch {
        let (normed, rows) = (it.normalise(gain)?, padded.min(MAX_PICKS));
        it.multiply(
            "score",
            normed.first(rows * hidden),
            rows,
            matrix,
            0.0,
            handles.logits.first(rows * vocabulary),
        )?;
    } else {
        let args = (
            handles.logits.range(..vocabulary).write(),
            matrix.read().early(),
            gain.read().early(),
            x.read(),
        );
        // SAFETY: the grid and the views have the sizes that the kernel is compiled for.
        unsafe {
            it.graph.launch(&kernels.score, Grid::new(blocks(vocabulary, hidden), THREADS), args)
        }?;
    }
    // The largest of the logits plus Gumbel noise is a sample of their softmax.
    let noise = handles.temperatures.each_column() * gumbel(handles.seeds.each_column());
    let best = (handles.logits.first(picks * vocabulary) + noise).per_row().argmax();
    it.graph.add(Op::assign(handles.picked, best).named("pick"))?;
    Ok((it.graph, handles))
}

/// For each column, a random number from SplitMix64's stream for the row's seed.
fn gumbel(seed: Expr<u64>) -> Expr<f32> {
    let mut bits = seed + expr::column() * 0x9e37_79b9_7f4a_7c15;
    for (shift, factor) in [(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb)] {
        bits = (&bits ^ (&bits >> shift)) * factor;
    }
    let uniform = ((bits >> 41).cast::<f32>() + 0.5) / (1 << 23) as f32;
    -(-uniform.ln()).ln()
}

impl Builder<'_> {
    fn token_layer(&mut self, Layer { nth, project, mix, gate, down }: Layer) -> Result<()> {
        let (&Config { hidden, inner, .. }, kernels, x) = (self.config, self.kernels, self.x);
        let Handles { cache, pages, rows, frequencies, .. } = self.handles;
        let (grid, early) = (
            |rows, columns| Grid::new(blocks(rows, columns), THREADS),
            |it: View<bf16>| it.read().early(),
        );
        let queries = self.graph.buffer::<f32>("queries", self.config.queries());
        let gated = self.graph.buffer::<bf16>("gated", inner);
        // SAFETY: the grids and the views have the sizes that the kernels are compiled for, and `project`
        // keeps to its row's pages.
        unsafe {
            let args = (
                queries.write(),
                early(project[1]),
                early(project[0]),
                x.read(),
                cache.update(),
                pages.list().early(),
                rows.read().early(),
                frequencies.read().early(),
                nth,
            );
            self.graph.launch(&kernels.project, grid(self.config.projected(), hidden), args)?;
            let attended = self.attend(queries, self.config.queries(), nth)?;
            let args = (x.update(), early(mix), attended.read());
            self.graph.launch(&kernels.add_attended, grid(hidden, self.config.queries()), args)?;
            let args = (gated.write(), early(gate[1]), early(gate[0]), x.read());
            self.graph.launch(&kernels.gate, grid(2 * inner, hidden), args)?;
            self.graph.launch(
                &kernels.add_inner,
                grid(hidden, inner),
                (x.update(), early(down), gated.read()),
            )?;
        }
        Ok(())
    }

    fn batch_layer(&mut self, Layer { nth, project, mix, gate, down }: Layer) -> Result<()> {
        let (inner, width, rows) = (self.config.inner, self.config.projected(), self.padded);
        let Handles { cache, pages, frequencies, .. } = self.handles;
        let (normed, projected) =
            (self.normalise(project[0])?, self.graph.buffer("projected", rows * width));
        self.multiply("project", *normed, rows, project[1], 0.0, *projected)?;
        let args = (
            projected.update(),
            cache.update(),
            pages.list(),
            self.handles.rows.read(),
            frequencies.read(),
            nth,
            self.tokens,
        );
        // SAFETY: there is a thread for each pair of a token's projections, which keeps to that row's pages.
        unsafe {
            self.graph.launch(
                &self.kernels.append,
                Grid::cover(self.tokens * (width / 2), THREADS),
                args,
            )
        }?;
        let attended = self.attend(projected, width, nth)?;
        self.multiply("add_attended", *attended, rows, mix, 1.0, *self.x)?;

        let (normed, both) =
            (self.normalise(gate[0])?, self.graph.buffer("gate and up", rows * (2 * inner)));
        self.multiply("gate and up", *normed, rows, gate[1], 0.0, *both)?;
        let [gate, up] =
            [0, inner].map(|first| both.region(2 * inner, .., first..first + inner).rows(0, rows));
        let gated = self.graph.buffer::<bf16>("gated", rows * inner);
        self.graph
            .add(Op::assign(gated, (gate / ((-gate).exp() + 1.0) * up).cast()).named("gate"))?;
        self.multiply("add_inner", *gated, rows, down, 1.0, *self.x)
    }

    /// `queries` has a row of `pitch` numbers for each token, which starts with its queries.
    fn attend(&mut self, queries: Buffer<f32>, pitch: usize, layer: usize) -> Result<Buffer<bf16>> {
        let Handles { cache, pages, rows, .. } = self.handles;
        let attended = self.graph.buffer("attended", self.padded * self.config.queries());
        let args = (
            attended.write(),
            queries.read(),
            pitch,
            cache.read(),
            pages.list().early(),
            rows.read().early(),
            layer,
            self.tokens,
        );
        let (kernel, threads) = match self.handles.counts {
            None => (&self.kernels.attend_alone, LONE_THREADS),
            Some(_) => (&self.kernels.attend_in_batch, THREADS),
        };
        let grid = Grid::new(self.padded * self.config.heads, threads);
        // SAFETY: there is a block for each head of each row, which reads that row's pages up to its position.
        unsafe { self.graph.launch(kernel, grid, args) }?;
        Ok(attended)
    }

    fn normalise(&mut self, gain: View<bf16>) -> Result<Buffer<bf16>> {
        let (x, &Config { hidden, epsilon, .. }) = (self.x, self.config);
        let sizes = self.graph.buffer::<f32>("sizes", self.padded);
        let normed = self.graph.buffer::<bf16>("normed", self.padded * hidden);
        let size = ((x * x).per_row().sum() / hidden as f32 + epsilon).sqrt();
        self.graph.add(Op::assign(sizes, size).named("measure"))?;
        let value = x / sizes.each_column() * gain.each_row().cast::<f32>();
        self.graph.add(Op::assign(normed, value.cast()).named("normalise"))?;
        Ok(normed)
    }

    /// `to = from matrixᵀ + kept to`, for so many `rows`.
    fn multiply(
        &mut self,
        name: &str,
        from: View<bf16>,
        rows: Extent,
        matrix: View<bf16>,
        kept: f64,
        to: View<f32>,
    ) -> Result<()> {
        let inputs = from.len() / rows.bound();
        let outputs = matrix.len() / inputs;
        let [from, matrix] =
            [Matrix::row_major(from, rows, inputs), Matrix::row_major(matrix, outputs, inputs)];
        let product = gemm_f32(1.0, from, matrix.t(), kept, Matrix::row_major(to, rows, outputs));
        self.graph.add(product.named(name)).map(drop)
    }
}
