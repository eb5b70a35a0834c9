//! Validates an op before it joins a graph, and adds the hidden buffers that it needs.

use super::access::{Access, Varying};
use super::arg::Operand;
use super::buffers::{Buffers, Role, Storage};
use super::formula::Formula;
use super::op::{Body, Loop, Op};
use crate::base::byte_rect::ByteRect;
use crate::base::device::Space;
use crate::base::element::ElementType;
use crate::base::error::{Error, ErrorKind, Name, Result};
use crate::kernel::{HostCode, Mode, Value, Values};

/// Checks `op`, then gives it the hidden buffers that it needs. On error nothing has changed.
pub(super) fn validate(buffers: &mut Buffers, op: &mut Op) -> Result<()> {
    // An op taken from another graph's DAG comes with that graph's hidden buffers.
    let is_hidden = |access: &Access| buffers.buffer(access.key).is_ok() && access.mode.writes();
    if matches!(op.body, Body::Checkpoint) {
        op.accesses.retain(|access| !is_hidden(access));
    }
    let checked = check(buffers, op).and_then(|()| buffers.check_paged_writes(op));
    checked.map_err(|error| error.in_op(&op.label))?;
    match &mut op.body {
        Body::Launch { scratch, .. } if *scratch > 0 => {
            op.accesses.push(add_workspace(buffers, std::mem::take(scratch)));
        }
        Body::Raw(code, _) if code.workspace > 0 => {
            op.accesses.push(add_workspace(buffers, code.workspace));
        }
        Body::Loop(..) => op.accesses.push(add_workspace(buffers, Loop::STATE_BYTES)),
        Body::Checkpoint => {
            for index in 0..op.accesses.len() {
                let bytes = op.accesses[index].bytes();
                op.accesses.push(add_hidden(buffers, "checkpoint", Storage::Frame, bytes));
            }
        }
        _ => {}
    }
    Ok(())
}

/// Declares a buffer that the user has no handle to, and returns a write of all of it.
fn add_hidden(
    buffers: &mut Buffers,
    name: &'static str,
    storage: Storage,
    bytes: Formula,
) -> Access {
    let element = ElementType::of::<u8>();
    let key = buffers.push(Name::Fixed(name), storage, element, bytes.clone());
    let whole = Access::fixed(key, ByteRect::line(0, bytes.max()), Mode::Write, element);
    Access { varying: Varying::line(0.into(), bytes), ..whole }
}

fn add_workspace(buffers: &mut Buffers, bytes: u64) -> Access {
    let access = add_hidden(buffers, "workspace", Storage::Arena, bytes.into());
    buffers.list[access.buffer()].role = Role::Workspace;
    access
}

fn check(buffers: &Buffers, op: &Op) -> Result<()> {
    let needed = match op.body {
        Body::Copy | Body::Loop(..) => None,
        _ if op.is_on_host() => Some(Space::Pinned),
        _ => Some(Space::Device),
    };
    // The last access of a send is to its channel, which is on the host.
    let views = op.accesses.len() - usize::from(op.is_send());
    for (at, access) in op.accesses.iter().enumerate() {
        check_access(buffers, access, needed.filter(|_| at < views))?;
    }
    let mut parameters = op.scalars().chain(op.lengths().into_iter().map(|length| length.key));
    parameters.try_for_each(|key| buffers.parameter(key).map(drop))?;
    if let Some(defect) = &op.defect {
        return Err(defect.clone().with_shape_note(&sizes_of_views(buffers, op)));
    }
    // A loop's accesses were made not to overlap, and may be wider than those of its ops, which have been checked.
    let own = if matches!(op.body, Body::Loop(..)) { &[] } else { &op.accesses[..] };
    own.iter().try_for_each(|access| check_selection(buffers, access))?;
    if let Some(at) = self_overlap(own) {
        let buffer = buffers.list[op.accesses[at].buffer()].name.to_string();
        return Err(ErrorKind::SelfOverlap { buffer }.into());
    }
    let check_code = |code: Option<&HostCode>, operands: &[Operand]| {
        code.and_then(|code| code.check).map_or(Ok(()), |check| check(&sample_values(op, operands)))
    };
    match &op.body {
        Body::Copy => check_copy(buffers, &op.accesses[0], &op.accesses[1]),
        Body::Host(code, operands) => check_code(Some(code), operands),
        Body::Raw(code, operands) => {
            ErrorKind::limit("the workspace in bytes", code.workspace.into(), super::MAX_BYTES)?;
            check_code(code.twin.as_ref(), operands)
        }
        _ => op.launches().iter().try_for_each(|launch| {
            launch.defect.clone().map_or(Ok(()), Err)?;
            check_code(launch.kernel.host_code(), &launch.operands)
        }),
    }
}

