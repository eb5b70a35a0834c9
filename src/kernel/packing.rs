//! How a launch's values become its kernel's parameters, where that is not one for one.

/// Twins, recordings and the planner see a flat list of values. Only a GPU's launch packs them.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Packing {
    /// One for each value.
    pub values: Vec<Passed>,
    /// One for each parameter: its size, if it is a struct or a tensor map.
    pub sizes: Vec<Option<usize>>,
    /// The op's accesses that the kernel reads before its wait.
    pub early: Vec<usize>,
}

/// Where a value goes: to this parameter, at this offset in it.
#[derive(Debug, PartialEq)]
pub(crate) struct Passed {
    pub parameter: usize,
    pub offset: usize,
    pub form: Form,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Form {
    /// It is the whole parameter.
    Whole,
    /// It is a field of this many bytes.
    Field(usize),
    TensorMap(Tiling),
    /// The kernel is not given it.
    Unpassed,
}

/// A `CUtensorMap`, but for its address. All lists start with the innermost dimension.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Tiling {
    /// In elements. A run whose view is shorter than its bound has less of the outermost.
    pub shape: Vec<u64>,
    /// The bytes from one index of each dimension to the next.
    pub strides: Vec<u64>,
    pub tile: Vec<u32>,
    /// In bytes, or 0 for none.
    pub swizzle: usize,
}

impl Tiling {
    pub const BYTES: usize = 128;
    /// As `cuda.h` of CUDA 12 has it.
    pub const ALIGN: usize = 64;
}

impl Packing {
    pub fn is_tensor_map(&self, value: usize) -> bool {
        matches!(self.values[value].form, Form::TensorMap(_))
    }
}
