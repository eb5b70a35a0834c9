//! The driver's calls that came after CUDA 12.0, and their types.
//!
//! Another crate in the build may pick cudarc's bindings, as old as those of 12.0. The driver is 12.8 or
//! newer whatever the bindings, so these are declared here and looked up by name. A test compares them
//! with cudarc's.

#![allow(non_snake_case, reason = "the names are C's")]

use std::ffi::{c_int, c_uint, c_void};
use std::sync::OnceLock;

use cudarc::driver::sys::{
    CUDA_MEMCPY3D, CUDA_MEMSET_NODE_PARAMS, CUcontext, CUdevice, CUevent, CUfunction, CUgraph,
    CUgraphNode, CUstream,
};

use super::{call, driver};
use crate::base::error::Result;

pub(crate) type CUgreenCtx = *mut c_void;

pub(crate) const NODE_TYPE_KERNEL: c_uint = 0;
pub(crate) const NODE_TYPE_MEMCPY: c_uint = 1;
pub(crate) const NODE_TYPE_MEMSET: c_uint = 2;
pub(crate) const NODE_TYPE_EMPTY: c_uint = 5;
pub(crate) const NODE_TYPE_MEM_ALLOC: c_uint = 10;
pub(crate) const NODE_TYPE_MEM_FREE: c_uint = 11;
pub(crate) const NODE_TYPE_CONDITIONAL: c_uint = 13;
pub(crate) const COND_TYPE_WHILE: c_uint = 1;
pub(crate) const ATTRIBUTE_DEVICE_UPDATABLE: c_uint = 13;
pub(crate) const RESOURCE_TYPE_SM: c_uint = 1;
pub(crate) const GREEN_CTX_DEFAULT_STREAM: c_uint = 1;

/// `CUgraphNodeParams`. The driver wants every unused byte to be 0.
#[repr(C)]
pub(crate) struct NodeParams {
    kind: c_uint,
    reserved: [c_int; 3],
    pub of: NodeParamsUnion,
    more_reserved: i64,
}

#[repr(C)]
pub(crate) union NodeParamsUnion {
    pub memcpy: MemcpyParams,
    pub memset: MemsetParams,
    pub conditional: ConditionalParams,
    size: [i64; 29],
}

impl NodeParams {
    /// All zeros but for the type of node.
    pub fn new(kind: c_uint) -> Self {
        Self { kind, reserved: [0; 3], of: NodeParamsUnion { size: [0; 29] }, more_reserved: 0 }
    }
}

/// `CUDA_MEMCPY_NODE_PARAMS`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct MemcpyParams {
    flags_and_reserved: [c_int; 2],
    pub context: CUcontext,
    pub copy: CUDA_MEMCPY3D,
}

/// `CUDA_MEMSET_NODE_PARAMS_v2`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct MemsetParams {
    pub fill: CUDA_MEMSET_NODE_PARAMS,
    pub context: CUcontext,
}

/// `CUDA_CONDITIONAL_NODE_PARAMS`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct ConditionalParams {
    pub handle: u64,
    pub kind: c_uint,
    pub size: c_uint,
    /// Set by the driver, to an array of `size` graphs.
    pub bodies: *mut CUgraph,
    pub context: CUcontext,
}

/// `CUgraphEdgeData`: the port that it leaves, the port that it enters, its type, and zeros.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct EdgeData([u8; 8]);

/// Lets a kernel start while the one before it retires.
pub(crate) const PROGRAMMATIC_EDGE: EdgeData = EdgeData([1, 0, 1, 0, 0, 0, 0, 0]);

/// `CUlaunchAttributeValue`, as it is for [`ATTRIBUTE_DEVICE_UPDATABLE`].
#[repr(C)]
pub(crate) struct DeviceUpdatable {
    is_wanted: c_int,
    /// The handle by which a kernel names the node. The driver sets it.
    pub node: u64,
    padding: [u64; 6],
}

