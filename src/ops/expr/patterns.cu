// How threads walk the chunks of an expression, which `cuda.rs` writes as a struct. `layout.rs` picks the
// numbers. Maps and reductions work with any grid and any number of whole warps, so they can be block tasks.

constexpr int THREADS = 256;

// A chunk: WIDTH elements of a row, from the column `first` on. It may reach past either end.
struct At { u64 row; i64 first; };

template <class E> __device__ u64 chunks_in_row(const E& e) { return (e.columns + E::WIDTH - 1) / E::WIDTH; }

template <class E> __device__ __forceinline__ At chunk_at(u64 chunk, u64 per_row) {
    const u64 row = E::HAS_ROWS ? chunk / per_row : 0;
    return {row, (i64)((chunk - row * per_row) * E::WIDTH)};
}

// Does up to DEPTH chunks, `step` apart and below `end`. All are loaded before any is stored, which keeps
// several loads in flight although a result may be one of the inputs.
template <class E, class Where, class Out>
__device__ __forceinline__ void do_chunks(const E& e, u64 first, u64 step, u64 end, Where where, Out* out) {
    At at[E::DEPTH];
    typename E::Loaded in[E::DEPTH];
#pragma unroll
    for (int k = 0; k < E::DEPTH; k++)
        if (first + k * step < end) at[k] = where(first + k * step), in[k] = e.load(at[k]);
#pragma unroll
    for (int k = 0; k < E::DEPTH; k++)
        if (first + k * step < end) e.compute(at[k], in[k], out);
}

// Each row's chunks start as far before it as makes the stores of the first result aligned.
template <class E> __device__ __forceinline__ void map(const E& e) {
    const bool is_skewed = E::WIDTH > 1 && (e.first_address() | e.first_pitch()) % E::ALIGN != 0;
    const u64 per_row = chunks_in_row(e) + is_skewed, chunks = e.rows * per_row, per_block = (u64)blockDim.x * E::DEPTH;
    auto where = [&](u64 chunk) {
        At at = chunk_at<E>(chunk, per_row);
        if (E::WIDTH > 1) at.first -= (e.first_address() + at.row * e.first_pitch()) % E::ALIGN / E::BYTES;
        return at;
    };
#pragma unroll 1
    for (u64 first = blockIdx.x * per_block + threadIdx.x; first < chunks; first += gridDim.x * per_block)
        do_chunks(e, first, blockDim.x, chunks, where, (char*)nullptr);
}
