//! The kernels of `kernels.cu` for one model, each with its twin.

use overlane::half::bf16;
use overlane::{Kernel, Module};

use super::config::{Config, PAGE};
use super::twins::{self, Page, Place};

pub const THREADS: usize = 256;
/// Of a block of `attend_alone`.
pub const LONE_THREADS: usize = 512;

/// A token of a step. Its request's pages are listed from `table` on.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Row {
    pub token: u32,
    pub position: u32,
    pub table: u32,
}

pub struct Kernels {
    pub embed: Kernel,
    pub append: Kernel,
    pub attend_alone: Kernel,
    pub attend_in_batch: Kernel,
    pub project: Kernel,
    pub gate: Kernel,
    pub score: Kernel,
    pub add_attended: Kernel,
    pub add_inner: Kernel,
}

pub fn source(config: &Config) -> String {
    let sizes = [
        ("HIDDEN", config.hidden),
        ("INNER", config.inner),
        ("HEADS", config.heads),
        ("KV_HEADS", config.kv_heads),
        ("HEAD", config.head),
        ("VOCABULARY", config.vocabulary),
        ("PAGE", PAGE),
        ("THREADS", THREADS),
        ("LONE_THREADS", LONE_THREADS),
    ];
    let sizes = sizes.map(|(name, size)| format!("constexpr int {name} = {size};\n")).concat();
    format!(
        "{sizes}constexpr float EPSILON = {:e}f;\n#line 1\n{}",
        config.epsilon,
        include_str!("kernels.cu")
    )
}

/// The blocks that multiply one token by a matrix, by the rule of `multiply`.
pub fn blocks(rows: usize, columns: usize) -> usize {
    let team = columns.div_ceil(32).next_power_of_two().clamp(32, THREADS);
    (rows.div_ceil(2) * team).div_ceil(THREADS)
}

impl Kernels {
    pub fn new(config: &Config) -> Self {
        let module = Module::cuda(source(config));
        // SAFETY: every thread of each waits before it touches anything but what is passed as `early`.
        let kernel = |name| unsafe { module.kernel(name).waits_itself() };
        let [for_append, for_attend, for_project] = [(); 3].map(|()| config.clone());
        let (hidden, epsilon) = (config.hidden, config.epsilon);
        let attend = move |out: &mut [bf16],
                           queries: &[f32],
                           pitch: usize,
                           cache: &[bf16],
                           pages: &[Page],
                           rows: &[Row],
                           layer: usize,
                           _: usize| {
            out.fill(bf16::ZERO);
            let place = Place { config: &for_attend, pages, layer };
            let each = out.chunks_mut(for_attend.queries()).zip(queries.chunks(pitch)).zip(rows);
            each.for_each(|((out, queries), row)| place.attend(out, queries, cache, row));
        };
        Self {
            embed: kernel("embed").twin(
                move |x: &mut [f32], table: &[bf16], rows: &[Row], _: usize| {
                    twins::embed(x, table, rows, hidden);
                },
            ),
            append: kernel("append").twin(
                move |all: &mut [f32],
                      cache: &mut [bf16],
                      pages: &[Page],
                      rows: &[Row],
                      _: &[f32],
                      layer: usize,
                      _: usize| {
                    let place = Place { config: &for_append, pages, layer };
                    let each = all.chunks_mut(for_append.projected()).zip(rows);
                    each.for_each(|(projected, row)| place.append(projected, cache, row));
                },
            ),
            attend_alone: kernel("attend_alone").twin(attend.clone()),
            attend_in_batch: kernel("attend_in_batch").twin(attend),
            project: kernel("project").twin(
                move |queries: &mut [f32],
                      matrix: &[bf16],
                      gain: &[bf16],
                      x: &[f32],
                      cache: &mut [bf16],
                      pages: &[Page],
                      rows: &[Row],
                      _: &[f32],
                      layer: usize| {
                    let mut projected =
                        twins::multiply(matrix, &twins::normalise(x, gain, epsilon));
                    Place { config: &for_project, pages, layer }.append(
                        &mut projected,
                        cache,
                        &rows[0],
                    );
                    queries.copy_from_slice(&projected[..queries.len()]);
                },
            ),
            gate: kernel("gate").twin(
                move |inner: &mut [bf16], matrix: &[bf16], gain: &[bf16], x: &[f32]| {
                    twins::gate(
                        inner,
                        &twins::multiply(matrix, &twins::normalise(x, gain, epsilon)),
                    );
                },
            ),
            score: kernel("score").twin(
                move |logits: &mut [f32], matrix: &[bf16], gain: &[bf16], x: &[f32]| {
                    logits.copy_from_slice(&twins::multiply(
                        matrix,
                        &twins::normalise(x, gain, epsilon),
                    ));
                },
            ),
            add_attended: kernel("add_attended").twin(twins::add_product),
            add_inner: kernel("add_inner").twin(twins::add_product),
        }
    }
}
