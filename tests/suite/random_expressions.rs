//! Random expressions on views at any alignment, against the same operations in plain Rust.

use std::fmt::Debug;

use fastrand::Rng;
use overlane::half::f16;
use overlane::{Buffer, Executor, Expr, Frame, Graph, Number, View, expr, ops};

use crate::harness::{Outcome, Suite, load, rounds};

pub fn register(suite: &mut Suite) {
    tests!(suite.everywhere: random_expressions_match_plain_rust);
    tests!(suite.with_nvrtc: random_expressions_compile);
}

/// An expression, and its value for each element.
type Pair<T> = (Expr<T>, Vec<T>);
type Fill = Box<dyn Fn(&mut Frame) + Send>;
type Check = Box<dyn Fn(&Frame) + Send>;

#[derive(Clone, Copy)]
enum Exact {
    Integer(i128),
    Float(f64),
}

trait Model: Number + PartialOrd + Debug {
    const IS_FLOAT: bool;
    fn exact(self) -> Exact;
    /// As `as` does.
    fn from_exact(value: Exact) -> Self;
    fn combine(choice: u8, a: &Pair<Self>, b: &Pair<Self>) -> Pair<Self>;
}

fn zip<T: Copy, U>(a: &Pair<T>, b: &Pair<T>, rule: impl Fn(T, T) -> U) -> Vec<U> {
    a.1.iter().zip(&b.1).map(|(&a, &b)| rule(a, b)).collect()
}

macro_rules! integers {
    ($($type:ident)*) => {$(
        impl Model for $type {
            const IS_FLOAT: bool = false;

            fn exact(self) -> Exact {
                Exact::Integer(self.into())
            }

            fn from_exact(value: Exact) -> Self {
                match value {
                    Exact::Integer(it) => it as Self,
                    Exact::Float(it) => it as Self,
                }
            }

            fn combine(choice: u8, a: &Pair<Self>, b: &Pair<Self>) -> Pair<Self> {
                let (x, y) = (&a.0, &b.0);
                match choice % 10 {
                    0 => (x + y, zip(a, b, Self::wrapping_add)),
                    1 => (x - y, zip(a, b, Self::wrapping_sub)),
                    2 => (x * y, zip(a, b, Self::wrapping_mul)),
                    3 => (x / y, zip(a, b, |a, b| if b == 0 { 0 } else { a.wrapping_div(b) })),
                    4 => (x % y, zip(a, b, |a, b| a.checked_rem(b).unwrap_or(0))),
                    5 => (x & !y, zip(a, b, |a, b| a & !b)),
                    6 => ((x | y) ^ -x, zip(a, b, |a, b| (a | b) ^ a.wrapping_neg())),
                    7 => (x << y, zip(a, b, |a, b| a.wrapping_shl(b as u32))),
                    8 => (x >> y, zip(a, b, |a, b| a.wrapping_shr(b as u32))),
                    _ => (x.abs().minimum(y), zip(a, b, |a, b| (i128::from(a).unsigned_abs() as Self).min(b))),
                }
            }
        }
    )*};
}

macro_rules! floats {
    ($($type:ident $working:ident $round:expr;)*) => {$(
        impl Model for $type {
            const IS_FLOAT: bool = true;

            fn exact(self) -> Exact {
                Exact::Float(self.into())
            }

            fn from_exact(value: Exact) -> Self {
                $round(match value {
                    Exact::Integer(it) => it as $working,
                    Exact::Float(it) => it as $working,
                })
            }

            fn combine(choice: u8, a: &Pair<Self>, b: &Pair<Self>) -> Pair<Self> {
                let (x, y) = (&a.0, &b.0);
                let each = |rule: fn($working, $working) -> $working| zip(a, b, |a, b| $round(rule(a.into(), b.into())));
                match choice % 8 {
                    0 => (x + y, each(|a, b| a + b)),
                    1 => (x - y, each(|a, b| a - b)),
                    2 => (x * y, each(|a, b| a * b)),
                    3 => (x / y, each(|a, b| a / b)),
                    4 => (x % y, each(|a, b| a % b)),
                    5 => (x.abs().sqrt(), each(|a, _| a.abs().sqrt())),
                    6 => (-x.floor() - y.round(), each(|a, b| -a.floor() - b.round())),
                    _ => (x.maximum(y), each(|a, b| if b.is_nan() || b > a { b } else { a })),
                }
            }
        }
    )*};
}

