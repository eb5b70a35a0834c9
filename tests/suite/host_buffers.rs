//! Host buffers: their size, their copies, their slots, and what keeps the host from racing.

use overlane::half::f16;
use overlane::memory::{HostSlice, HostSliceMut};
use overlane::testing::Simulator;
use overlane::{
    Bindings, Device, ErrorKind, Executor, Graph, HostBuffer, Op, Space, Tensor, Tracker, ops,
};

use crate::harness::{Outcome, Suite, all_returned};

pub fn register(suite: &mut Suite) {
    tests!(suite.everywhere:
        it_grows_as_needed_and_keeps_its_elements,
        its_memory_is_pooled_and_freed_on_drop_or_on_request,
        it_is_read_as_a_slice_a_pointer_or_floats,
        copies_go_both_ways_whole_or_in_part,
        a_graph_uses_its_memory_with_no_copy,
        a_bound_buffer_keeps_its_size,
        work_that_conflicts_with_a_slice_is_refused_and_harms_nothing,
    );
    tests!(suite.on_simulator: the_host_cannot_touch_what_work_in_flight_holds);
}

const _: fn() = || {
    fn shares<T: Send + Sync + 'static>() {}
    shares::<(HostBuffer<u8>, Tensor<u8>, HostSlice<u8>, HostSliceMut<u8>, Tracker)>();
};

async fn holding(gpu: &Executor, data: &[u32]) -> overlane::Result<HostBuffer<u32>> {
    let host = gpu.host_buffer("host", 0).await?;
    host.set(data).await.map(|()| host)
}

async fn it_grows_as_needed_and_keeps_its_elements(gpu: Executor) -> Outcome {
    let host = gpu.host_buffer::<u32>("host", 2).await?;
    assert_eq!((&*host.as_slice()?, host.capacity()), (&[0, 0][..], 2));
    host.set(&[1, 2, 3, 4]).await?;
    host.set(&[5, 6]).await?;
    assert_eq!((host.len(), host.capacity()), (2, 4));
    host.resize(3).await?;
    host.reserve(1000).await?;
    assert_eq!((&*host.as_slice()?, host.capacity()), (&[5, 6, 0][..], 1000));
    host.clone().resize(1001).await?;
    assert!(host.as_slice()?[..2] == [5, 6] && host.as_slice()?[2..] == [0; 999]);

    assert_error!(host.resize(usize::MAX).await, ErrorKind::Limit { .. }, "`host`");
    assert_error!(
        host.reserve(1 << 42).await,
        ErrorKind::OutOfMemory { space: Space::Pinned, free: Some(_), .. },
        "16.00 TiB",
        "`host` (3.91 KiB)"
    );
    assert_eq!((host.len(), host.as_slice()?[1]), (1001, 6));
    assert_error!(gpu.host_buffer::<()>("nothing", 1).await, ErrorKind::Invalid { .. });
    Ok(())
}

async fn its_memory_is_pooled_and_freed_on_drop_or_on_request(gpu: Executor) -> Outcome {
    let host = holding(&gpu, &[9; 64]).await?;
    let allocations = gpu.stats().allocations;
    host.free()?;
    assert_eq!((host.is_empty(), host.capacity(), gpu.stats().pinned.get()), (true, 0, 0));
    host.resize(64).await?;
    assert_eq!(*host.as_slice()?, [0; 64]);
    host.as_mut_slice()?.fill(9);
    drop(host);
    assert_eq!(gpu.stats().pinned.get(), 0);
    assert_eq!(*gpu.host_buffer::<u32>("next", 64).await?.as_slice()?, [0; 64]);
    assert_eq!(gpu.stats().allocations, allocations);
    Ok(())
}

async fn it_is_read_as_a_slice_a_pointer_or_floats(gpu: Executor) -> Outcome {
    let host = gpu.host_buffer::<f16>("halves", 2).await?;
    host.as_mut_slice()?[0] = f16::from_f32(-1.5);
    // SAFETY: it has two elements, and nothing else uses them.
    unsafe { host.raw().add(1).write(f16::MAX) };
    assert_eq!((host.to_f32()?, host.to_f64()?), (vec![-1.5, 65504.0], vec![-1.5, 65504.0]));
    assert_eq!(holding(&gpu, &[u32::MAX]).await?.to_f64()?, [4_294_967_295.0]);
    Ok(())
}

async fn copies_go_both_ways_whole_or_in_part(gpu: Executor) -> Outcome {
    let (host, device) = (holding(&gpu, &[1, 2, 3, 4]).await?, gpu.zeros("device", 4).await?);
    drop(host.copy_first_to(&device, 3));
    assert_eq!(device.download().await?, [1, 2, 3, 0]);
    host.copy_first_from(&device.range(2..), 2).await?;
    assert_eq!(*host.as_slice()?, [3, 0, 3, 4]);
    let back = holding(&gpu, &[7; 4]).await?;
    drop((host.copy_to(&device), back.copy_from(&device), host.copy_first_to(&device, 0)));
    back.idle().await?;
    assert_eq!(*back.as_slice()?, [3, 0, 3, 4]);

    assert_error!(host.copy_to(&device.range(1..)).await, ErrorKind::ShapeMismatch { .. }, "3 el");
    assert_error!(host.copy_first_to(&device, 5).await, ErrorKind::OutOfRange { .. }, "`host`");
    assert_error!(host.copy_first_from(&device.range(3..), 2).await, ErrorKind::OutOfRange { .. });
    assert_error!(host.copy_to(&back).await, ErrorKind::WrongSpace { .. });
    let foreign = Executor::open(Device::Cpu)?.zeros("elsewhere", 4).await?;
    assert_error!(host.copy_from(&foreign).await, ErrorKind::Foreign { .. });
    Ok(())
}

