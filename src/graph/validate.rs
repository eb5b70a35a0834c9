//! Validates an op before it joins a graph, and adds the hidden buffers that it needs.

use super::access::Access;
use super::arg::Operand;
use super::buffers::{Buffers, Role, Storage};
use super::op::{Body, Loop, Op};
use super::parameter::Extent;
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
    check(buffers, op).map_err(|error| error.in_op(&op.label))?;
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
                let bytes = op.accesses[index].extent();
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
    bytes: Extent,
) -> Access {
    let element = ElementType::of::<u8>();
    let key = buffers.push(Name::Fixed(name), storage, element, bytes);
    let rect = ByteRect::line(0, bytes.max);
    Access { key, rect, follows: bytes.follows, mode: Mode::Write, element, error: None }
}

fn add_workspace(buffers: &mut Buffers, bytes: u64) -> Access {
    let access = add_hidden(buffers, "workspace", Storage::Arena, Extent::fixed(bytes));
    buffers.list[access.buffer()].role = Role::Workspace;
    access
}

fn check(buffers: &Buffers, op: &Op) -> Result<()> {
    let needed = match op.body {
        Body::Copy | Body::Loop(..) => None,
        _ if op.is_on_host() => Some(Space::Pinned),
        _ => Some(Space::Device),
    };
    op.accesses.iter().try_for_each(|access| check_access(buffers, access, needed))?;
    op.parameters().try_for_each(|key| buffers.parameter(key).map(drop))?;
    if let Some(defect) = &op.defect {
        return Err(defect.clone());
    }
    // A loop's accesses are many, and were made not to overlap.
    let own = if matches!(op.body, Body::Loop(..)) { &[] } else { &op.accesses[..] };
    if let Some(at) = self_overlap(own) {
        let buffer = buffers.list[op.accesses[at].buffer()].name.to_string();
        return Err(ErrorKind::SelfOverlap { buffer }.into());
    }
    let check_code = |code: Option<&HostCode>, operands: &[Operand]| {
        code.and_then(|code| code.check)
            .map_or(Ok(()), |check| check(&sample_values(buffers, op, operands)))
    };
    match &op.body {
        Body::Copy => check_copy(buffers, &op.accesses[0], &op.accesses[1]),
        Body::Host(code, operands) => check_code(Some(code), operands),
        Body::Raw(code, operands) => {
            ErrorKind::limit("the workspace in bytes", code.workspace.into(), super::MAX_BYTES)?;
            check_code(code.twin.as_ref(), operands)
        }
        _ => op.launches().iter().try_for_each(|launch| {
            launch.grid.check()?;
            check_code(launch.kernel.host_code(), &launch.operands)
        }),
    }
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
        near.any(|b| a.conflicts_with(b)).then_some(position)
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
    let count = |access: &Access| access.elements(access.extent());
    let columns = |access: &Access| access.elements(Extent::fixed(access.rect.bytes)).max;
    let has_rows = |access: &Access| !access.rect.is_contiguous();
    if count(a) == count(b) && (!has_rows(a) || !has_rows(b) || columns(a) == columns(b)) {
        return Ok(());
    }
    let describe = |access: &Access| match count(access) {
        Extent { max, follows: Some(_) } => format!("a length of up to {max} elements"),
        _ if has_rows(access) => format!("{} rows of {}", access.rect.rows, columns(access)),
        Extent { max, .. } => format!("{max} elements"),
    };
    Err(ErrorKind::ShapeMismatch { first: describe(a), second: describe(b) }.into())
}

/// Values of the right types and the largest counts, to check a signature with.
fn sample_values(buffers: &Buffers, op: &Op, operands: &[Operand]) -> Values {
    let sample = |operand: &Operand| match operand {
        Operand::Access(index) => {
            let access = &op.accesses[*index];
            Value::Memory(access.rect, access.mode, access.element)
        }
        Operand::Value(value) => value.clone(),
        Operand::Scalar(key) => Value::from_bits(0, buffers.parameters[key.index()].element),
        Operand::Count(count) => Value::Count(count.max),
    };
    operands.iter().map(sample).collect()
}
