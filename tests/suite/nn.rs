//! The ops of cuDNN and their twins, against plain loops in `f64`.

use overlane::half::{bf16, f16};
use overlane::ops::Float;
use overlane::ops::nn::{self, Pooling, Shaped, Sliding};
use overlane::{BoxError, ErrorKind, Executor, Graph, TensorShape};

use crate::harness::{Outcome, Suite};
use crate::linalg::{Rig, number};

pub fn register(suite: &mut Suite) {
    tests!(suite.plain: tensor_shapes_are_checked_when_the_op_is_added);
    tests!(suite.without_gpu: an_empty_batch_or_a_window_of_padding_costs_nothing);
    tests!(suite.everywhere: convolution_pooling_and_softmax_agree_in_every_type_and_layout);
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

fn all_three<T: Float>() -> Result<Rig, BoxError> {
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
        let [x, w] =
            [xs, ws].map(|it| Vec::from_iter((0..it.len()).map(|_| number(&mut rig.random))));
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
                .filter_map(|(c, tap)| {
                    Some(under([n, c, i, j], tap, dilation)? * get(&w, ws, [k, c, tap[0], tap[1]])?)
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
                if pooling == Pooling::Max {
                    values.into_iter().fold(f64::MIN, f64::max)
                } else {
                    mean
                }
            });
            let y = rig.graph.buffer::<T>("y", ys.len());
            rig.expect(nn::pool(pooling, window, input, sliding, Shaped::new(y, ys)), y, pooled)?;
        }

        let xs = if nth < 6 { xs } else { TensorShape::batch(9, xs.len() / 9) };
        let power = |index| get(&x, xs, index).map_or(0.0, f64::exp);
        let shares = tensor(xs, |[n, c, i, j]| {
            power([n, c, i, j]) / (0..xs.dims()[1]).map(|c| power([n, c, i, j])).sum::<f64>()
        });
        let (input, y) = (rig.give::<T>(&x), rig.graph.buffer::<T>("y", xs.len()));
        rig.expect(nn::softmax(Shaped::new(input, xs), Shaped::new(y, xs)), y, shares)?;
    }
    Ok(rig)
}

async fn convolution_pooling_and_softmax_agree_in_every_type_and_layout(gpu: Executor) -> Outcome {
    all_three::<f64>()?.run(&gpu, 1e-14).await?;
    all_three::<f32>()?.run(&gpu, 1e-6).await?;
    all_three::<f16>()?.run(&gpu, 1e-3).await?;
    all_three::<bf16>()?.run(&gpu, 8e-3).await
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
