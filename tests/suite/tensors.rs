//! Tensors: their shapes, their two sides, their gradients, and ndarray.

use ndarray_0_17::Array;
use overlane::interop::ndarray_0_17::{from_array, to_array};
use overlane::testing::Simulator;
use overlane::{
    Bindings, Bytes, ErrorKind, Executor, Graph, Layout, Side, Space, Tensor, TensorShape, ops,
};

use crate::harness::{Outcome, Suite, all_returned, load};

pub fn register(suite: &mut Suite) {
    tests!(suite.plain: shapes_compare_and_give_their_strides);
    tests!(suite.everywhere:
        the_device_side_comes_and_goes_on_request,
        a_stale_side_is_read_by_neither_the_host_nor_a_run,
        a_run_that_overwrites_the_device_side_needs_no_upload,
        the_gradient_has_two_sides_of_its_own,
        a_new_device_side_holds_zeros_whatever_the_pool_held,
        either_pointer_can_be_taken,
        the_device_side_prints_and_leaves_the_host_side_alone,
        arrays_go_in_and_out_in_every_layout,
        random_use_never_shows_old_elements,
    );
    tests!(suite.on_simulator: a_side_that_work_in_flight_holds_is_not_touched);
}

async fn uploaded(gpu: &Executor, data: &[u32]) -> overlane::Result<Tensor<u32>> {
    let tensor = gpu.tensor("t", TensorShape::batch(1, data.len())).await?;
    tensor.set(data)?;
    tensor.upload().await.map(|()| tensor)
}

async fn doubling(gpu: &Executor, tensor: &Tensor<u32>) -> overlane::Result<overlane::Program> {
    let mut graph = Graph::new();
    let slot = graph.slot::<u32>("x", tensor.len());
    graph.add(ops::scale(slot, 2))?;
    gpu.load_with(graph.plan()?, Bindings::new().bind(slot, tensor)).await
}

fn shapes_compare_and_give_their_strides() -> Outcome {
    let (planar, packed) = (TensorShape::nchw(2, 3, 4, 5), TensorShape::nhwc(2, 4, 5, 3));
    assert!(planar != packed && planar.dims() == packed.dims());
    assert_eq!((planar, planar.len()), (TensorShape::nchw(2, 3, 4, 5), 120));
    assert_eq!((planar.strides(), packed.strides()), ([60, 20, 5, 1], [60, 1, 15, 3]));
    assert_eq!(packed.to_string(), "NHWC [2, 4, 5, 3]");
    let batch = TensorShape::batch(2, 7);
    assert_eq!((batch.dims(), batch.strides()), ([2, 7, 1, 1], [7, 1, 1, 1]));
    assert!(TensorShape::nchw(usize::MAX, 2, 0, 1).is_empty());
    Ok(())
}

async fn the_device_side_comes_and_goes_on_request(gpu: Executor) -> Outcome {
    let tensor = gpu.tensor::<u32>("t", TensorShape::nchw(1, 1, 2, 2)).await?;
    assert_eq!((tensor.is_on_device(), gpu.stats().device.get()), (false, 0));
    assert_eq!(*tensor.as_slice()?, [0; 4]);
    assert_error!(tensor.download().await, ErrorKind::NotOnDevice { .. }, "`t`");
    assert_error!(tensor.mark_newer(Side::Device), ErrorKind::NotOnDevice { .. });
    assert_error!(tensor.set(&[1]), ErrorKind::ShapeMismatch { .. });
    tensor.set(&[1, 2, 3, 4])?;

    gpu.set_budget(Space::Device, Bytes::new(0)).await?;
    assert_error!(tensor.upload().await, ErrorKind::OverBudget { .. });
    gpu.set_budget(Space::Device, None).await?;
    futures::try_join!(tensor.allocate(), tensor.allocate())?;
    assert_eq!((tensor.is_on_device(), gpu.stats().device.get()), (true, 16));
    assert_error!(tensor.download().await, ErrorKind::Stale { .. }, "device side", "upload");
    tensor.upload().await?;

    let program = doubling(&gpu, &tensor).await?;
    assert_error!(tensor.free_device(), ErrorKind::InUse { .. }, "a program");
    program.run(program.frame().await?).await?;
    drop(program);
    assert_error!(tensor.free_device(), ErrorKind::Stale { .. }, "download");
    tensor.download().await?;
    tensor.free_device()?;
    assert_eq!((tensor.is_on_device(), gpu.stats().device.get()), (false, 0));
    tensor.upload().await?;
    assert_eq!(tensor.device()?.download().await?, [2, 4, 6, 8]);

    let vast = TensorShape::nchw(1 << 20, 1 << 20, 1 << 20, 1 << 20);
    assert_error!(gpu.tensor::<u8>("vast", vast).await, ErrorKind::Limit { .. }, "`vast`");
    let empty = uploaded(&gpu, &[]).await?;
    empty.download().await?;
    drop((tensor, empty));
    all_returned(&gpu).await;
    Ok(())
}

