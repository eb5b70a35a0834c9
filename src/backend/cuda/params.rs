//! Commands as the driver's parameter structs, for streams and for graph nodes alike.

use std::ffi::c_void;
use std::ptr::{from_ref, null, null_mut};

use cudarc::driver::sys::{self, CUlaunchAttributeID, CUmemorytype};
use smallvec::SmallVec;

use crate::base::byte_rect::ByteRect;
use crate::graph::Geometry;
use crate::kernel::Value;

/// Pointers into `values`, which the driver only reads. A `u64` count also serves for a 4-byte parameter,
/// as every CUDA host is little-endian.
pub(super) fn pointers(values: &[Value]) -> SmallVec<[*mut c_void; 16]> {
    let pointer = |value: &Value| match value {
        Value::Memory(ByteRect { start: number, .. }, ..) | Value::Count(number) => {
            from_ref(number).cast_mut().cast()
        }
        Value::Bytes(bytes, _) => bytes.as_ptr().cast_mut().cast(),
    };
    values.iter().map(pointer).collect()
}

fn attribute(
    id: CUlaunchAttributeID,
    set: impl FnOnce(&mut sys::CUlaunchAttributeValue),
) -> sys::CUlaunchAttribute {
    // SAFETY: every member of the union is plain data, for which zero is valid.
    let mut value = unsafe { std::mem::zeroed() };
    set(&mut value);
    sys::CUlaunchAttribute { id, pad: [0; 4], value }
}

/// Programmatic dependent launch: the kernel may start while the one before it retires.
pub(super) fn early() -> sys::CUlaunchAttribute {
    let id = CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attribute(id, |value| value.programmaticStreamSerializationAllowed = 1)
}

/// The launch attributes that differ from the defaults. The driver's priorities go down from 0, and it clamps them.
pub(super) fn attributes(
    geometry: &Geometry,
    priority: u8,
) -> SmallVec<[sys::CUlaunchAttribute; 2]> {
    let mut all = SmallVec::new();
    if geometry.cluster != [1; 3] {
        let [x, y, z] = geometry.cluster;
        all.push(attribute(CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, |value| {
            (value.clusterDim.x, value.clusterDim.y, value.clusterDim.z) = (x, y, z);
        }));
    }
    if geometry.is_cooperative {
        let id = CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
        all.push(attribute(id, |value| value.cooperative = 1));
    }
    if priority > 0 {
        let id = CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PRIORITY;
        all.push(attribute(id, |value| value.priority = -i32::from(priority)));
    }
    all
}

pub(super) fn launch(
    geometry: &Geometry,
    stream: sys::CUstream,
    attributes: &mut [sys::CUlaunchAttribute],
) -> sys::CUlaunchConfig {
    sys::CUlaunchConfig {
        gridDimX: geometry.blocks[0],
        gridDimY: geometry.blocks[1],
        gridDimZ: geometry.blocks[2],
        blockDimX: geometry.threads[0],
        blockDimY: geometry.threads[1],
        blockDimZ: geometry.threads[2],
        sharedMemBytes: geometry.shared_bytes,
        hStream: stream,
        numAttrs: attributes.len() as u32,
        attrs: attributes.as_mut_ptr(),
    }
}

/// A node cannot have an empty grid, so it gets the smallest valid one until its updater has run.
pub(super) fn kernel_node(
    function: sys::CUfunction,
    geometry: &Geometry,
    pointers: &mut [*mut c_void],
) -> sys::CUDA_KERNEL_NODE_PARAMS {
    let blocks = if geometry.is_empty() { geometry.cluster } else { geometry.blocks };
    sys::CUDA_KERNEL_NODE_PARAMS {
        func: function,
        gridDimX: blocks[0],
        gridDimY: blocks[1],
        gridDimZ: blocks[2],
        blockDimX: geometry.threads[0],
        blockDimY: geometry.threads[1],
        blockDimZ: geometry.threads[2],
        sharedMemBytes: geometry.shared_bytes,
        kernelParams: pointers.as_mut_ptr(),
        extra: null_mut(),
        kern: null_mut(),
        ctx: null_mut(),
    }
}

pub(super) fn copy(from: &ByteRect, to: &ByteRect) -> sys::CUDA_MEMCPY3D {
    let (width, height) = (to.bytes as usize, to.rows as usize);
    let pitch = |rect: &ByteRect| if height > 1 { rect.pitch as usize } else { 0 };
    sys::CUDA_MEMCPY3D {
        srcXInBytes: 0,
        srcY: 0,
        srcZ: 0,
        srcLOD: 0,
        srcMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
        srcHost: null(),
        srcDevice: from.start,
        srcArray: null_mut(),
        reserved0: null_mut(),
        srcPitch: pitch(from),
        srcHeight: 0,
        dstXInBytes: 0,
        dstY: 0,
        dstZ: 0,
        dstLOD: 0,
        dstMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
        dstHost: null_mut(),
        dstDevice: to.start,
        dstArray: null_mut(),
        reserved1: null_mut(),
        dstPitch: pitch(to),
        dstHeight: 0,
        WidthInBytes: width,
        Height: height,
        Depth: 1,
    }
}

pub(super) fn fill(to: &ByteRect, pattern: u32, unit: u64) -> sys::CUDA_MEMSET_NODE_PARAMS {
    sys::CUDA_MEMSET_NODE_PARAMS {
        dst: to.start,
        pitch: 0,
        value: pattern >> (32 - 8 * unit),
        elementSize: unit as u32,
        width: (to.bytes / unit) as usize,
        height: 1,
    }
}
