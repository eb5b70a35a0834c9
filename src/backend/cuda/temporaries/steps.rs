//! The nodes of a captured graph as a list, with the words in them that may be addresses.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUgraphNode, CUmemorytype};
use foldhash::HashMap;

use super::super::capture::{OwnedGraph, nodes_of};
use super::super::{Gpu, functions, nodes};
use crate::base::error::{Error, Result};
use crate::graph::Topology;
use crate::nvidia::call::{cu, cu_get};
use crate::nvidia::newer;

pub(super) struct Step {
    pub kind: Kind,
    /// A kernel's parameters, a copy's source and target, or a fill's target.
    pub words: Vec<u64>,
}

pub(super) enum Kind {
    Nothing,
    Allocate(Range<u64>),
    Free(u64),
    Kernel(Box<Launch>),
    Copy(Box<sys::CUDA_MEMCPY3D>),
    Fill(sys::CUDA_MEMSET_NODE_PARAMS),
}

pub(super) struct Launch {
    node: CUgraphNode,
    params: sys::CUDA_KERNEL_NODE_PARAMS,
    /// The bytes of each parameter, among those of the words.
    layout: Vec<Range<usize>>,
}

/// The keys of a launch's `extra`.
const BUFFER_POINTER: usize = 1;
const BUFFER_SIZE: usize = 2;

impl Step {
    /// In an order that keeps to the graph's edges. The context is current.
    pub fn all_of(graph: &OwnedGraph) -> Result<Vec<Self>> {
        let mut count = 0;
        // SAFETY: the graph is ours, and each list has as many entries as the driver has counted.
        unsafe {
            let nodes = nodes_of(graph.0)?;
            newer::cuGraphGetEdges_v2(graph.0, null_mut(), null_mut(), null_mut(), &mut count)?;
            let [mut from, mut to] = [(); 2].map(|()| vec![null_mut(); count]);
            if count > 0 {
                let mut kinds = vec![Default::default(); count];
                let lists = (from.as_mut_ptr(), to.as_mut_ptr(), kinds.as_mut_ptr());
                newer::cuGraphGetEdges_v2(graph.0, lists.0, lists.1, lists.2, &mut count)?;
            }
            let index = HashMap::<_, u32>::from_iter(nodes.iter().copied().zip(0..));
            let edges = from.iter().zip(&to).map(|(from, to)| (index[from], index[to]));
            let order = Topology::from_edges(nodes.len(), edges).order;
            order.into_iter().map(|at| Self::of(nodes[at as usize])).collect()
        }
    }

    /// # Safety
    /// The node's graph is the caller's.
    unsafe fn of(node: CUgraphNode) -> Result<Self> {
        let (mut kind, without_words) = (0, |kind| Ok(Self { kind, words: Vec::new() }));
        // SAFETY: each call is for the node's own kind, and writes only its parameters.
        unsafe {
            newer::cuGraphNodeGetType(node, &mut kind)?;
            macro_rules! params {
                ($call:ident) => {{
                    let mut params = std::mem::MaybeUninit::zeroed();
                    cu!($call(node, params.as_mut_ptr()))?;
                    params
                }};
            }
            match kind {
                newer::NODE_TYPE_EMPTY => without_words(Kind::Nothing),
                newer::NODE_TYPE_MEM_ALLOC => {
                    // Some of its enums may be left at a zero that they have no variant for.
                    let params = params!(cuGraphMemAllocNodeGetParams);
                    let (start, bytes) = ((*params.as_ptr()).dptr, (*params.as_ptr()).bytesize);
                    without_words(Kind::Allocate(start..start + bytes as u64))
                }
                newer::NODE_TYPE_MEM_FREE => {
                    without_words(Kind::Free(params!(cuGraphMemFreeNodeGetParams).assume_init()))
                }
                newer::NODE_TYPE_MEMSET => {
                    let fill = params!(cuGraphMemsetNodeGetParams).assume_init();
                    Ok(Self { words: vec![fill.dst], kind: Kind::Fill(fill) })
                }
                newer::NODE_TYPE_MEMCPY => {
                    Self::copy(params!(cuGraphMemcpyNodeGetParams).assume_init())
                }
                newer::NODE_TYPE_KERNEL => {
                    Self::kernel(node, params!(cuGraphKernelNodeGetParams_v2).assume_init())
                }
                _ => Err(Error::invalid(
                    "it enqueues more than kernels, copies, fills and allocations",
                )),
            }
        }
    }