async fn a_graph_uses_its_memory_with_no_copy(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let (slot, x) = (graph.host_slot::<u32>("data", 3), graph.buffer::<u32>("x", 3));
    let seen_at = graph.host::<u64>("address", 1);
    assert_error!(graph.add(ops::scale(slot, 2)), ErrorKind::WrongSpace { .. });
    graph.copy(slot, x)?;
    graph.add(ops::scale(x, 2))?;
    graph.copy(x, slot)?;
    graph.add(Op::host((slot.update(), seen_at.write()), |data: &mut [u32], at: &mut [u64]| {
        (data[0], at[0]) = (data[0] + 1, data.as_ptr().addr() as u64);
    }))?;
    let (host, other) = (holding(&gpu, &[0, 1, 2]).await?, holding(&gpu, &[5, 5, 5]).await?);
    let program = gpu.load_with(graph.plan()?, Bindings::new().bind(slot, &host)).await?;
    for _ in 0..4 {
        let frame = program.run(program.frame().await?).await?;
        assert_eq!(frame[seen_at], [host.as_slice()?.as_ptr().addr() as u64]);
    }
    let mut frame = program.frame().await?;
    let on_device = gpu.zeros("on device", 3).await?;
    assert_error!(frame.bind(slot, &on_device), ErrorKind::Binding { .. }, "takes pinned");
    assert_error!(frame.bind(slot, &holding(&gpu, &[1]).await?), ErrorKind::Binding { .. });
    frame.bind(slot, &other)?;
    program.run(frame).await?;
    assert_eq!((&*host.as_slice()?, &*other.as_slice()?), (&[15, 16, 32][..], &[11, 10, 10][..]));
    Ok(())
}

async fn a_bound_buffer_keeps_its_size(gpu: Executor) -> Outcome {
    let mut graph = Graph::new();
    let (slot, y) = (graph.host_slot::<u32>("data", 2), graph.output::<u32>("y", 2));
    graph.copy(slot, y)?;
    let host = holding(&gpu, &[1, 2]).await?;
    let program = gpu.load_with(graph.plan()?, Bindings::new().bind(slot, &host)).await?;
    assert_error!(host.set(&[1, 2, 3]).await, ErrorKind::InUse { .. }, "`host`", "a program");
    assert_error!(host.resize(1).await, ErrorKind::InUse { .. });
    assert_error!(host.free(), ErrorKind::InUse { .. });
    host.set(&[3, 4]).await?;
    assert_eq!(program.run(program.frame().await?).await?[y], [3, 4]);
    drop(program);
    host.set(&[1, 2, 3]).await?;
    Ok(())
}

async fn work_that_conflicts_with_a_slice_is_refused_and_harms_nothing(gpu: Executor) -> Outcome {
    let (host, device) = (holding(&gpu, &[1]).await?, gpu.upload("device", vec![2]).await?);
    let mut graph = Graph::new();
    let (from, to) = (graph.host_slot::<u32>("from", 1), graph.slot::<u32>("to", 1));
    graph.copy(from, to)?;
    let bindings = Bindings::new().bind(from, &host).bind(to, &device);
    let program = gpu.load_with(graph.plan()?, bindings).await?;

    let writing = host.as_mut_slice()?;
    assert_error!(program.run(program.frame().await?).await, ErrorKind::InUse { .. }, "slice");
    assert_error!(host.as_slice(), ErrorKind::InUse { .. });
    assert_eq!(device.download().await?, [2], "a refused run poisons nothing");
    drop(writing);

    let reading = host.as_slice()?;
    assert_error!(host.copy_from(&device).await, ErrorKind::InUse { .. });
    assert_error!(host.as_mut_slice(), ErrorKind::InUse { .. });
    assert_error!(host.set(&[3]).await, ErrorKind::InUse { .. });
    program.run(program.frame().await?).await?;
    assert_eq!((reading[0], host.as_slice()?[0], device.download().await?[0]), (1, 1, 1));
    Ok(())
}

async fn the_host_cannot_touch_what_work_in_flight_holds(gpu: Executor, sim: Simulator) -> Outcome {
    let (from, to) = (holding(&gpu, &[1, 2]).await?, holding(&gpu, &[0, 0]).await?);
    let device = gpu.zeros("device", 2).await?;
    sim.pause(true);
    drop((from.copy_to(&device), to.copy_from(&device), device));
    assert_eq!(*from.as_slice()?, [1, 2], "both only read");
    assert_error!(to.as_slice(), ErrorKind::InUse { .. }, "in flight");
    assert_error!(to.to_f32(), ErrorKind::InUse { .. });
    for host in [&from, &to] {
        assert_error!(host.as_mut_slice(), ErrorKind::InUse { .. });
        assert_error!(host.set(&[7, 7]).await, ErrorKind::InUse { .. });
        assert_error!(host.reserve(100).await, ErrorKind::InUse { .. });
        assert_error!(host.free(), ErrorKind::InUse { .. });
    }
    drop(from);
    let would_take_its_place = holding(&gpu, &[8, 8]).await?;
    sim.pause(false);
    to.idle().await?;
    assert_eq!(*to.as_mut_slice()?, [1, 2]);
    drop((to, would_take_its_place));
    all_returned(&gpu).await;
    Ok(())
}