async fn a_stale_side_is_read_by_neither_the_host_nor_a_run(gpu: Executor) -> Outcome {
    let tensor = uploaded(&gpu, &[1]).await?;
    let (program, mut expected) = (doubling(&gpu, &tensor).await?, 1);
    for _ in 0..4 {
        assert_eq!(tensor.newer(), None);
        program.run(program.frame().await?).await?;
        assert_eq!(tensor.newer(), Some(Side::Device));
        assert_error!(tensor.as_slice(), ErrorKind::Stale { .. }, "host side of `t`");
        assert_error!(tensor.as_mut_slice(), ErrorKind::Stale { .. });
        assert_error!(tensor.upload().await, ErrorKind::Stale { .. });
        tensor.download().await?;
        tensor.as_mut_slice()?[0] += 1;
        expected = expected * 2 + 1;
        assert_error!(program.run(program.frame().await?).await, ErrorKind::Stale { .. }, "upload");
        assert_eq!((tensor.newer(), tensor.as_slice()?[0]), (Some(Side::Host), expected));
        drop(tensor.upload());
    }
    Ok(())
}

async fn a_run_that_overwrites_the_device_side_needs_no_upload(gpu: Executor) -> Outcome {
    let tensor = gpu.tensor::<u32>("t", TensorShape::batch(2, 1)).await?;
    for written in [1, 2] {
        let mut graph = Graph::new();
        let slot = graph.slot::<u32>("out", 2);
        graph.add(ops::fill(slot.first(written), 9))?;
        let program = load(&gpu, &graph, 1).await?;
        let mut frame = program.frame().await?;
        if written == 1 {
            assert_error!(frame.bind(slot, &tensor), ErrorKind::NotOnDevice { .. });
        }
        tensor.allocate().await?;
        frame.bind(slot, &tensor)?;
        assert_eq!(program.run(frame).await.is_ok(), written == 2, "a part would stay stale");
    }
    tensor.download().await?;
    assert_eq!(*tensor.as_slice()?, [9, 9]);
    Ok(())
}

async fn the_gradient_has_two_sides_of_its_own(gpu: Executor) -> Outcome {
    let tensor = uploaded(&gpu, &[10, 20]).await?;
    assert!(tensor.gradient().is_none());
    tensor.add_gradient().await?.allocate().await?;
    let gradient = tensor.gradient().unwrap();
    assert_eq!((gradient.shape(), gradient.name()), (tensor.shape(), "gradient of t"));
    let host = gpu.host_buffer("host", 0).await?;
    host.set(&[1, 2]).await?;
    assert_error!(host.copy_first_to(gradient, 1).await, ErrorKind::Stale { .. });
    host.copy_to(gradient).await?;
    assert_eq!((tensor.newer(), gradient.newer()), (None, Some(Side::Device)));

    let mut graph = Graph::new();
    let (data, step) = (graph.slot::<u32>("data", 2), graph.slot::<u32>("step", 2));
    graph.add(ops::axpy(3, step, data))?;
    let bindings = Bindings::new().bind(data, &tensor).bind(step, gradient);
    let program = gpu.load_with(graph.plan()?, bindings).await?;
    drop(program.run(program.frame().await?));
    host.copy_first_from(&tensor, 1).await?;
    assert_eq!(*host.as_slice()?, [13, 2]);
    tensor.add_gradient().await?.download().await?;
    assert_eq!(*gradient.as_slice()?, [1, 2]);
    Ok(())
}

async fn a_new_device_side_holds_zeros_whatever_the_pool_held(gpu: Executor) -> Outcome {
    drop(gpu.upload("another's", vec![0xbad_u32; 1000]).await?);
    crate::harness::all_returned(&gpu).await;
    let tensor = gpu.tensor::<u32>("t", TensorShape::batch(1, 1000)).await?;
    let allocations = gpu.stats().allocations;
    tensor.allocate().await?;
    assert_eq!((gpu.stats().allocations, tensor.newer()), (allocations, Some(Side::Host)));
    tensor.mark_newer(Side::Device)?;
    assert_eq!(tensor.device()?.download().await?, [0; 1000]);
    Ok(())
}

