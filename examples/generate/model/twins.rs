//! What the kernels compute, in plain Rust for the CPU back end.

use overlane::half::bf16;

use super::config::{Config, PAGE};
use super::kernels::Row;

/// Where a page starts and ends in the cache.
pub type Page = [u64; 2];

fn widen(x: bf16) -> f32 {
    f32::from_bits(u32::from(x.to_bits()) << 16)
}

/// Eight sums, so that the compiler can use vector instructions. The length is a multiple of that.
fn dot(a: &[bf16], b: &[f32]) -> f32 {
    let mut sums = [0.0; 8];
    for (a, b) in a.as_chunks::<8>().0.iter().zip(b.as_chunks::<8>().0) {
        sums = std::array::from_fn(|k| sums[k] + widen(a[k]) * b[k]);
    }
    sums.iter().sum()
}

pub fn embed(x: &mut [f32], table: &[bf16], rows: &[Row], hidden: usize) {
    x.fill(0.0);
    for (x, row) in x.chunks_mut(hidden).zip(rows) {
        x.iter_mut().zip(&table[row.token as usize * hidden..]).for_each(|(x, &it)| *x = widen(it));
    }
}

pub fn normalise(x: &[f32], gain: &[bf16], epsilon: f32) -> Vec<f32> {
    let size = (x.iter().map(|x| x * x).sum::<f32>() / x.len() as f32 + epsilon).sqrt();
    x.iter().zip(gain).map(|(x, &gain)| x / size * widen(gain)).collect()
}

pub fn multiply(matrix: &[bf16], x: &[f32]) -> Vec<f32> {
    matrix.chunks(x.len()).map(|row| dot(row, x)).collect()
}

pub fn gate(inner: &mut [bf16], both: &[f32]) {
    let (gates, ups) = both.split_at(inner.len());
    for ((inner, gate), up) in inner.iter_mut().zip(gates).zip(ups) {
        *inner = bf16::from_f32(gate / (1.0 + (-gate).exp()) * up);
    }
}

pub fn add_product(x: &mut [f32], matrix: &[bf16], from: &[bf16]) {
    let products = multiply(matrix, &Vec::from_iter(from.iter().copied().map(widen)));
    x.iter_mut().zip(products).for_each(|(x, product)| *x += product);
}

/// One layer of the cache.
pub struct Place<'a> {
    pub config: &'a Config,
    pub pages: &'a [Page],
    pub layer: usize,
}

impl Place<'_> {
    /// The heads from `kv_heads` on are those of values.
    fn entry(&self, row: &Row, position: usize, head: usize) -> std::ops::Range<usize> {
        let &Config { kv_heads, head: len, .. } = self.config;
        let page = self.pages[row.table as usize + position / PAGE][0] as usize;
        let start = page + ((self.layer * 2 * kv_heads + head) * PAGE + position % PAGE) * len;
        start..start + len
    }

    /// Turns a token's queries and keys by its position, and stores its keys and values.
    pub fn append(&self, projected: &mut [f32], cache: &mut [bf16], row: &Row) {
        let Config { heads, kv_heads, head, frequencies, .. } = self.config;
        for head in projected.chunks_mut(*head).take(heads + kv_heads) {
            let (low, high) = head.split_at_mut(frequencies.len());
            for ((a, b), frequency) in low.iter_mut().zip(high).zip(frequencies) {
                let (sine, cosine) = (row.position as f32 * frequency).sin_cos();
                (*a, *b) = (*a * cosine - *b * sine, *b * cosine + *a * sine);
            }
        }
        for (nth, head) in projected.chunks(*head).skip(*heads).enumerate() {
            let entry = &mut cache[self.entry(row, row.position as usize, nth)];
            entry.iter_mut().zip(head).for_each(|(to, &it)| *to = bf16::from_f32(it));
        }
    }

    pub fn attend(&self, out: &mut [bf16], queries: &[f32], cache: &[bf16], row: &Row) {
        let &Config { heads, kv_heads, head: len, .. } = self.config;
        for (head, (out, query)) in out.chunks_mut(len).zip(queries.chunks(len)).enumerate() {
            let entry = |position, first| {
                &cache[self.entry(row, position, first + head / (heads / kv_heads))]
            };
            let score = |position| dot(entry(position, 0), query) / (len as f32).sqrt();
            let scores = Vec::from_iter((0..=row.position as usize).map(score));
            let top = scores.iter().copied().fold(f32::MIN, f32::max);
            let (mut sums, mut total) = (vec![0.0; len], 0.0);
            for (position, score) in scores.into_iter().enumerate() {
                let weight = (score - top).exp();
                sums.iter_mut()
                    .zip(entry(position, kv_heads))
                    .for_each(|(sum, &it)| *sum += weight * widen(it));
                total += weight;
            }
            out.iter_mut().zip(sums).for_each(|(out, sum)| *out = bf16::from_f32(sum / total));
        }
    }
}