integers!(u8 i16 u32 i64);
floats! {
    f16 f32 f16::from_f32;
    f32 f32 f32::from;
    f64 f64 f64::from;
}

/// Calls a generic method with one of the types.
macro_rules! with_any_type {
    ($maker:ident.$method:ident$(::<$other:ty>)?($($argument:expr)?)) => {
        match $maker.random.u8(..7) {
            0 => $maker.$method::<u8, $($other)?>($($argument)?),
            1 => $maker.$method::<i16, $($other)?>($($argument)?),
            2 => $maker.$method::<u32, $($other)?>($($argument)?),
            3 => $maker.$method::<i64, $($other)?>($($argument)?),
            4 => $maker.$method::<f16, $($other)?>($($argument)?),
            5 => $maker.$method::<f32, $($other)?>($($argument)?),
            _ => $maker.$method::<f64, $($other)?>($($argument)?),
        }
    };
}

struct Maker {
    random: Rng,
    graph: Graph,
    /// Of the expression that is being made.
    rows: usize,
    columns: usize,
    fills: Vec<Fill>,
    checks: Vec<Check>,
}

/// Any NaN equals any other. With `by_value`, the two zeros are equal too.
fn is_same<T: Model>(a: T, b: T, by_value: bool) -> bool {
    match (a.exact(), b.exact()) {
        (Exact::Float(x), Exact::Float(y)) => {
            (x.is_nan() && y.is_nan()) || x.to_bits() == y.to_bits() || (by_value && x == y)
        }
        _ => a == b,
    }
}

impl Maker {
    fn number<T: Model>(&mut self) -> T {
        T::from_exact(match self.random.u16(..3000) {
            0 => Exact::Float(f64::NAN),
            1..100 => Exact::Float(if self.random.bool() { 0.0 } else { -1e30 }),
            100..1000 => Exact::Integer(self.random.i128(-3..4)),
            _ if T::IS_FLOAT => Exact::Float(200.0 * self.random.f64() - 100.0),
            _ => Exact::Integer(self.random.i64(..).into()),
        })
    }

    fn input<T: Model>(&mut self, len: usize) -> (Buffer<T>, Vec<T>) {
        let (buffer, data) =
            (self.graph.input("x", len), Vec::from_iter((0..len).map(|_| self.number())));
        let own = data.clone();
        self.fills.push(Box::new(move |frame| frame[buffer].copy_from_slice(&own)));
        (buffer, data)
    }

    /// A view of the shape, at any offset and with any pitch, and where its elements are in its buffer.
    fn place<T: Model>(&mut self) -> (Buffer<T>, Vec<T>, View<T>, Vec<usize>) {
        let (rows, columns, start) =
            (self.rows, self.columns, self.random.usize(..2) * self.random.usize(..20));
        let pitch = columns + self.random.usize(..2) * self.random.usize(..20);
        let (buffer, data) = self.input(start + rows * pitch + 20);
        let places = (0..rows * columns).map(|at| start + at / columns * pitch + at % columns);
        (
            buffer,
            data,
            buffer.range(start..start + rows * pitch).region(pitch, .., ..columns),
            places.collect(),
        )
    }

    fn each<T>(&self, value: impl Fn(usize, usize) -> T) -> Vec<T> {
        (0..self.rows * self.columns)
            .map(|at| value(at / self.columns, at % self.columns))
            .collect()
    }

    fn leaf<T: Model>(&mut self, choice: u8) -> Pair<T> {
        let (skipped, columns) = (self.random.usize(..4), self.columns);
        let position = |at: usize| T::from_exact(Exact::Integer(at as i128));
        match choice {
            0 => {
                let (buffer, data) = self.input(skipped + columns);
                (buffer.range(skipped..).each_row(), self.each(|_, column| data[skipped + column]))
            }
            1 => {
                let (buffer, data) = self.input(skipped + self.rows);
                (buffer.range(skipped..).each_column(), self.each(|row, _| data[skipped + row]))
            }
            2 => {
                let (buffer, data) = self.input(skipped + 1);
                (buffer.range(skipped..).single(), self.each(|_, _| data[skipped]))
            }
            3 => {
                let constant = self.number::<T>();
                (constant.into(), self.each(|_, _| constant))
            }
            4 => (expr::index().cast(), self.each(|row, column| position(row * columns + column))),
            5 => (
                (expr::row() ^ expr::column()).cast(),
                self.each(|row, column| position(row ^ column)),
            ),
            _ => {
                let (_, data, view, places) = self.place::<T>();
                (view.into(), places.into_iter().map(|at| data[at]).collect())
            }
        }
    }

