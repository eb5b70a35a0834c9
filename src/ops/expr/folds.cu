// Reductions. A line is all elements, a row or a column. It is split into `parts`, and each part is dealt out
// to a team of threads in turn. With several parts, a second kernel merges their totals from the workspace.

// A few neighbouring terms are summed in 32 bits, and only those sums in 64.
template <class T, bool IS_NARROW = (sizeof(T) < 4)> struct Group { typedef u64 Type; };
template <class T> struct Group<T, true> { typedef i32 Type; };
template <> struct Group<f16> { typedef f32 Type; };
template <> struct Group<bf16> { typedef f32 Type; };
template <> struct Group<f32> { typedef f32 Type; };
template <> struct Group<f64> { typedef f64 Type; };

template <bool IS_OF_FLOATS> struct Total { typedef u64 Type; };
template <> struct Total<true> { typedef f64 Type; };

template <class T> struct alignas(16) Sum {
    typename Total<IS_FLOAT<T>>::Type total = 0;
    typename Group<T>::Type group = 0;
    __device__ void add(T x, u32) { group += up(x); }
    __device__ void settle() { total += group, group = 0; }
    __device__ void merge(const Sum& other) { total += other.total; }
    __device__ typename Traits<T>::Wide result() const { return total; }
};

template <class T, bool IS_MAX, bool IS_POSITION> struct alignas(16) Extreme {
    typedef decltype(up(T())) Working;
    Working best = IS_MAX ? Traits<T>::lowest() : Traits<T>::highest();
    u32 position = ~0u;
    static __device__ bool beats(Working a, Working b) { return (IS_MAX ? a > b : a < b) || (a != a && (!IS_POSITION || b == b)); }
    // A thread's positions only rise.
    __device__ void add(T x, u32 at) {
        if (beats(up(x), best) || (IS_POSITION && position == ~0u)) best = up(x), position = IS_POSITION ? at : 0;
    }
    __device__ void settle() {}
    __device__ void merge(const Extreme& other) {
        if (beats(other.best, best) || (IS_POSITION && !beats(best, other.best) && other.position < position)) *this = other;
    }
    __device__ auto result() const {
        if constexpr (IS_POSITION) return position;
        else return best;
    }
};

static_assert(sizeof(Sum<f64>) == 16 && sizeof(Extreme<f64, true, true>) == 16, "`layout.rs` sizes the workspace");

// Lane 0 gets the totals of its warp.
template <class Totals> __device__ __forceinline__ Totals merge_warp(Totals totals) {
    struct Words { u32 all[sizeof(Totals) / 4]; };
#pragma unroll
    for (int step = 16; step > 0; step /= 2) {
        Words words = same_bits<Words>(totals);
#pragma unroll
        for (int k = 0; k < sizeof(Totals) / 4; k++) words.all[k] = __shfl_down_sync(~0u, words.all[k], step);
        totals.merge(same_bits<Totals>(words));
    }
    return totals;
}

// Gives each task to a team of 1, 32 or THREADS threads, and delivers the merged `share(task, member)`. A block
// of any size plays a team of THREADS, in the same order.
template <int TEAM, class Totals, class Share, class Deliver>
__device__ __forceinline__ void in_teams(u64 tasks, Share share, Deliver deliver) {
    if constexpr (TEAM < THREADS) {
        const u64 thread = (u64)blockIdx.x * blockDim.x + threadIdx.x;
        for (u64 task = thread / TEAM; task < tasks; task += (u64)gridDim.x * blockDim.x / TEAM) {
            const Totals own = share(task, threadIdx.x % TEAM), totals = TEAM == 1 ? own : merge_warp(own);
            if (threadIdx.x % TEAM == 0) deliver(task, totals);
        }
    } else {
        __shared__ uint4 room[THREADS / 32 * sizeof(Totals) / 16];
        Totals* warps = (Totals*)room;
        for (u64 task = blockIdx.x; task < tasks; task += gridDim.x) {
            for (u32 member = threadIdx.x; member < THREADS; member += blockDim.x) {
                const Totals totals = merge_warp(share(task, member));
                if (member % 32 == 0) warps[member / 32] = totals;
            }
            __syncthreads();
            if (threadIdx.x == 0) {
                Totals totals = warps[0];
                for (int warp = 1; warp < THREADS / 32; warp++) totals.merge(warps[warp]);
                deliver(task, totals);
            }
            __syncthreads();
        }
    }
}

template <class E> __device__ __forceinline__ void deliver_part(const E& e, u64 part, u64 line, const typename E::Totals& totals) {
    if constexpr (E::IS_SPLIT) ((typename E::Totals*)e.workspace)[part * e.lines() + line] = totals;
    else e.finish(line, totals);
}

template <int TEAM, bool IS_PER_ROW, class E> __device__ __forceinline__ void fold_lines(const E& e) {
    const u64 per_row = chunks_in_row(e), chunks = IS_PER_ROW ? per_row : e.rows * per_row;
    auto share = [&](u64 task, u32 member) {
        auto where = [&](u64 chunk) { return IS_PER_ROW ? At{task / e.parts, (i64)(chunk * E::WIDTH)} : chunk_at<E>(chunk, per_row); };
        typename E::Totals totals;
#pragma unroll 1
        for (u64 first = task % e.parts * TEAM * E::DEPTH + member; first < chunks; first += e.parts * TEAM * E::DEPTH) {
            do_chunks(e, first, TEAM, chunks, where, &totals);
            totals.settle();
        }
        return totals;
    };
    auto deliver = [&](u64 task, const typename E::Totals& totals) { deliver_part(e, task % e.parts, task / e.parts, totals); };
    in_teams<TEAM, typename E::Totals>(e.lines() * e.parts, share, deliver);
}

// A thread takes one chunk of every few rows, so neighbouring threads read neighbouring memory.
template <class E> __device__ __forceinline__ void fold_columns(const E& e) {
    const u64 per_row = chunks_in_row(e);
    for (u64 task = (u64)blockIdx.x * blockDim.x + threadIdx.x; task < per_row * e.parts; task += (u64)gridDim.x * blockDim.x) {
        const u64 part = task / per_row, column = task % per_row * E::WIDTH;
        typename E::Totals totals[E::WIDTH];
#pragma unroll 1
        for (u64 first = part; first < e.rows; first += e.parts * E::DEPTH) {
            do_chunks(e, first, e.parts, e.rows, [&](u64 row) { return At{row, (i64)column}; }, totals);
#pragma unroll
            for (int k = 0; k < E::WIDTH; k++) totals[k].settle();
        }
#pragma unroll
        for (int k = 0; k < E::WIDTH; k++)
            if (column + k < e.columns) deliver_part(e, part, column + k, totals[k]);
    }
}

template <int TEAM, class E> __device__ __forceinline__ void merge_parts(const E& e) {
    typedef typename E::Totals Totals;
    auto share = [&](u64 line, u32 member) {
        Totals totals;
#pragma unroll 8
        for (u64 part = member; part < e.parts; part += TEAM) totals.merge(((const Totals*)e.workspace)[part * e.lines() + line]);
        return totals;
    };
    in_teams<TEAM, Totals>(e.lines(), share, [&](u64 line, const Totals& totals) { e.finish(line, totals); });
}
