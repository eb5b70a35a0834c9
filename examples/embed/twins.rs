//! What the CPU does in place of `kernels.cu`.

use super::{HEAD, HIDDEN, INNER, QUERIES};

fn normalise(row: &mut [f32], norm: &[f32]) {
    let mean = row.iter().sum::<f32>() / HIDDEN as f32;
    let variance = row.iter().map(|it| (it - mean).powi(2)).sum::<f32>() / HIDDEN as f32;
    let scale = (variance + 1e-12).sqrt().recip();
    row.iter_mut()
        .enumerate()
        .for_each(|(d, it)| *it = (*it - mean) * scale * norm[d] + norm[HIDDEN + d]);
}

pub fn look_up(
    x: &mut [f32],
    tokens: &[u32],
    words: &[f32],
    positions: &[f32],
    rest: &[f32],
    _: usize,
) {
    for (row, token) in x.chunks_mut(HIDDEN).zip(tokens) {
        let [id, position] = [token & 0xffff, token >> 16].map(|at| at as usize * HIDDEN);
        row.iter_mut()
            .enumerate()
            .for_each(|(d, it)| *it = words[id + d] + positions[position + d] + rest[d]);
        normalise(row, &rest[2 * HIDDEN..]);
    }
}

/// Only `product` makes more than one part.
pub fn add_norm(x: &mut [f32], y: &[f32], rest: &[f32], _: usize, _parts: usize) {
    for (row, y) in x.chunks_mut(HIDDEN).zip(y.chunks(HIDDEN)) {
        row.iter_mut().zip(y).zip(rest).for_each(|((it, y), bias)| *it += y + bias);
        normalise(row, &rest[HIDDEN..]);
    }
}

pub fn gelu(x: &mut [f32], bias: &[f32], _: usize) {
    for (it, bias) in x.chunks_mut(INNER).flat_map(|row| row.iter_mut().zip(bias)) {
        let sum = *it + bias;
        *it = 0.5 * sum * (1.0 + libm::erff(sum * std::f32::consts::FRAC_1_SQRT_2));
    }
}

pub fn attend(out: &mut [f32], qkv: &[f32], bias: &[f32], tiles: &[u32]) {
    for (tile, head) in tiles
        .as_chunks::<3>()
        .0
        .iter()
        .flat_map(|tile| (0..HIDDEN).step_by(HEAD).map(move |head| (tile, head)))
    {
        let [start, len, first] = tile.map(|it| it as usize);
        let part = |token: usize, nth: usize| -> [f32; HEAD] {
            let at = nth * HIDDEN + head;
            std::array::from_fn(|d| qkv[(start + token) * 3 * HIDDEN + at + d] + bias[at + d])
        };
        let [keys, values] =
            [1, 2].map(|nth| Vec::from_iter((0..len).map(|token| part(token, nth))));
        for own in first..len.min(first + QUERIES) {
            let query = part(own, 0);
            let score = |key: &[f32; HEAD]| {
                key.iter().zip(query).map(|(k, q)| k * q).sum::<f32>() / (HEAD as f32).sqrt()
            };
            let scores = Vec::from_iter(keys.iter().map(score));
            let (most, mut sum, mut weight) =
                (scores.iter().copied().fold(f32::MIN, f32::max), [0.0; HEAD], 0.0);
            for (share, value) in scores.iter().map(|score| (score - most).exp()).zip(&values) {
                sum.iter_mut().zip(value).for_each(|(sum, value)| *sum += share * value);
                weight += share;
            }
            out[(start + own) * HIDDEN + head..][..HEAD]
                .copy_from_slice(&sum.map(|sum| sum / weight));
        }
    }
}

pub fn pool(out: &mut [f32], x: &[f32], spans: &[u32]) {
    for (out, span) in out.chunks_mut(HIDDEN).zip(spans.chunks(2)) {
        out.fill(0.0);
        for row in x.chunks(HIDDEN).skip(span[0] as usize).take(span[1] as usize) {
            out.iter_mut().zip(row).for_each(|(sum, it)| *sum += it);
        }
        let length = out.iter().map(|it| it * it).sum::<f32>().sqrt().max(1e-12);
        out.iter_mut().for_each(|it| *it /= length);
    }
}
