//! Packs a launch's values into structs and tensor maps.

use std::borrow::Cow;

use cudarc::driver::sys::{self, CUtensorMapDataType as DataType, CUtensorMapSwizzle as Swizzle};
use half::{bf16, f16};

use crate::base::byte_rect::ByteRect;
use crate::base::element::ElementType;
use crate::base::error::{Error, Result};
use crate::kernel::{Form, Packing, Passed, Tiling, Value};
use crate::nvidia::call::cu_get;

/// One value for each of the kernel's parameters. `encode` makes a tensor map.
pub(crate) fn pack<'a>(
    packing: Option<&Packing>,
    values: &'a [Value],
    encode: impl Fn(&Tiling, ByteRect, &ElementType) -> Result<[u8; Tiling::BYTES]>,
) -> Result<Cow<'a, [Value]>> {
    let Some(packing) = packing else { return Ok(values.into()) };
    let zeros = |size: &Option<usize>| {
        Value::Bytes(smallvec::smallvec![0; size.unwrap_or(0)], ElementType::of::<PackedStruct>())
    };
    let mut packed = Vec::from_iter(packing.sizes.iter().map(zeros));
    for (value, Passed { parameter, offset, form }) in values.iter().zip(&packing.values) {
        let mut put = |field: &[u8]| {
            if let Value::Bytes(bytes, _) = &mut packed[*parameter] {
                bytes[*offset..][..field.len()].copy_from_slice(field);
            }
        };
        match (form, value) {
            (Form::Whole, _) => packed[*parameter] = value.clone(),
            (Form::Field(_), Value::Bytes(bytes, _)) => put(bytes),
            (
                &Form::Field(size),
                Value::Count(number) | Value::Memory(ByteRect { start: number, .. }, ..),
            ) => put(&number.to_le_bytes()[..size]),
            (Form::TensorMap(tiling), &Value::Memory(rect, _, element)) => {
                put(&encode(tiling, rect, element)?)
            }
            (Form::TensorMap(_) | Form::Unpassed, _) => {}
        }
    }
    Ok(packed.into())
}

/// Names the type of a packed parameter in errors.
struct PackedStruct;

/// The tensor map of a view. That of an empty one is all zeros, as a map cannot be empty.
pub(super) fn tensor_map(
    tiling: &Tiling,
    rect: ByteRect,
    element: &ElementType,
) -> Result<[u8; Tiling::BYTES]> {
    let (mut shape, outermost) = (tiling.shape.clone(), tiling.shape.len() - 1);
    shape[outermost] =
        rect.total() / (element.size * shape[..outermost].iter().product::<u64>()).max(1);
    if shape.contains(&0) {
        return Ok([0; Tiling::BYTES]);
    }
    if !rect.start.is_multiple_of(16) {
        return Err(Error::invalid("a tensor map must start at a multiple of 16 bytes"));
    }
    // Only a reduction cares for more than the size.
    let data_type = match element.size {
        _ if element.is::<f16>() => DataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
        _ if element.is::<bf16>() => DataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
        _ if element.is::<f32>() => DataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
        _ if element.is::<f64>() => DataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT64,
        _ if element.is::<i32>() => DataType::CU_TENSOR_MAP_DATA_TYPE_INT32,
        _ if element.is::<i64>() => DataType::CU_TENSOR_MAP_DATA_TYPE_INT64,
        1 => DataType::CU_TENSOR_MAP_DATA_TYPE_UINT8,
        2 => DataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
        4 => DataType::CU_TENSOR_MAP_DATA_TYPE_UINT32,
        _ => DataType::CU_TENSOR_MAP_DATA_TYPE_UINT64,
    };
    let swizzle = match tiling.swizzle {
        32 => Swizzle::CU_TENSOR_MAP_SWIZZLE_32B,
        64 => Swizzle::CU_TENSOR_MAP_SWIZZLE_64B,
        128 => Swizzle::CU_TENSOR_MAP_SWIZZLE_128B,
        _ => Swizzle::CU_TENSOR_MAP_SWIZZLE_NONE,
    };
    // SAFETY: each list has an entry for each dimension, but that the driver takes no stride for the
    // innermost. It only encodes the address.
    let map = unsafe {
        cu_get!(cuTensorMapEncodeTiled(
            data_type,
            shape.len() as u32,
            std::ptr::without_provenance_mut(rect.start as usize),
            shape.as_ptr(),
            tiling.strides[1..].as_ptr(),
            tiling.tile.as_ptr(),
            [1; 5].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzle,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        ))
    }?;
    Ok(bytemuck::cast(map.opaque))
}
