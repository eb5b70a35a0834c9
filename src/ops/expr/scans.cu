// Prefix sums and selections. Each block of THREADS threads takes a run of neighbouring chunks. With several
// blocks, a first kernel leaves the total of each in the workspace.

// The sum of the values of the block's earlier threads. `total` gets that of all.
template <class Wide> __device__ Wide sum_before(Wide value, Wide& total) {
    __shared__ Wide warps[THREADS / 32];
    const u32 lane = threadIdx.x % 32;
    for (int step = 1; step < 32; step *= 2) {
        const Wide lower = __shfl_up_sync(~0u, value, step);
        if (lane >= step) value += lower;
    }
    if (lane == 31) warps[threadIdx.x / 32] = value;
    __syncthreads();
    Wide before = __shfl_up_sync(~0u, value, 1);
    if (lane == 0) before = 0;
    total = 0;
    for (u32 warp = 0; warp < THREADS / 32; warp++) {
        if (warp == threadIdx.x / 32) before += total;
        total += warps[warp];
    }
    __syncthreads();
    return before;
}

// One chunk's results. The terms of elements past the row's end are 0.
template <class E> struct Scanned {
    typename E::Running terms[E::WIDTH];
    typename E::Values values;
};

// Calls `visit(is_there, at, scanned, the sum of its terms)` for this thread's chunk of each tile of the block.
template <class E, class Visit> __device__ __forceinline__ void each_tile(const E& e, Visit visit) {
    const u64 per_row = chunks_in_row(e), chunks = e.rows * per_row;
    const u64 each = (chunks + e.parts * THREADS - 1) / (e.parts * THREADS) * THREADS;
    for (u64 tile = blockIdx.x * each; tile < min((blockIdx.x + 1) * each, chunks); tile += THREADS) {
        const bool is_there = tile + threadIdx.x < chunks;
        const At at = chunk_at<E>(tile + threadIdx.x, per_row);
        Scanned<E> scanned = {};
        if (is_there) e.compute(at, e.load(at), &scanned);
        typename E::Running sum = 0;
#pragma unroll
        for (int k = 0; k < E::WIDTH; k++) sum += scanned.terms[k];
        visit(is_there, at, scanned, sum);
    }
}

template <class E> __device__ __forceinline__ void total_blocks(const E& e) {
    typename E::Wide own = 0, total;
    each_tile(e, [&](bool, At, const Scanned<E>&, typename E::Running sum) { own += sum; });
    sum_before(own, total);
    if (threadIdx.x == 0) ((typename E::Wide*)e.workspace)[blockIdx.x] = total;
}

// The total of the first `count` blocks.
template <class E> __device__ typename E::Wide total_of_blocks(const E& e, u64 count) {
    typename E::Wide own = 0, total = 0;
    if constexpr (E::IS_SPLIT) {
        for (u64 block = threadIdx.x; block < count; block += THREADS) own += ((const typename E::Wide*)e.workspace)[block];
        sum_before(own, total);
    }
    return total;
}

// Calls `put(at, scanned, the sum of all earlier terms)` for each chunk, and returns the sum up to the block's end.
template <class E, class Put> __device__ __forceinline__ typename E::Wide scan(const E& e, Put put) {
    typename E::Wide earlier = total_of_blocks(e, blockIdx.x);
    each_tile(e, [&](bool is_there, At at, const Scanned<E>& scanned, typename E::Running sum) {
        typename E::Wide total, before = sum_before<typename E::Wide>(sum, total);
        if (is_there) put(at, scanned, earlier + before);
        earlier += total;
    });
    return earlier;
}

template <class E> __device__ __forceinline__ void prefix_sum(const E& e) {
    scan(e, [&](At at, const Scanned<E>& scanned, typename E::Wide before) {
        typename E::Values sums = {};
        typename E::Running within = 0;
#pragma unroll
        for (int k = 0; k < E::WIDTH; k++)
            within += scanned.terms[k], sums.set(k, Cast<typename E::Part>((typename E::Running)before + within));
        e.put(at, sums);
    });
}

// Zeros follow what is kept, so that the whole buffer has values.
template <class E> __device__ __forceinline__ void keep(const E& e) {
    u64 count = scan(e, [&](At, const Scanned<E>& scanned, u64 to) {
#pragma unroll
        for (int k = 0; k < E::WIDTH; k++) {
#pragma unroll
            for (int part = 0; part < E::PARTS; part++)
                if (scanned.terms[k]) e.kept()[to * E::PARTS + part] = scanned.values.get(k * E::PARTS + part);
            to += scanned.terms[k];
        }
    });
    if (E::IS_SPLIT) count = total_of_blocks(e, e.parts);
    const u64 thread = blockIdx.x * THREADS + threadIdx.x;
    for (u64 at = count * E::PARTS + thread; at < e.bound() * E::PARTS; at += e.parts * THREADS) e.kept()[at] = {};
    if (thread == 0) *e.count() = count;
}
