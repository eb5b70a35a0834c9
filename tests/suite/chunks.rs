//! Large data in ordinary memory: chunked work, and copies that several threads stage.

use overlane::{Bytes, Chunk, ErrorKind, Executor, Grid, Kernel, Op, Space, ops};

use crate::harness::{Outcome, Suite, all_returned};

pub fn register(suite: &mut Suite) {
    tests!(suite.everywhere:
        every_item_is_computed_once_whatever_the_size_and_the_budget,
        a_refusal_gives_both_vecs_back,
        a_large_vec_goes_up_and_comes_back,
    );
    tests!(suite.without_gpu: a_chunk_that_fails_fails_the_call, chunks_shrink_for_their_temporaries_and_see_the_runtime);
}

const SOURCE: &str = "
__global__ void rows(const unsigned char* in, unsigned* out, const unsigned* bias, unsigned n, unsigned long long first) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = in[3 * i] + in[3 * i + 2] + *bias + first + i;
}";

fn rows(input: &[u8], output: &mut [u32], bias: &[u32], _n: usize, first: u64) {
    for ((out, row), position) in output.iter_mut().zip(input.chunks(3)).zip(first as u32..) {
        *out = u32::from(row[0]) + u32::from(row[2]) + bias[0] + position;
    }
}

async fn every_item_is_computed_once_whatever_the_size_and_the_budget(gpu: Executor) -> Outcome {
    let (kernel, bias) =
        (Kernel::cuda("rows", SOURCE).twin(rows), gpu.upload("bias", vec![1000u32]).await?);
    for (items, budget) in
        [(0, None), (1, None), (500_003, None), (50_003, Some(Bytes::new(64 << 10)))]
    {
        gpu.set_budget(Space::Pinned, budget).await?;
        let (input, mut expected) =
            (Vec::from_iter((0..3 * items).map(|at| (at % 251) as u8)), vec![0; items]);
        rows(&input, &mut expected, &[1000], items, 0);
        let mapped = gpu.map_chunks(input, vec![0u32; items], items, |chunk| {
            let args = (
                chunk.input.read(),
                chunk.output.write(),
                chunk.share(&bias)?.read(),
                chunk.items,
                chunk.first_item,
            );
            // SAFETY: the kernel touches three bytes and one result for each item.
            unsafe { chunk.graph.launch(&kernel, Grid::cover(chunk.items, 128), args) }
        });
        assert!(mapped.await?.1 == expected, "{items} items");
    }
    drop(bias);
    all_returned(&gpu).await;
    Ok(())
}

async fn a_refusal_gives_both_vecs_back(gpu: Executor) -> Outcome {
    let nothing = |_: &mut Chunk<u8, u8>| Ok(());
    for (items, words) in
        [(4, "do not both make 4 items"), (0, "0 items"), (usize::MAX, "items"), (3, "`output`")]
    {
        let failed = gpu.map_chunks(vec![1; 6], vec![2; 3], items, nothing).await.unwrap_err();
        assert!(failed.to_string().contains(words), "{failed}");
        assert_eq!(failed.into_inner(), Some((vec![1; 6], vec![2; 3])));
    }
    let wrong = gpu.map_chunks(vec![1u8; 6], vec![2u8; 3], 3, |it| {
        it.graph.add(ops::cast(it.input, it.output))
    });
    assert_error!(wrong.await, ErrorKind::ShapeMismatch { .. });
    Ok(())
}

async fn a_chunk_that_fails_fails_the_call(gpu: Executor) -> Outcome {
    let kernel = Kernel::cuda("late", "")
        .twin(|_: &mut [u8], first: u64| if first > 1 << 20 { Err("too far") } else { Ok(()) });
    let mapped = gpu.map_chunks(vec![0u8; 4 << 20], vec![0u8; 4 << 20], 4 << 20, |chunk| {
        // SAFETY: it has no device code.
        unsafe {
            chunk.graph.launch(&kernel, Grid::new(1, 1), (chunk.output.write(), chunk.first_item))
        }
    });
    assert_error!(mapped.await, ErrorKind::Task { .. }, "too far");
    all_returned(&gpu).await;
    Ok(())
}

async fn a_large_vec_goes_up_and_comes_back(gpu: Executor) -> Outcome {
    let pattern = Vec::from_iter(0..251u8);
    for len in [(8 << 20) + 1, (37 << 20) + 3] {
        let mut data = pattern.repeat(len / 251 + 1);
        data.truncate(len);
        assert!(gpu.upload("data", data.clone()).await?.download().await? == data);
    }
    Ok(())
}

async fn chunks_shrink_for_their_temporaries_and_see_the_runtime(gpu: Executor) -> Outcome {
    gpu.set_budget(Space::Device, Bytes::new(1 << 20)).await?;
    let mapped = gpu.map_chunks(vec![3u8; 50_000], vec![0u8; 50_000], 50_000, |chunk| {
        let wide = chunk.graph.buffer::<u8>("wide", chunk.items * 64);
        chunk.graph.add(ops::fill(wide, 4))?;
        chunk
            .graph
            .add(Op::host_async((), |_| Box::pin(async { Ok(tokio::spawn(async {}).await?) })))?;
        chunk.graph.add(ops::add(chunk.input, wide.first(chunk.items), chunk.output))
    });
    assert!(mapped.await?.1 == [7; 50_000]);
    Ok(())
}