    fn copy(copy: sys::CUDA_MEMCPY3D) -> Result<Self> {
        let ends = [(copy.srcMemoryType, copy.srcHost), (copy.dstMemoryType, copy.dstHost)];
        let is_pageable = |(kind, host): (_, *const c_void)| {
            // SAFETY: the driver only looks the address up.
            kind == CUmemorytype::CU_MEMORYTYPE_HOST
                && unsafe { cu_get!(cuMemHostGetDevicePointer_v2(host.cast_mut(), 0)) }.is_err()
        };
        if ends.into_iter().any(is_pageable) {
            return Err(Error::invalid(
                "it copies from or to ordinary host memory, which may be gone when it replays; \
                 with candle, hold `enable_cuda_graph_htod_cache` in the closure",
            ));
        }
        Ok(Self { words: vec![copy.srcDevice, copy.dstDevice], kind: Kind::Copy(Box::new(copy)) })
    }

    /// # Safety
    /// `params` are those of the node.
    unsafe fn kernel(node: CUgraphNode, params: sys::CUDA_KERNEL_NODE_PARAMS) -> Result<Self> {
        // SAFETY: the node keeps its function loaded. It has a pointer for each parameter, or else a
        // list of keys and values that ends in 0 and gives one buffer with all of them.
        unsafe {
            let layout = functions::parameters(params.func)?;
            let mut words = vec![0u64; layout.last().map_or(0, |last| last.end.div_ceil(8))];
            let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut words);
            if params.kernelParams.is_null() && !bytes.is_empty() {
                let keys = (0..).step_by(2).take_while(|&at| !(*params.extra.add(at)).is_null());
                let value = |key| {
                    let at = keys.clone().find(|&at| (*params.extra.add(at)).addr() == key);
                    at.map(|at| *params.extra.add(at + 1))
                        .ok_or_else(|| Error::invalid("a launch has no parameters"))
                };
                let size = bytes.len().min(*value(BUFFER_SIZE)?.cast::<usize>());
                bytes.as_mut_ptr().copy_from(value(BUFFER_POINTER)?.cast(), size);
            } else {
                for (at, range) in layout.iter().enumerate() {
                    let from = (*params.kernelParams.add(at)).cast();
                    bytes[range.clone()].as_mut_ptr().copy_from(from, range.len());
                }
            }
            Ok(Self { words, kind: Kind::Kernel(Box::new(Launch { node, params, layout })) })
        }
    }

    /// Adds it after `last`, unless it has nothing to do. Returns the graph's last node.
    ///
    /// # Safety
    /// The context is current, and the graph that it came from still exists.
    pub unsafe fn add_to(
        &mut self,
        gpu: &Gpu,
        graph: &OwnedGraph,
        last: Option<CUgraphNode>,
    ) -> Result<Option<CUgraphNode>> {
        let (after, count) = (nodes::list(last.as_slice()), last.as_slice().len());
        let (graph, context, words) = (graph.0, gpu.context.raw.0, &mut self.words);
        // SAFETY: the parameters are the driver's own but for the words, and it copies them.
        unsafe {
            match &mut self.kind {
                Kind::Nothing | Kind::Allocate(_) | Kind::Free(_) => return Ok(last),
                Kind::Fill(fill) => {
                    fill.dst = words[0];
                    cu_get!(cuGraphAddMemsetNode(graph, after, count, fill, context))
                }
                Kind::Copy(copy) => {
                    (copy.srcDevice, copy.dstDevice) = (words[0], words[1]);
                    cu_get!(cuGraphAddMemcpyNode(graph, after, count, &**copy, context))
                }
                Kind::Kernel(launch) => {
                    let start = words.as_mut_ptr().cast::<c_void>();
                    let mut pointers =
                        Vec::from_iter(launch.layout.iter().map(|it| start.byte_add(it.start)));
                    (launch.params.kernelParams, launch.params.extra) =
                        (pointers.as_mut_ptr(), null_mut());
                    let node =
                        cu_get!(cuGraphAddKernelNode_v2(graph, after, count, &launch.params))?;
                    cu!(cuGraphKernelNodeCopyAttributes(node, launch.node)).map(|()| node)
                }
            }
        }
        .map(Some)
    }
}
