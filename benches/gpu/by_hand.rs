//! A CUDA Graph built with the driver's own calls, as the baselines need it.

use std::ffi::c_void;
use std::ptr::{from_ref, null, null_mut};
use std::sync::Arc;

use cudarc::driver::{CudaStream, sys};

use crate::rig::{Outcome, RawFunction, Rig};

#[derive(Clone, Copy)]
pub struct Launch {
    pub function: RawFunction,
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: u32,
}

impl Launch {
    pub fn one_thread(function: RawFunction) -> Self {
        Self { function, blocks: 1, threads: 1, shared_bytes: 0 }
    }

    fn params(self, pointers: &mut [*mut c_void]) -> sys::CUDA_KERNEL_NODE_PARAMS {
        sys::CUDA_KERNEL_NODE_PARAMS {
            func: self.function.get(),
            gridDimX: self.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: self.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shared_bytes,
            kernelParams: pointers.as_mut_ptr(),
            extra: null_mut(),
            kern: null_mut(),
            ctx: null_mut(),
        }
    }
}

fn pointers(args: &[&dyn Sync]) -> Vec<*mut c_void> {
    args.iter().map(|&arg| from_ref(arg).cast_mut().cast()).collect()
}

pub struct HandGraph {
    rig: Rig,
    stream: Arc<CudaStream>,
    graph: sys::CUgraph,
    instance: sys::CUgraphExec,
    nodes: Vec<sys::CUgraphNode>,
}

// SAFETY: the handles are used through `&mut`, by one thread at a time.
unsafe impl Send for HandGraph {}

impl HandGraph {
    pub fn new(rig: &Rig) -> Outcome<Self> {
        let (stream, mut graph) = (rig.context.new_stream()?, null_mut());
        // SAFETY: making the stream has made its context current.
        unsafe { sys::cuGraphCreate(&mut graph, 0) }.result()?;
        Ok(Self { rig: rig.clone(), stream, graph, instance: null_mut(), nodes: Vec::new() })
    }

    /// The graph that `stream` has been capturing.
    pub fn end_capture(rig: &Rig, stream: Arc<CudaStream>) -> Outcome<Self> {
        let mut graph = null_mut();
        // SAFETY: the stream is valid, and the call writes one handle.
        unsafe { sys::cuStreamEndCapture(stream.cu_stream(), &mut graph) }.result()?;
        Ok(Self { rig: rig.clone(), stream, graph, instance: null_mut(), nodes: Vec::new() })
    }

    /// Adds a launch of one thread, after the nodes with these indices.
    ///
    /// # Safety
    /// The arguments fit the kernel, and the memory that they name outlives the graph.
    pub unsafe fn add(&mut self, kernel: &str, args: &[u64], after: &[usize]) -> Outcome {
        let (launch, args) =
            (Launch::one_thread(self.rig.raw_function(kernel)?), args.iter().map(|arg| arg as _));
        // SAFETY: the caller vouches for the arguments and their memory.
        unsafe { self.add_launch(launch, &Vec::from_iter(args), after) }
    }

    /// # Safety
    /// As for [`add`](Self::add).
    pub unsafe fn add_launch(
        &mut self,
        launch: Launch,
        args: &[&dyn Sync],
        after: &[usize],
    ) -> Outcome {
        let mut pointers = pointers(args);
        let params = launch.params(&mut pointers);
        let (after, mut node) =
            (Vec::from_iter(after.iter().map(|&at| self.nodes[at])), null_mut());
        let list = if after.is_empty() { null() } else { after.as_ptr() };
        // SAFETY: the caller vouches for the arguments and their memory. The driver copies the arguments.
        unsafe { sys::cuGraphAddKernelNode_v2(&mut node, self.graph, list, after.len(), &params) }
            .result()?;
        self.nodes.push(node);
        Ok(())
    }

    /// Adds a launch with a programmatic edge from the last node.
    ///
    /// # Safety
    /// As for [`add`](Self::add), and the kernel starts with `griddepcontrol.wait`.
    pub unsafe fn add_overlapping(&mut self, launch: Launch, args: &[&dyn Sync]) -> Outcome {
        // SAFETY: the caller vouches for the arguments and their memory.
        unsafe { self.add_launch(launch, args, &[]) }?;
        let [.., before, last] = &self.nodes[..] else { return Ok(()) };
        let edge = sys::CUgraphEdgeData { from_port: 1, to_port: 0, type_: 1, reserved: [0; 5] };
        // SAFETY: both are kernel nodes of the graph.
        Ok(unsafe { sys::cuGraphAddDependencies_v2(self.graph, before, last, &edge, 1) }
            .result()?)
    }

    /// Gives every node this launch, for later runs.
    ///
    /// # Safety
    /// As for [`add`](Self::add), and every node has this kernel.
    pub unsafe fn update_all(&mut self, launch: Launch, args: &[&dyn Sync]) -> Outcome {
        let (instance, mut pointers) = (self.instance()?, pointers(args));
        let params = launch.params(&mut pointers);
        for &node in &self.nodes {
            // SAFETY: the caller vouches for the arguments and their memory.
            unsafe { sys::cuGraphExecKernelNodeSetParams_v2(instance, node, &params) }.result()?;
        }
        Ok(())
    }

    fn instance(&mut self) -> Outcome<sys::CUgraphExec> {
        if self.instance.is_null() {
            self.rig.context.bind_to_thread()?;
            // SAFETY: the graph is ours.
            unsafe { sys::cuGraphInstantiateWithFlags(&mut self.instance, self.graph, 0) }
                .result()?;
        }
        Ok(self.instance)
    }

    /// Launches it, and blocks until it has ended.
    pub fn run(&mut self) -> Outcome {
        self.instance()?;
        // SAFETY: the handles are ours, and `add` had the caller's promise for each node.
        unsafe {
            sys::cuGraphLaunch(self.instance, self.stream.cu_stream()).result()?;
            Ok(sys::cuStreamSynchronize(self.stream.cu_stream()).result()?)
        }
    }
}

impl Drop for HandGraph {
    fn drop(&mut self) {
        // SAFETY: both are ours, and the last launch has ended.
        unsafe {
            (!self.instance.is_null()).then(|| sys::cuGraphExecDestroy(self.instance));
            sys::cuGraphDestroy(self.graph);
        }
    }
}