fn sizes_of_views(buffers: &Buffers, op: &Op) -> String {
    const MAX_NAMED: usize = 8;
    let size = |access: &Access| {
        format!("{} of `{}`", access.count().describe(), &*buffers.list[access.buffer()].name)
    };
    let sizes = Vec::from_iter(op.accesses.iter().take(MAX_NAMED).map(size)).join(", ");
    format!("its views have {sizes}{}", if op.accesses.len() > MAX_NAMED { ", ..." } else { "" })
}

/// `select` declares a write of its whole buffer, but what lies past the length is left from other runs.
fn check_selection(buffers: &Buffers, access: &Access) -> Result<()> {
    let info = &buffers.list[access.buffer()];
    if info.is_selection
        && access.mode.reads()
        && !access.surely_ends_by(&info.len.times(info.element.size))
    {
        return Err(Error::invalid(
            "it may read past the end of a selection; for at most `n` of those found, take \
             `found.first(found.extent().min(n))`",
        ));
    }
    Ok(())
}

pub(super) fn check_access(
    buffers: &Buffers,
    access: &Access,
    needed: Option<Space>,
) -> Result<()> {
    let info = buffers.buffer(access.key)?;
    buffers.check_declaration(info)?;
    if let Some(error) = &access.error {
        return Err(error.explain(&info.name).into());
    }
    match needed.filter(|&needed| needed != info.space()) {
        Some(needed) => Err(ErrorKind::WrongSpace { buffer: info.name.to_string(), needed }.into()),
        None => Ok(()),
    }
}

/// The position of an access that overlaps another, where one of the two writes.
pub(super) fn self_overlap(accesses: &[Access]) -> Option<usize> {
    if accesses.len() < 2 {
        return None;
    }
    let mut sorted: smallvec::SmallVec<[(usize, &Access); 8]> =
        accesses.iter().enumerate().collect();
    sorted.sort_unstable_by_key(|(_, access)| (access.buffer(), access.rect.start));
    sorted.iter().enumerate().find_map(|(at, &(position, a))| {
        let later = sorted[at + 1..].iter().map(|it| it.1);
        let mut near = later.take_while(|b| b.key == a.key && b.rect.start < a.rect.end());
        near.any(|b| a.conflicts_with(b) && !a.surely_avoids(b)).then_some(position)
    })
}

fn check_copy(buffers: &Buffers, from: &Access, to: &Access) -> Result<()> {
    let [source, target] = [from, to].map(|access| &buffers.list[access.buffer()]);
    if source.space() != Space::Device && target.space() != Space::Device {
        let (source, target) = (&*source.name, &*target.name);
        let problem = format!("`{source}` and `{target}` are both on the host; use a host task");
        return Err(Error::invalid(problem));
    }
    check_same_shape(from, to)
}

/// Two accesses match if they have equally many elements in every run, and rows of one length
/// unless one of them is contiguous.
pub(crate) fn check_same_shape(a: &Access, b: &Access) -> Result<()> {
    if a.count() == b.count()
        && (a.is_contiguous() || b.is_contiguous() || a.columns() == b.columns())
    {
        return Ok(());
    }
    let describe = |access: &Access| match access.count() {
        count if count.varies() => format!("a length of up to {} elements", count.max()),
        count if access.is_contiguous() => format!("{} elements", count.max()),
        _ => format!("{} rows of {}", access.rows().max(), access.columns().max()),
    };
    Err(Error::shape_mismatch(describe(a), describe(b), a.count().varies() && b.count().varies()))
}

/// Values of the right types and the largest counts, to check a signature with.
fn sample_values(op: &Op, operands: &[Operand]) -> Values {
    let sample = |operand: &Operand| match operand {
        Operand::Access(index) => {
            let access = &op.accesses[*index];
            // Rows that have gaps in only some runs must not pass for a slice.
            let largest = access.largest();
            let pitch = largest.pitch + u64::from(!access.is_contiguous());
            Value::Memory(ByteRect { pitch, ..largest }, access.mode, access.element)
        }
        Operand::Value(value) => value.clone(),
        Operand::Scalar(_, element) => Value::from_bits(0, element),
        Operand::Count(count) => Value::Count(count.max()),
    };
    operands.iter().map(sample).collect()
}