    fn cast<From: Model, To: Model>(&mut self, depth: u8) -> Pair<To> {
        let (from, values) = self.grow::<From>(depth);
        // The model would round twice on the way to half precision.
        if To::IS_FLOAT && size_of::<To>() == 2 {
            let through = |it: From| To::from_exact(f32::from_exact(it.exact()).exact());
            return (from.cast::<f32>().cast(), values.into_iter().map(through).collect());
        }
        (from.cast(), values.into_iter().map(|it| To::from_exact(it.exact())).collect())
    }

    fn test<T: Model>(&mut self, depth: u8) -> Pair<bool> {
        let [a, b] = [(); 2].map(|()| self.grow::<T>(depth));
        match self.random.u8(..3) {
            0 => (a.0.lt(&b.0), zip(&a, &b, |a, b| a < b)),
            1 => (a.0.ge(&b.0), zip(&a, &b, |a, b| a >= b)),
            _ => (
                a.0.ne(&b.0) & !a.0.gt(&b.0),
                zip(&a, &b, |a, b| a.partial_cmp(&b).is_none_or(|it| it.is_lt())),
            ),
        }
    }

    fn grow<T: Model>(&mut self, depth: u8) -> Pair<T> {
        let (choice, Some(below)) = (self.random.u8(..), depth.checked_sub(1)) else {
            let choice = self.random.u8(..12);
            return self.leaf(choice);
        };
        match self.random.u8(..6) {
            0 => with_any_type!(self.cast::<T>(below)),
            1 => {
                let (test, [a, b]) =
                    (with_any_type!(self.test(below / 2)), [(); 2].map(|()| self.grow::<T>(below)));
                let chosen = (0..test.1.len()).map(|at| if test.1[at] { a.1[at] } else { b.1[at] });
                (test.0.choose(&a.0, &b.0), chosen.collect())
            }
            _ => T::combine(choice, &self.grow(below), &self.grow(below / 2)),
        }
    }

    /// Makes an output of a buffer, and expects these values in it.
    fn expect<T: Model>(&mut self, buffer: Buffer<T>, expected: Vec<T>, what: &str) {
        let output = self.graph.output("y", buffer.extent());
        self.graph.copy(buffer, output).unwrap();
        let (by_value, name) = (what == "max", std::any::type_name::<T>());
        let what = format!(
            "check {}, {what} of {} by {} {name}",
            self.checks.len(),
            self.rows,
            self.columns
        );
        self.checks.push(Box::new(move |frame| {
            assert_eq!(frame[output].len(), expected.len(), "{what}");
            let wrong = frame[output]
                .iter()
                .zip(&expected)
                .enumerate()
                .find(|(_, (got, expected))| !is_same(**got, **expected, by_value));
            assert!(wrong.is_none(), "{what}: {wrong:?}");
        }));
    }

