//! Arguments that hold views: structs and tensor maps. They are flattened into an op's operands.

use smallvec::SmallVec;

use super::access::Access;
use super::arg::{Arg, ArgList, Given, Operand};
use super::extent::Extent;
use crate::base::error::{Error, ErrorKind, Result};
use crate::kernel::{Form, Mode, Packing, Passed, Tiling, Value};

/// A struct that a kernel takes by value, and that holds pointers or values of a run.
///
/// Its fields are laid out as C does. An access is a pointer, a `usize` or a length is a `size_t`,
/// and a field may be another struct or a [`TensorMap`]. A twin takes the fields as separate
/// parameters.
///
/// ```
/// # use overlane::{Graph, Grid, Kernel, Struct};
/// let kernel = Kernel::cuda(
///     "scale",
///     "struct Span { float* data; int len; };
///      __global__ void scale(Span x, float by) { if (threadIdx.x < x.len) x.data[threadIdx.x] *= by; }",
/// )
/// .twin(|x: &mut [f32], _len: i32, by: f32| x.iter_mut().for_each(|x| *x *= by));
/// let mut graph = Graph::new();
/// let (x, len) = (graph.slot::<f32>("x", 64), graph.length("len", 64));
/// let span = Struct::new((x.first(len).update(), Struct::int(len)));
/// // SAFETY: the kernel touches the first `len` elements.
/// unsafe { graph.launch(&kernel, Grid::new(1, 64), (span, 2f32)) }?;
/// # Ok::<(), overlane::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Struct {
    fields: Vec<Given>,
    align: usize,
}

impl Struct {
    /// A struct with these fields, in order.
    pub fn new(fields: impl ArgList) -> Self {
        let mut all = Vec::with_capacity(fields.count());
        fields.each(|Arg(field)| all.push(field));
        Self { fields: all, align: 1 }
    }

    /// A count as a field of 4 bytes, such as an `int`.
    pub fn int(count: impl Into<Extent>) -> Arg {
        Arg(Given::Int(count.into().formula()))
    }

    /// Aligns it as `alignas(bytes)` does.
    pub fn align(self, bytes: usize) -> Self {
        Self { align: bytes, ..self }
    }
}

/// A view as a `CUtensorMap`, for the tensor memory accelerator (compute capability 9.0 on). The
/// kernel takes it as a `const __grid_constant__ CUtensorMap`, and a twin takes the view.
///
/// The map follows the view: its address, and its length, which sets the outermost dimension. A
/// recording cannot change a map, so a program keeps one for each address and length that come back.
#[derive(Clone, Debug)]
pub struct TensorMap {
    access: Access,
    shape: Vec<usize>,
    tile: Vec<usize>,
    swizzle: usize,
}

impl TensorMap {
    /// Describes `access` as an array of `shape`, to be moved in boxes of `tile`. Both have 1 to 5
    /// dimensions, in elements, with the outermost first. If the view is a 2-D region, the last
    /// dimension is its row. Elements outside the shape load as 0.
    pub fn new<const N: usize>(access: Access, shape: [usize; N], tile: [usize; N]) -> Self {
        Self { access, shape: shape.into(), tile: tile.into(), swizzle: 0 }
    }

    /// Swizzles a tile in shared memory, over spans of 32, 64 or 128 bytes.
    pub fn swizzle(self, bytes: usize) -> Self {
        Self { swizzle: bytes, ..self }
    }