async fn either_pointer_can_be_taken(gpu: Executor) -> Outcome {
    let tensor = uploaded(&gpu, &[1]).await?;
    // SAFETY: only the host's is used, while nothing else uses that side.
    unsafe {
        let (host, device) = (tensor.raw(Side::Host)?, tensor.raw(Side::Device)?);
        assert!(host != device && !device.is_null() && device.addr() % 256 == 0);
        *host += 1;
        tensor.mark_newer(Side::Host)?;
        assert_error!(tensor.raw(Side::Device), ErrorKind::Stale { .. });
    }
    tensor.upload().await?;
    assert_eq!(tensor.device()?.download().await?, [2]);
    Ok(())
}

async fn the_device_side_prints_and_leaves_the_host_side_alone(gpu: Executor) -> Outcome {
    let tensor = gpu.tensor::<f32>("t", TensorShape::batch(2, 2)).await?;
    tensor.allocate().await?;
    assert_error!(tensor.format_device().await, ErrorKind::Stale { .. });
    tensor.device()?.upload(vec![1.0, 2.5, 3.0, 4.0]).await?;
    let text = tensor.format_device().await?;
    assert_eq!(text, "`t` on the device, batch [2, 2]\n[1.0, 2.5]\n[3.0, 4.0]");
    tensor.mark_newer(Side::Host)?;
    assert_eq!(*tensor.as_slice()?, [0.0; 4]);
    assert!(uploaded(&gpu, &[0; 5000]).await?.format_device().await?.ends_with("and 904 more"));
    Ok(())
}

async fn arrays_go_in_and_out_in_every_layout(gpu: Executor) -> Outcome {
    let planar = Array::from_shape_vec((1, 2, 1, 3), vec![1u32, 2, 3, 4, 5, 6])?;
    let packed = planar.view().permuted_axes([0, 2, 3, 1]);
    let nchw = from_array(&gpu, "planar", Layout::Nchw, &planar).await?;
    let nhwc = from_array(&gpu, "packed", Layout::Nhwc, &packed).await?;
    assert_eq!(nchw.shape().dims(), nhwc.shape().dims());
    assert_eq!(*nhwc.as_slice()?, [1, 4, 2, 5, 3, 6]);
    assert_eq!(to_array(&nchw)?, planar.view().into_dyn());
    assert_eq!(to_array(&nhwc)?, packed.into_dyn());
    assert_error!(
        from_array(&gpu, "flat", Layout::Batch, &planar).await,
        ErrorKind::ShapeMismatch { .. },
        "[1, 2, 1, 3]"
    );
    nchw.allocate().await?;
    nchw.device()?.upload(vec![0; 6]).await?;
    assert_error!(to_array(&nchw), ErrorKind::Stale { .. });
    Ok(())
}

/// Nothing is awaited that need not be. A read gives the last value written, or a typed refusal.
async fn random_use_never_shows_old_elements(gpu: Executor) -> Outcome {
    let (tensor, mut random) = (uploaded(&gpu, &[1]).await?, fastrand::Rng::with_seed(3));
    let (program, mut value, mut reads) = (doubling(&gpu, &tensor).await?, 1u32, 0);
    for step in 0..1000 {
        let mut check = |read: u32| {
            assert_eq!(read, value, "step {step}");
            reads += 1;
        };
        let mut result = Ok(());
        match random.u8(..7) {
            0 => result = tensor.as_slice().map(|host| check(host[0])),
            1 => result = tensor.device()?.download().await.map(|device| check(device[0])),
            2 => result = tensor.set(&[step]).map(|()| value = step),
            3 => drop(tensor.upload()),
            4 => drop(tensor.download()),
            5 => tensor.idle().await?,
            _ => {
                value = value.wrapping_mul(if tensor.newer() == Some(Side::Host) { 1 } else { 2 });
                drop(program.run(program.frame().await?));
            }
        }
        if let Err(error) = result {
            assert!(matches!(error.kind(), ErrorKind::Stale { .. } | ErrorKind::InUse { .. }));
        }
    }
    assert!(reads > 50);
    Ok(())
}

async fn a_side_that_work_in_flight_holds_is_not_touched(gpu: Executor, sim: Simulator) -> Outcome {
    let tensor = uploaded(&gpu, &[1]).await?;
    let program = doubling(&gpu, &tensor).await?;
    sim.pause(true);
    drop((program.run(program.frame().await?), tensor.download(), program));
    assert_error!(tensor.as_slice(), ErrorKind::InUse { .. }, "in flight");
    assert_error!(tensor.set(&[7]), ErrorKind::InUse { .. });
    assert_error!(tensor.free_device(), ErrorKind::InUse { .. });
    sim.pause(false);
    tensor.idle().await?;
    tensor.free_device()?;
    assert_eq!(*tensor.as_slice()?, [2]);
    Ok(())
}
