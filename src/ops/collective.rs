//! Ops that the ranks of a [`Communicator`](crate::Communicator) do together.
//!
//! Collectives have a lane of their own, so they overlap with compute. They run in the order of
//! adding, whatever their costs, and loading checks that the ranks' graphs fit each other. Their
//! views must be contiguous, of a fixed length, and on the device:
//! [`Graph::add`](crate::Graph::add) refuses others.
//!
//! A maximum or a minimum over the ranks skips NaNs, as NCCL's does.

use smallvec::SmallVec;

use crate::base::element::{Binary, Element, Number};
use crate::base::error::{Error, Name};
pub use crate::graph::Reduction;
use crate::graph::{Access, Body, Collective, Op, Pattern, Reducer, View};
use crate::nvidia::ffi;

fn nccl_type<T: Number>() -> Option<ffi::ncclDataType_t> {
    Some(match T::DEVICE_NAME {
        "i8" => ffi::ncclInt8,
        "u8" => ffi::ncclUint8,
        "i32" => ffi::ncclInt32,
        "u32" => ffi::ncclUint32,
        "i64" => ffi::ncclInt64,
        "u64" => ffi::ncclUint64,
        "f16" => ffi::ncclFloat16,
        "bf16" => ffi::ncclBfloat16,
        "f32" => ffi::ncclFloat32,
        "f64" => ffi::ncclFloat64,
        _ => return None,
    })
}

#[track_caller]
fn op(name: &'static str, pattern: Pattern, accesses: &[Access]) -> Op {
    let is_plain = accesses.iter().all(|it| it.rect.is_contiguous() && it.is_exact());
    let problem = "a collective takes contiguous views of a fixed length, so that all ranks can agree on them at load";
    let body = Body::Collective(Collective { pattern, reducer: None });
    Op {
        defect: (!is_plain).then(|| Error::invalid(problem)),
        ..Op::new(Name::Fixed(name), SmallVec::from(accesses), body)
    }
}

fn fold<T: Number>(reduction: Reduction, into: &mut [u8], other: &[u8]) {
    let is_nan = |value: T| value.partial_cmp(&value).is_none();
    let combine = |a: T, b: T| match reduction {
        Reduction::Sum => T::binary(Binary::Add, a, b),
        Reduction::Product => T::binary(Binary::Mul, a, b),
        // NCCL reduces with `fmax` and `fmin`, which skip a NaN.
        Reduction::Max | Reduction::Min if is_nan(a) => b,
        Reduction::Max | Reduction::Min if is_nan(b) => a,
        Reduction::Max => T::binary(Binary::Max, a, b),
        Reduction::Min => T::binary(Binary::Min, a, b),
    };
    for (into, other) in
        into.chunks_exact_mut(size_of::<T>()).zip(other.chunks_exact(size_of::<T>()))
    {
        let value =
            combine(bytemuck::pod_read_unaligned(into), bytemuck::pod_read_unaligned(other));
        into.copy_from_slice(bytemuck::bytes_of(&value));
    }
}

fn reducing<T: Number>(mut op: Op) -> Op {
    match (&mut op.body, nccl_type::<T>()) {
        (Body::Collective(collective), Some(nccl_type)) => {
            collective.reducer = Some(Reducer { nccl_type: nccl_type.0, fold: fold::<T> })
        }
        _ => {
            op.defect = Some(Error::invalid(format!(
                "NCCL cannot reduce {}; cast it to 32 bits",
                T::DEVICE_NAME
            )))
        }
    }
    op
}

/// Replaces each element with its reduction over all ranks. It takes any number but `u16` and
/// `i16`.
#[track_caller]
pub fn all_reduce<T: Number>(x: impl Into<View<T>>, reduction: Reduction) -> Op {
    reducing::<T>(op("all-reduce", Pattern::AllReduce(reduction), &[x.into().update()]))
}

/// Fills `all` with every rank's `part`, in the order of the ranks.
#[track_caller]
pub fn all_gather<T: Element>(part: impl Into<View<T>>, all: impl Into<View<T>>) -> Op {
    op("all-gather", Pattern::AllGather, &[part.into().read(), all.into().write()])
}

/// Reduces `all` over the ranks, and gives each rank one `part` of the result, in rank order.
#[track_caller]
pub fn reduce_scatter<T: Number>(
    all: impl Into<View<T>>,
    part: impl Into<View<T>>,
    reduction: Reduction,
) -> Op {
    reducing::<T>(op(
        "reduce-scatter",
        Pattern::ReduceScatter(reduction),
        &[all.into().read(), part.into().write()],
    ))
}

/// Replaces `x` on every rank with the `x` of `root`. A plan does not know its rank, so every rank
/// counts as reading `x` too.
#[track_caller]
pub fn broadcast<T: Element>(x: impl Into<View<T>>, root: usize) -> Op {
    op("broadcast", Pattern::Broadcast { root }, &[x.into().update()])
}

/// Sends `x` to another rank, and may wait for that rank to [`receive`] it. Two ranks that both
/// send first are refused at load.
#[track_caller]
pub fn send<T: Element>(x: impl Into<View<T>>, to: usize) -> Op {
    op("send", Pattern::Send { to }, &[x.into().read()])
}

/// Fills `x` with what another rank [`send`]s.
#[track_caller]
pub fn receive<T: Element>(x: impl Into<View<T>>, from: usize) -> Op {
    op("receive", Pattern::Receive { from }, &[x.into().write()])
}