    /// Adds one op. A result's neighbours in its buffer must stay as they were.
    fn op<T: Model>(&mut self) {
        let shapes = [
            [1, 1],
            [1, 700],
            [9, 31],
            [1, 9001],
            [1, 70_003],
            [3, 5000],
            [70, 130],
            [2100, 3],
            [300, 64],
        ];
        [self.rows, self.columns] = shapes[self.random.usize(..shapes.len())];
        let (depth, choice, (rows, columns)) =
            (self.random.u8(..4), self.random.u8(..), (self.rows, self.columns));
        // An operation with two operands, one of which gives the shape.
        let (value, values) = T::combine(choice % 3, &self.leaf(u8::MAX), &self.grow(depth));
        let (buffer, mut data, view, places) = self.place::<T>();
        let add = |a: T, b: T| T::combine(0, &(a.into(), vec![a]), &(b.into(), vec![b])).1[0];
        match self.random.u8(..8) {
            0 if !T::IS_FLOAT => {
                self.graph.add(ops::prefix_sum(value, view)).unwrap();
                let mut sum = T::from_exact(Exact::Integer(0));
                for (at, value) in places.into_iter().zip(values) {
                    sum = add(sum, value);
                    data[at] = sum;
                }
                return self.expect(buffer, data, "prefix sum");
            }
            1 => {
                let test = with_any_type!(self.test(0));
                let kept = self.graph.select(value, test.0).unwrap();
                let expected = values.into_iter().zip(test.1).filter(|it| it.1).map(|it| it.0);
                return self.expect(kept, expected.collect(), "select");
            }
            2..5 => _ = self.graph.assign(view, value).unwrap(),
            axis => {
                let (lines, line_of): (_, &dyn Fn(usize) -> usize) = match axis {
                    5 => (rows, &|at| at / columns),
                    6 => (columns, &|at| at % columns),
                    _ => (1, &|_| 0),
                };
                let (most, place, sum) = match axis {
                    5 => (
                        value.per_row().max(),
                        value.per_row().argmax(),
                        value.cast::<i16>().per_row().sum_as::<i64>(),
                    ),
                    6 => (
                        value.per_column().max(),
                        value.per_column().argmax(),
                        value.cast::<i16>().per_column().sum_as(),
                    ),
                    _ => (value.max(), value.argmax(), value.cast::<i16>().sum_as()),
                };
                let results = (
                    self.graph.buffer("max", lines),
                    self.graph.buffer("at", lines),
                    self.graph.buffer("sum", lines),
                );
                self.graph
                    .assign_all([
                        view.set(value),
                        results.0.set(most),
                        results.1.set(place),
                        results.2.set(sum),
                    ])
                    .unwrap();
                let mut each = vec![Vec::new(); lines];
                values.iter().enumerate().for_each(|(at, &value)| each[line_of(at)].push(value));
                let is_nan = |it: &T| it.partial_cmp(it).is_none();
                let first_most = |line: &Vec<T>| {
                    line.iter().position(is_nan).unwrap_or_else(|| {
                        (0..line.len())
                            .fold(0, |best, at| if line[at] > line[best] { at } else { best })
                    })
                };
                let sum = |line: &Vec<T>| {
                    line.iter().map(|it| i64::from(i16::from_exact(it.exact()))).sum()
                };
                self.expect(
                    results.0,
                    each.iter().map(|line| line[first_most(line)]).collect(),
                    "max",
                );
                self.expect(
                    results.1,
                    each.iter().map(|line| first_most(line) as u32).collect(),
                    "argmax",
                );
                self.expect(results.2, each.iter().map(sum).collect(), "sum");
            }
        }
        places.into_iter().zip(values).for_each(|(at, value)| data[at] = value);
        self.expect(buffer, data, "map");
    }

    fn new(seed: u64, ops: usize) -> Self {
        let (random, graph) = (Rng::with_seed(seed), Graph::new());
        let mut maker =
            Self { random, graph, rows: 0, columns: 0, fills: Vec::new(), checks: Vec::new() };
        (0..ops).for_each(|_| with_any_type!(maker.op()));
        maker
    }
}

async fn random_expressions_match_plain_rust(gpu: Executor) -> Outcome {
    for seed in 0..rounds(if gpu.device().is_gpu() { 8 } else { 3 }) {
        let Maker { graph, fills, checks, .. } = Maker::new(seed, 14);
        let program = load(&gpu, &graph, 1).await?;
        let mut frame = program.frame().await?;
        fills.iter().for_each(|fill| fill(&mut frame));
        for _ in 0..2 {
            frame = program.run(frame).await?;
            checks.iter().for_each(|check| check(&frame));
        }
    }
    Ok(())
}

fn random_expressions_compile() -> Outcome {
    for seed in 0..rounds(2) {
        let graph = Maker::new(seed, 14).graph;
        overlane::testing::check_signatures(&graph)?;
        assert!(overlane::testing::kernels(&graph).count() >= 14);
    }
    Ok(())
}
