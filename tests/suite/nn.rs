//! The ops of cuDNN and their twins, against plain loops in `f64`.

use overlane::half::{bf16, f16};
use overlane::ops::Float;
use overlane::ops::nn::{self, Pooling, Shaped, Sliding};
use overlane::{BoxError, ErrorKind, Executor, Graph, TensorShape};

use crate::harness::{Outcome, Suite, load};
use crate::rig::{Rig, number, report, run_all};

pub fn register(suite: &mut Suite) {
    tests!(suite.plain: tensor_shapes_are_checked_when_the_op_is_added);
    tests!(suite.everywhere: an_empty_batch_or_a_window_of_padding_costs_nothing);
    tests!(suite.everywhere: convolution_pooling_and_softmax_agree_in_every_type_and_layout, nans_and_infinities_spread_as_in_plain_loops, every_result_of_a_large_tensor_is_right);
}

type Index = [usize; 4];

fn tensor(shape: TensorShape, element: impl Fn(Index) -> f64) -> Vec<f64> {
    let (dims, strides) = (shape.dims(), shape.strides());
    (0..shape.len())
        .map(|at| element([0, 1, 2, 3].map(|axis| at / strides[axis] % dims[axis])))
        .collect()
}

fn get(data: &[f64], shape: TensorShape, index: Index) -> Option<f64> {
    let is_inside = index.iter().zip(shape.dims()).all(|(&at, size)| at < size);
    is_inside.then(|| {
        data[index.iter().zip(shape.strides()).map(|(at, stride)| at * stride).sum::<usize>()]
    })
}

/// Each of `specials` replaces some elements of the images, and one of half of the filters.
fn all_three<T: Float>(specials: &[f64]) -> Result<Rig, BoxError> {
    let mut rig = Rig::new(1);
    for nth in 0..8 {
        let shape = |[n, c, h, w]: Index| {
            if nth % 2 == 0 { TensorShape::nchw(n, c, h, w) } else { TensorShape::nhwc(n, h, w, c) }
        };
        let mut pair =
            |range: std::ops::Range<usize>| [(); 2].map(|()| rig.random.usize(range.clone()));
        let (window, padding, stride, dilation, [c, k]) =
            (pair(2..4), pair(0..2), pair(1..3), pair(1..3), pair(1..10));
        let (xs, ws) = (shape([2, c, 9, 11]), shape([k, c, window[0], window[1]]));
        let [mut x, mut w] =
            [xs, ws].map(|it| Vec::from_iter((0..it.len()).map(|_| number(&mut rig.random))));
        for &special in specials {
            (0..3).for_each(|_| x[rig.random.usize(..xs.len())] = special);
            if nth >= 4 {
                w[rig.random.usize(..ws.len())] = special;
            }
        }
        if !specials.is_empty() {
            // Whole windows, and all the channels of some places.
            x[..xs.len() / 2].fill(specials[0]);
        }
        let taps = || (0..window[0] * window[1]).map(|at| [at / window[1], at % window[1]]);
        let under = |[n, c, i, j]: Index, tap: [usize; 2], dilation: [usize; 2]| {
            let [i, j] = [0, 1].map(|axis| {
                ([i, j][axis] * stride[axis] + tap[axis] * dilation[axis])
                    .wrapping_sub(padding[axis])
            });
            get(&x, xs, [n, c, i, j])
        };
        let (input, filters) =
            (Shaped::new(rig.give::<T>(&x), xs), Shaped::new(rig.give::<T>(&w), ws));
        let sliding = Sliding::new().padding(padding).stride(stride);

        let ys = sliding.dilation(dilation).output(xs, k, window)?;
        let convolved = tensor(ys, |[n, k, i, j]| {
            let terms = (0..c).flat_map(|c| taps().map(move |tap| (c, tap)));
            terms
                .map(|(c, tap)| {
                    under([n, c, i, j], tap, dilation).unwrap_or(0.0)
                        * get(&w, ws, [k, c, tap[0], tap[1]]).unwrap()
                })
                .sum()
        });
        let y = rig.graph.buffer::<T>("y", ys.len());
        rig.expect(
            nn::convolve(input, filters, sliding.dilation(dilation), Shaped::new(y, ys)),
            y,
            convolved,
        )?;

        let ys = sliding.output(xs, c, window)?;
        for pooling in [Pooling::Max, Pooling::Mean] {
            let pooled = tensor(ys, |index| {
                let values = Vec::from_iter(taps().filter_map(|tap| under(index, tap, [1; 2])));
                let mean = values.iter().sum::<f64>() / values.len() as f64;
                if pooling == Pooling::Max && values.iter().any(|it| it.is_nan()) {
                    f64::NAN
                } else if pooling == Pooling::Max {
                    values.into_iter().fold(f64::NEG_INFINITY, f64::max)
                } else {
                    mean
                }
            });
            let y = rig.graph.buffer::<T>("y", ys.len());
            rig.expect(nn::pool(pooling, window, input, sliding, Shaped::new(y, ys)), y, pooled)?;
        }

        let xs = match nth {
            6 => TensorShape::nchw(3, xs.len() / 9, 1, 3),
            7 => TensorShape::batch(2, xs.len() / 2),
            _ => xs,
        };
        let shares = tensor(xs, |[n, c, i, j]| {
            let all = Vec::from_iter((0..xs.dims()[1]).filter_map(|c| get(&x, xs, [n, c, i, j])));
            let max = all.iter().copied().fold(f64::NEG_INFINITY, f64::max);
            (all[c] - max).exp() / all.iter().map(|it| (it - max).exp()).sum::<f64>()
        });
        let (input, y) = (rig.give::<T>(&x), rig.graph.buffer::<T>("y", xs.len()));
        rig.expect(nn::softmax(Shaped::new(input, xs), Shaped::new(y, xs)), y, shares)?;
    }
    Ok(rig)
}

