//! `ops::fft`, against the sums that define it.

use std::f64::consts::TAU;

use overlane::expr::{Complex, Stored};
use overlane::ops::{Real, fft};
use overlane::{ErrorKind, Executor, Graph};

use crate::harness::{Outcome, Suite, load};

pub fn register(suite: &mut Suite) {
    tests!(suite.everywhere: transforms_match_their_sums, the_number_of_transforms_follows_a_length);
    tests!(suite.on_cuda: large_and_awkward_transforms_fit_their_workspaces);
    tests!(suite.plain: wrong_sizes_are_refused);
}

fn direct(samples: &[Complex<f64>], [rows, columns]: [usize; 2]) -> Vec<Complex<f64>> {
    let turns = |a: usize, b: usize| {
        (a / columns * (b / columns)) as f64 / rows as f64
            + (a % columns * (b % columns)) as f64 / columns as f64
    };
    let bin = |one: &[Complex<f64>], k| {
        (0..one.len()).map(|j| one[j] * Complex::cis(-TAU * turns(j, k))).sum()
    };
    samples
        .chunks(rows * columns)
        .flat_map(|one| (0..one.len()).map(move |k| bin(one, k)))
        .collect()
}

/// All four transforms of three signals. `skew` moves the real views off a complex number's alignment.
async fn check<T: Real + Into<f64>>(
    gpu: &Executor,
    size @ [rows, columns]: [usize; 2],
    skew: usize,
    error: f64,
) -> Outcome
where
    Complex<T>: Stored,
{
    let (mut graph, samples, bins) = (Graph::new(), rows * columns, columns / 2 + 1);
    let noise = graph.input::<f32>("noise", 6 * samples);
    let [re, im] = [0, 3 * samples].map(|start| noise.range(start..start + 3 * samples));
    let [spectra, again] = [(); 2].map(|()| graph.output::<Complex<T>>("complex", 3 * samples));
    let (halves, back) = (
        graph.output::<Complex<T>>("halves", 3 * rows * bins),
        graph.output::<T>("back", 3 * samples),
    );
    let [real, real_back] =
        [(); 2].map(|()| graph.buffer::<T>("real", 3 * samples + skew).range(skew..));
    graph.assign_all([
        spectra.set(overlane::Expr::complex(re.cast::<T>(), im.cast::<T>())),
        real.set(re.cast::<T>()),
    ])?;
    graph.add(fft::forward(size, spectra, spectra))?;
    graph.add(fft::inverse(size, spectra, again))?;
    graph.add(fft::forward_real(size, real, halves))?;
    graph.add(fft::inverse_real(size, halves, real_back))?;
    graph.copy(real_back, back)?;
    let (program, mut random) = (load(gpu, &graph, 1).await?, fastrand::Rng::with_seed(1));
    let (mut frame, replayed) = (program.frame().await?, gpu.stats().replayed);
    for _ in 0..2 {
        frame[noise].fill_with(|| random.f32() - 0.5);
        frame = program.run(frame).await?;
        let data = Vec::from_iter((0..3 * samples).map(|at| {
            Complex::new(frame[noise][at].into(), frame[noise][3 * samples + at].into())
        }));
        let reals = Vec::from_iter(data.iter().map(|it: &Complex<f64>| Complex::from(it.re)));
        let scaled =
            |all: &[Complex<f64>]| Vec::from_iter(all.iter().map(|it| it * samples as f64));
        let widen = |all: &[Complex<T>]| {
            Vec::from_iter(all.iter().map(|it| Complex::new(it.re.into(), it.im.into())))
        };
        let expected_halves =
            direct(&reals, size).chunks(columns).flat_map(|row| row[..bins].to_vec()).collect();
        for (got, expected) in [
            (widen(&frame[spectra]), direct(&data, size)),
            (widen(&frame[again]), scaled(&data)),
            (widen(&frame[halves]), expected_halves),
            (frame[back].iter().map(|&it| Complex::from(it.into())).collect(), scaled(&reals)),
        ] {
            let worst = got
                .iter()
                .zip(&expected)
                .map(|(a, b): (&Complex<f64>, _)| (a - b).norm())
                .fold(0.0, f64::max);
            assert!(
                got.len() == expected.len() && worst <= error * samples as f64,
                "{size:?}: {worst}"
            );
        }
    }
    assert!(gpu.stats().replayed > replayed || !gpu.device().is_gpu());
    Ok(())
}