    /// Refuses what the driver would, so that every back end does.
    fn tiling(&self) -> Result<Tiling> {
        let Self { access, swizzle, .. } = self;
        let [shape, tile] = [&self.shape, &self.tile]
            .map(|it| Vec::from_iter(it.iter().rev().map(|&it| it as u64)));
        let (size, largest) = (access.element.size, access.largest());
        let ensure = |holds: bool, problem: &str| match holds {
            true => Ok(()),
            false => Err(Error::invalid(format!("a tensor map {problem}"))),
        };
        ensure((1..=5).contains(&shape.len()), "has 1 to 5 dimensions")?;
        ensure([1, 2, 4, 8].contains(&size), "has elements of 1, 2, 4 or 8 bytes")?;
        let count = shape.iter().try_fold(size, |bytes, &side| bytes.checked_mul(side));
        let has_gaps = !access.is_contiguous();
        if count != Some(largest.total()) || (has_gaps && access.columns() != shape[0].into()) {
            let first = format!("a tensor map of {:?}", self.shape);
            let second = format!("a view of {} × {}", largest.rows, largest.bytes / size);
            return Err(ErrorKind::ShapeMismatch { first, second }.into());
        }
        ErrorKind::limit(
            "a tensor map's side",
            shape.iter().copied().max().unwrap_or(0).into(),
            1 << 32,
        )?;
        let mut strides = vec![size, if has_gaps { largest.pitch } else { shape[0] * size }];
        (2..shape.len()).for_each(|at| strides.push(strides[at - 1] * shape[at - 1]));
        strides.truncate(shape.len());
        let is_aligned = strides[1..].iter().chain([&access.rect.start]).all(|it| it % 16 == 0);
        ensure(is_aligned, "and each of its rows must start at a multiple of 16 bytes")?;
        ensure(tile.iter().all(|side| (1..=256).contains(side)), "has tiles of 1 to 256 a side")?;
        ensure(tile[0] * size % 16 == 0, "has tiles whose rows are a multiple of 16 bytes")?;
        ensure([0, 32, 64, 128].contains(swizzle), "swizzles over 32, 64 or 128 bytes")?;
        let fits = *swizzle == 0 || tile[0] * size <= *swizzle as u64;
        ensure(fits, "has tiles whose rows fit in the span of its swizzle")?;
        let tile = tile.into_iter().map(|side| side as u32).collect();
        Ok(Tiling { shape, strides, tile, swizzle: *swizzle })
    }
}

impl From<Struct> for Arg {
    fn from(fields: Struct) -> Self {
        Self(Given::Struct(fields))
    }
}

impl From<TensorMap> for Arg {
    fn from(map: TensorMap) -> Self {
        Self(Given::TensorMap(Box::new(map)))
    }
}

impl Access {
    /// Declares an access that the kernel has no parameter for, such as to a
    /// [variable](crate::Executor::variable) of its module. A twin takes it like any other.
    pub fn unpassed(self) -> Arg {
        Arg(Given::Unpassed(self))
    }

    /// Declares a read that a kernel which [waits itself](crate::Kernel::waits_itself) makes before
    /// its wait, such as of weights. The kernel then starts early only where nothing that may still
    /// be running writes those bytes.
    pub fn early(self) -> Early {
        Early(Given::Access(self))
    }
}

impl TensorMap {
    /// As [`Access::early`].
    pub fn early(self) -> Early {
        Early(Arg::from(self).0)
    }
}

/// An argument that a kernel reads before its wait, from [`Access::early`].
#[derive(Clone, Debug)]
pub struct Early(Given);

impl From<Early> for Arg {
    fn from(Early(given): Early) -> Self {
        Self(Given::Early(Box::new(given)))
    }
}

/// An op's arguments, as the op stores them.
#[derive(Default)]
pub(super) struct Flattened {
    pub accesses: SmallVec<[Access; 2]>,
    pub operands: Vec<Operand>,
    /// `None` while each argument so far is one operand.
    pub packing: Option<Packing>,
    pub defect: Option<Error>,
}

/// The size and the alignment of a field.
type Layout = (usize, usize);

impl Flattened {
    pub fn new(args: impl ArgList) -> Self {
        let mut all = Self { operands: Vec::with_capacity(args.count()), ..Self::default() };
        args.each(|Arg(given)| match given {
            Given::Access(access) if all.packing.is_none() => all.push_access(access),
            Given::Other(operand) if all.packing.is_none() => all.operands.push(operand),
            given => all.add_parameter(given),
        });
        all
    }

    fn push_access(&mut self, access: Access) {
        self.operands.push(Operand::Access(self.accesses.len()));
        self.accesses.push(access);
    }