fn in_every_type(specials: &[f64]) -> Result<[(Rig, f64); 4], BoxError> {
    Ok([
        (all_three::<f64>(specials)?, 1e-14),
        (all_three::<f32>(specials)?, 1e-6),
        (all_three::<f16>(specials)?, 1e-3),
        (all_three::<bf16>(specials)?, 8e-3),
    ])
}

async fn convolution_pooling_and_softmax_agree_in_every_type_and_layout(gpu: Executor) -> Outcome {
    run_all(&gpu, in_every_type(&[])?).await
}

async fn nans_and_infinities_spread_as_in_plain_loops(gpu: Executor) -> Outcome {
    let masked = in_every_type(&[f64::NEG_INFINITY])?;
    let mixed = in_every_type(&[f64::INFINITY, f64::NEG_INFINITY, f64::NAN])?;
    run_all(&gpu, masked.into_iter().chain(mixed)).await
}

/// A GPU gets more than 2^23 results with a wide window, which would take a CPU hours.
async fn every_result_of_a_large_tensor_is_right(gpu: Executor) -> Outcome {
    let (width, reach) = if gpu.device().is_gpu() { (2_200_003, 700) } else { (203, 7) };
    let mut faults = Vec::new();
    for shape in [TensorShape::nchw(1, 2, 2, width), TensorShape::nhwc(1, 2, width, 2)] {
        let mut graph = Graph::new();
        let x = graph.input::<f32>("x", shape.len());
        let names = ["max", "mean", "softmax", "convolve"];
        let outputs = names.map(|name| graph.output::<f32>(name, shape.len()));
        let [max, mean, shares, sums] = outputs.map(|it| Shaped::new(it, shape));
        let (input, window) = (Shaped::new(x, shape), [3, 2 * reach + 1]);
        let sliding = Sliding::new().padding([1, reach]);
        let filter_shape = match shape.layout() {
            overlane::Layout::Nhwc => TensorShape::nhwc(2, window[0], window[1], 2),
            _ => TensorShape::nchw(2, 2, window[0], window[1]),
        };
        let ones = graph.buffer::<f32>("ones", filter_shape.len());
        graph.add(overlane::ops::fill(ones, 1.0))?;
        graph.add(nn::pool(Pooling::Max, window, input, sliding, max))?;
        graph.add(nn::pool(Pooling::Mean, window, input, sliding, mean))?;
        graph.add(nn::softmax(input, shares))?;
        graph.add(nn::convolve(input, Shaped::new(ones, filter_shape), sliding, sums))?;
        let program = load(&gpu, &graph, 1).await?;
        let mut frame = program.frame().await?;
        // An element is its column plus its channel, and every window has both rows.
        let [_, channel_step, row_step, column_step] = shape.strides();
        let places = |column| {
            [(0, 0), (0, 1), (1, 0), (1, 1)].map(|(channel, row)| {
                (channel, channel * channel_step + row * row_step + column * column_step)
            })
        };
        let image = &mut frame[x];
        for column in 0..width {
            places(column)
                .into_iter()
                .for_each(|(channel, at)| image[at] = (column + channel) as f32);
        }
        let frame = program.run(frame).await?;
        let results = outputs.map(|it| &frame[it]);
        let (mut wrong, larger_share) = ([None; 4], 1.0 / (1.0 + (-1f64).exp()));
        for column in 0..width {
            let (first, last) =
                (column.saturating_sub(reach) as f64, (column + reach).min(width - 1) as f64);
            for (channel, at) in places(column) {
                let expected = [
                    (last + channel as f64, 0.0),
                    ((first + last) / 2.0 + channel as f64, 0.0),
                    ([1.0 - larger_share, larger_share][channel], 1e-6),
                    (2.0 * (first + last + 1.0) * (last - first + 1.0), 2e-4),
                ];
                for (op, (value, tolerance)) in expected.into_iter().enumerate() {
                    let is_near = (f64::from(results[op][at]) - value).abs() <= tolerance * value;
                    if !is_near {
                        wrong[op] = Some((at, results[op][at], value));
                    }
                }
            }
        }
        let wrong = names.into_iter().zip(wrong).filter(|it| it.1.is_some());
        faults.extend(wrong.map(|it| format!("{shape}: {it:?}")));
    }
    report(faults)
}