async fn transforms_match_their_sums(gpu: Executor) -> Outcome {
    for (size, skew) in
        [([1, 1], 0), ([1, 64], 0), ([1, 15], 1), ([1, 131], 0), ([6, 10], 1), ([5, 1], 0)]
    {
        check::<f32>(&gpu, size, skew, 2e-6).await?;
    }
    check::<f64>(&gpu, [8, 7], 1, 1e-13).await
}

/// Each signal is one wave, so its spectrum has one bin.
async fn check_waves(gpu: &Executor, size: usize, counts: &[usize]) -> Outcome {
    let (mut graph, bins) = (Graph::new(), size / 2 + 1);
    let count = graph.length("count", counts[0]);
    let (waves, spectra) = (
        graph.buffer::<f32>("waves", count * size),
        graph.buffer::<Complex<f32>>("spectra", count * bins),
    );
    let (peaks, back) =
        (graph.output::<u32>("peaks", count), graph.buffer::<f32>("back", count * size));
    let (index, error) = (overlane::expr::index(), graph.output::<f32>("error", 1));
    let turns = (&index / size as u64 % 50 + 1) * (&index % size as u64) % size as u64;
    graph.assign(waves, (turns.cast::<f32>() * (TAU / size as f64) as f32).cos())?;
    graph.add(fft::forward_real(size, waves, spectra))?;
    graph.add(fft::inverse_real(size, spectra, back))?;
    graph.assign(peaks, spectra.norm_sqr().per_row().argmax())?;
    graph.assign(error, (back / size as f32 - waves).abs().max())?;
    let program = load(gpu, &graph, 1).await?;
    let mut frame = program.frame().await?;
    for &len in counts {
        frame.set_len(count, len)?;
        frame = program.run(frame).await?;
        assert_eq!(frame[peaks], Vec::from_iter((0..len as u32).map(|it| it % 50 + 1)));
        assert!(frame[error][0] < 1e-4, "{len} of {size}: {:?}", &frame[error]);
    }
    Ok(())
}

async fn the_number_of_transforms_follows_a_length(gpu: Executor) -> Outcome {
    check_waves(&gpu, 105, &[100, 100, 1, 0, 77, 77, 64]).await
}

async fn large_and_awkward_transforms_fit_their_workspaces(gpu: Executor) -> Outcome {
    check_waves(&gpu, 1 << 15, &[3000, 3000, 2999]).await?;
    check_waves(&gpu, 1 << 24, &[1, 1]).await?;
    check_waves(&gpu, 1_048_583, &[3, 3]).await?;
    gpu.trim().await?;
    check_waves(&gpu, 4099, &[2000, 5]).await
}

fn wrong_sizes_are_refused() -> Outcome {
    let mut graph = Graph::new();
    let (real, complex) =
        (graph.slot::<f32>("real", 16), graph.slot::<Complex<f32>>("complex", 16));
    for op in [
        fft::forward(5, complex, complex),
        fft::forward_real(8, real, complex),
        fft::inverse_real([2, 4], complex, real),
        fft::forward(2, complex.region(4, .., ..2), complex.region(4, .., 2..)),
    ] {
        assert_error!(graph.add(op), ErrorKind::ShapeMismatch { .. });
    }
    assert_error!(
        graph.add(fft::forward(4, complex.range(..8), complex.range(4..12))),
        ErrorKind::SelfOverlap { .. }
    );
    assert_error!(graph.add(fft::forward(0, complex, complex)), ErrorKind::Invalid { .. });
    assert_error!(
        graph.add(fft::forward([usize::MAX; 2], complex, complex)),
        ErrorKind::Limit { .. }
    );
    Ok(())
}