impl DeviceUpdatable {
    pub fn wanted() -> Self {
        Self { is_wanted: 1, node: 0, padding: [0; 6] }
    }
}

/// `CUdevResource`, which only the driver reads.
#[derive(Default)]
#[repr(C)]
pub(crate) struct DeviceResource([u64; 18]);

macro_rules! functions {
    ($($(#[$attribute:meta])* fn $name:ident($($parameter:ident: $type:ty),* $(,)?);)*) => {
        /// The same calls, giving the driver's code. An error may take a backtrace, which is too slow for
        /// a refusal that is expected.
        pub(crate) mod code {
            use super::*;
            $(
                /// # Safety
                /// The arguments are valid as the driver's manual describes them.
                pub(crate) unsafe fn $name($($parameter: $type),*) -> Result<c_int> {
                    static FOUND: OnceLock<Result<unsafe extern "C" fn($($type),*) -> c_int>> = OnceLock::new();
                    // SAFETY: the type is that of cuda.h.
                    let function = FOUND.get_or_init(|| unsafe { driver::function(stringify!($name)) }).clone()?;
                    // SAFETY: the caller vouches for the arguments.
                    Ok(unsafe { function($($parameter),*) })
                }
            )*
        }

        $(
            /// # Safety
            /// The arguments are valid as the driver's manual describes them.
            $(#[$attribute])*
            pub(crate) unsafe fn $name($($parameter: $type),*) -> Result<()> {
                // SAFETY: the caller vouches for the arguments.
                match unsafe { code::$name($($parameter),*) }? {
                    0 => Ok(()),
                    code => Err(call::error(stringify!($name), code)),
                }
            }
        )*

        /// Compiles only if cudarc's parameters have the sizes of ours, one by one.
        #[cfg(all(test, feature = "default-bindings"))]
        #[allow(unused, clippy::useless_transmute, clippy::missing_transmute_annotations)]
        const _: () = {$(
            unsafe fn $name($($parameter: $type),*) {
                // SAFETY: it is never called.
                _ = unsafe { cudarc::driver::sys::$name($(std::mem::transmute($parameter)),*) };
            }
        )*};
    };
}

functions! {
    fn cuEventElapsedTime_v2(milliseconds: *mut f32, start: CUevent, end: CUevent);
    fn cuFuncLoad(function: CUfunction);
    #[allow(dead_code, reason = "only its code is asked for")]
    fn cuFuncGetParamInfo(function: CUfunction, index: usize, offset: *mut usize, size: *mut usize);
    fn cuGraphNodeGetType(node: CUgraphNode, kind: *mut c_uint);
    fn cuGraphKernelNodeSetAttribute(node: CUgraphNode, id: c_uint, value: *mut DeviceUpdatable);
    fn cuGraphKernelNodeGetAttribute(node: CUgraphNode, id: c_uint, value: *mut DeviceUpdatable);
    fn cuGraphNodeSetParams(node: CUgraphNode, params: *mut NodeParams);
    fn cuGraphAddNode_v2(
        node: *mut CUgraphNode,
        graph: CUgraph,
        after: *const CUgraphNode,
        edges: *const EdgeData,
        count: usize,
        params: *mut NodeParams,
    );
    fn cuGraphAddDependencies_v2(
        graph: CUgraph,
        from: *const CUgraphNode,
        to: *const CUgraphNode,
        edges: *const EdgeData,
        count: usize,
    );
    fn cuGraphGetEdges_v2(
        graph: CUgraph,
        from: *mut CUgraphNode,
        to: *mut CUgraphNode,
        edges: *mut EdgeData,
        count: *mut usize,
    );
    fn cuGraphConditionalHandleCreate(
        handle: *mut u64,
        graph: CUgraph,
        context: CUcontext,
        default: c_uint,
        flags: c_uint,
    );
    fn cuDeviceGetDevResource(device: CUdevice, resource: *mut DeviceResource, kind: c_uint);
    fn cuDevResourceGenerateDesc(description: *mut *mut c_void, resources: *mut DeviceResource, count: c_uint);
    fn cuGreenCtxCreate(green: *mut CUgreenCtx, description: *mut c_void, device: CUdevice, flags: c_uint);
    fn cuGreenCtxStreamCreate(stream: *mut CUstream, green: CUgreenCtx, flags: c_uint, priority: c_int);
    fn cuGreenCtxDestroy(green: CUgreenCtx);
}

#[cfg(all(test, feature = "default-bindings"))]
mod tests {
    use std::mem::offset_of;

    use cudarc::driver::sys;

    use super::*;

    macro_rules! assert_same_layout {
        ($ours:ty, $theirs:ty $(, $own:ident = $their:ident)*) => {
            assert_eq!(size_of::<$ours>(), size_of::<$theirs>());
            assert!(align_of::<$ours>() >= align_of::<$theirs>());
            $(assert_eq!(offset_of!($ours, $own), offset_of!($theirs, $their));)*
        };
    }

    #[test]
    fn the_types_and_constants_are_those_of_cudarc() {
        assert_same_layout!(
            NodeParams,
            sys::CUgraphNodeParams,
            kind = type_,
            of = __bindgen_anon_1
        );
        assert_same_layout!(
            MemcpyParams,
            sys::CUDA_MEMCPY_NODE_PARAMS,
            context = copyCtx,
            copy = copyParams
        );
        assert_same_layout!(
            MemsetParams,
            sys::CUDA_MEMSET_NODE_PARAMS_v2,
            fill = dst,
            context = ctx
        );
        assert_same_layout!(
            ConditionalParams,
            sys::CUDA_CONDITIONAL_NODE_PARAMS,
            handle = handle,
            kind = type_,
            size = size,
            bodies = phGraph_out,
            context = ctx
        );
        assert_same_layout!(DeviceUpdatable, sys::CUlaunchAttributeValue);
        assert_same_layout!(EdgeData, sys::CUgraphEdgeData);
        assert_same_layout!(DeviceResource, sys::CUdevResource);

        let edge = |offset: usize| c_uint::from(PROGRAMMATIC_EDGE.0[offset]);
        for (ours, theirs) in [
            (NODE_TYPE_KERNEL, sys::CUgraphNodeType::CU_GRAPH_NODE_TYPE_KERNEL as c_uint),
            (NODE_TYPE_MEMCPY, sys::CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMCPY as c_uint),
            (NODE_TYPE_MEMSET, sys::CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMSET as c_uint),
            (NODE_TYPE_EMPTY, sys::CUgraphNodeType::CU_GRAPH_NODE_TYPE_EMPTY as c_uint),
            (NODE_TYPE_MEM_ALLOC, sys::CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEM_ALLOC as c_uint),
            (NODE_TYPE_MEM_FREE, sys::CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEM_FREE as c_uint),
            (NODE_TYPE_CONDITIONAL, sys::CUgraphNodeType::CU_GRAPH_NODE_TYPE_CONDITIONAL as c_uint),
            (COND_TYPE_WHILE, sys::CUgraphConditionalNodeType::CU_GRAPH_COND_TYPE_WHILE as c_uint),
            (
                ATTRIBUTE_DEVICE_UPDATABLE,
                sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE
                    as c_uint,
            ),
            (RESOURCE_TYPE_SM, sys::CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM as c_uint),
            (
                GREEN_CTX_DEFAULT_STREAM,
                sys::CUgreenCtxCreate_flags::CU_GREEN_CTX_DEFAULT_STREAM as c_uint,
            ),
            (
                edge(offset_of!(sys::CUgraphEdgeData, from_port)),
                sys::CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
            ),
            (
                edge(offset_of!(sys::CUgraphEdgeData, type_)),
                sys::CUgraphDependencyType::CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC as c_uint,
            ),
        ] {
            assert_eq!(ours, theirs);
        }
    }
}