fn tensor_shapes_are_checked_when_the_op_is_added() -> Outcome {
    let mut graph = Graph::new();
    let mut shaped = |shape: TensorShape| Shaped::new(graph.input::<f32>("t", shape.len()), shape);
    let [x, w, y, deep, other] =
        [[1, 2, 5, 5], [3, 2, 2, 2], [1, 3, 4, 4], [3, 4, 2, 2], [1, 2, 6, 6]]
            .map(|[n, c, h, w]| shaped(TensorShape::nchw(n, c, h, w)));
    let (flipped, sliding) = (shaped(TensorShape::nhwc(3, 2, 2, 2)), Sliding::new());
    graph.add(nn::convolve(x, w, sliding, y))?;
    for op in [
        nn::convolve(x, deep, sliding, y),
        nn::convolve(x, flipped, sliding, y),
        nn::convolve(x, w, sliding, other),
        nn::softmax(x, y),
    ] {
        assert_error!(graph.add(op), ErrorKind::ShapeMismatch { .. });
    }
    for wrong in [
        sliding.stride([0, 1]),
        sliding.dilation([1, 0]),
        sliding.dilation([9, 1]),
        sliding.padding([usize::MAX; 2]),
    ] {
        assert_error!(
            graph.add(nn::convolve(x, w, wrong, y)),
            ErrorKind::Invalid { .. },
            "does not fit"
        );
    }
    assert_error!(
        graph.add(nn::pool(Pooling::Max, [2, 2], x, sliding.padding([2, 0]), other)),
        ErrorKind::Invalid { .. },
        "padding"
    );
    let short = Shaped::new(graph.buffer::<f32>("short", 49), TensorShape::nchw(1, 2, 5, 5));
    assert_error!(graph.add(nn::softmax(x, short)), ErrorKind::ShapeMismatch { .. }, "49 elements");
    Ok(())
}

async fn an_empty_batch_or_a_window_of_padding_costs_nothing(gpu: Executor) -> Outcome {
    let (mut rig, one) = (Rig::new(0), TensorShape::nchw(1, 1, 1, 1));
    let (x, y, none) =
        (rig.give::<f32>(&[3.0]), rig.give::<f32>(&[0.0]), rig.graph.buffer::<f32>("none", 0));
    let filters =
        Shaped::new(rig.give::<f32>(&[1.0; 1 << 16]), TensorShape::nchw(1 << 16, 1, 1, 1));
    let [from, to] =
        [1, 1 << 16].map(|channels| Shaped::new(none, TensorShape::nchw(0, channels, 1, 1 << 29)));
    rig.graph.add(nn::convolve(from, filters, Sliding::new(), to))?;
    let sliding = Sliding::new().padding([(1 << 29) - 1; 2]).stride([1 << 29; 2]);
    rig.expect(
        nn::pool(Pooling::Mean, [1 << 29; 2], Shaped::new(x, one), sliding, Shaped::new(y, one)),
        y,
        vec![3.0],
    )?;
    rig.run(&gpu, 0.0).await
}