    fn add_parameter(&mut self, given: Given) {
        let mut packing = self.packing.take().unwrap_or_else(|| {
            let whole = |parameter| Passed { parameter, offset: 0, form: Form::Whole };
            let (count, early) = (self.operands.len(), Vec::new());
            Packing { values: (0..count).map(whole).collect(), sizes: vec![None; count], early }
        });
        let (first, is_struct) = (packing.values.len(), matches!(given, Given::Struct(_)));
        match self.add(&mut packing, given) {
            Err(error) => self.defect = self.defect.take().or(Some(error)),
            Ok((size, _)) => match packing.values.get_mut(first).map(|it| &mut it.form) {
                Some(Form::Unpassed) if !is_struct => {}
                Some(form @ Form::Field(_)) if !is_struct => {
                    *form = Form::Whole;
                    packing.sizes.push(None);
                }
                // An empty struct has one byte in C++.
                _ => packing.sizes.push(Some(size.max(1))),
            },
        }
        self.packing = Some(packing);
    }

    /// Adds the operands of a field of the next parameter, with offsets from the field's start.
    fn add(&mut self, packing: &mut Packing, given: Given) -> Result<Layout> {
        let field = |(size, align): (u64, u64)| {
            (Form::Field(size as usize), (size as usize, align as usize))
        };
        let (form, layout) = match given {
            Given::Struct(fields) => return self.add_fields(packing, fields),
            Given::Early(given) => {
                let (at, layout) = (self.accesses.len(), self.add(packing, *given)?);
                packing.early.push(at);
                return match self.accesses[at].mode {
                    Mode::Read => Ok(layout),
                    _ => Err(Error::invalid("only a read can be early")),
                };
            }
            Given::Access(access) => {
                self.push_access(access);
                field((8, 8))
            }
            Given::Unpassed(access) => {
                self.push_access(access);
                (Form::Unpassed, (0, 1))
            }
            Given::TensorMap(map) => {
                // An error of the view itself is the first to be reported.
                self.push_access(map.access.clone());
                (Form::TensorMap(map.tiling()?), (Tiling::BYTES, Tiling::ALIGN))
            }
            Given::Int(count) => {
                ErrorKind::limit("a count in an `int`", count.max().into(), i32::MAX as u64)?;
                self.operands.push(Operand::Count(count));
                field((4, 4))
            }
            Given::Other(operand) => {
                let layout = match &operand {
                    Operand::Value(Value::Bytes(_, it)) | Operand::Scalar(_, it) => {
                        (it.size, it.align)
                    }
                    _ => (8, 8),
                };
                self.operands.push(operand);
                field(layout)
            }
        };
        packing.values.push(Passed { parameter: packing.sizes.len(), offset: 0, form });
        Ok(layout)
    }

    fn add_fields(
        &mut self,
        packing: &mut Packing,
        Struct { fields, mut align }: Struct,
    ) -> Result<Layout> {
        if !align.is_power_of_two() || align > 256 {
            return Err(Error::invalid(format!("a struct cannot be aligned to {align} bytes")));
        }
        let mut end = 0usize;
        for field in fields {
            let (first, (size, its_align)) = (packing.values.len(), self.add(packing, field)?);
            let offset = end.next_multiple_of(its_align);
            packing.values[first..].iter_mut().for_each(|passed| passed.offset += offset);
            (end, align) = (offset + size, align.max(its_align));
        }
        Ok((end.next_multiple_of(align), align))
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use super::*;
    use crate::Graph;

    #[test]
    fn fields_lie_where_c_puts_them() {
        #[repr(C)]
        struct Inner(u8, f64, u16);
        #[repr(C)]
        struct Outer(i32, u64, i32, Inner, u8);
        let x = Graph::new().slot::<f32>("x", 4);
        let inner = Struct::new((1u8, 2f64, 3u16));
        let outer = Struct::new((Struct::int(4), x.read().early(), 5i32, inner, 6u8));
        let packing = Flattened::new((7usize, outer, x.read().unpassed(), 8u8)).packing.unwrap();
        let inner =
            [0, offset_of!(Inner, 1), offset_of!(Inner, 2)].map(|it| it + offset_of!(Outer, 3));
        let outer = [0, offset_of!(Outer, 1), offset_of!(Outer, 2)];
        let offsets = Vec::from_iter(packing.values[1..8].iter().map(|it| it.offset));
        assert_eq!(offsets, [&outer[..], &inner, &[offset_of!(Outer, 4)]].concat());
        assert_eq!(packing.sizes, [None, Some(size_of::<Outer>()), None]);
        assert_eq!((packing.values[9].parameter, packing.early), (2, vec![0]));
    }
}
