// Makes cuSOLVER's factorisations treat NaN and infinity as LAPACK's do. Compiled after `number.cu`.

#define THREADS 256

// The start of an op's workspace.
struct Status {
    // As in LAPACK: the first pivot that has failed, counted from 1, or 0.
    u32 info;
    // For LU: whether the matrix or cuSOLVER's factors have a NaN or an infinity, and how many
    // columns `refactor_lu` has begun and ended.
    u32 is_not_finite, begun, ended;
};

// ---- Cholesky. For a row-major matrix cuSOLVER lets a NaN pivot pass, and for a column-major one it
// turns a pivot of +infinity into NaN. Both kernels have a thread for each pivot.

template <class T> struct Lower {
    T* first;
    u64 row_step, column_step;
    __device__ T& operator()(u64 row, u64 column) const { return first[row * row_step + column * column_step]; }
    // What dividing by an infinite pivot does: NaN from a NaN or an infinity, and otherwise 0.
    __device__ void clear_below(u64 pivot, u64 n) const {
        for (u64 row = pivot + 1; row < n; row++) (*this)(row, pivot) *= 0;
    }
};

// Replaces each +infinity on the diagonal with a number so large that it has the same effect on the
// other columns.
template <class T> __global__ void before_cholesky(T* first, u64 row_step, u64 column_step, u64 n, Status* status, bool* was_infinite) {
    Lower<T> a{first, row_step, column_step};
    u64 pivot = (u64)blockIdx.x * THREADS + threadIdx.x;
    if (pivot == 0) status->info = 0;
    if (pivot >= n) return;
    bool is_infinite = a(pivot, pivot) == (T)Float::highest();
    was_infinite[pivot] = is_infinite;
    if (!is_infinite) return;
    a(pivot, pivot) = (T)(sizeof(T) == 4 ? 4e37 : 1e307);
    a.clear_below(pivot, n);
}

// Lowers `info` to the first pivot that is NaN, and puts the infinities back.
template <class T> __global__ void after_cholesky(T* first, u64 row_step, u64 column_step, u64 n, Status* status, const bool* was_infinite) {
    Lower<T> a{first, row_step, column_step};
    u64 pivot = (u64)blockIdx.x * THREADS + threadIdx.x;
    if (pivot >= n) return;
    if (isnan(a(pivot, pivot))) {
        if (atomicCAS(&status->info, 0u, (u32)pivot + 1) != 0) atomicMin(&status->info, (u32)pivot + 1);
    } else if (was_infinite[pivot]) {
        a(pivot, pivot) = (T)Float::highest();
        a.clear_below(pivot, n);
    }
}

// ---- LU. cuSOLVER replaces each NaN that it meets with 0, so it returns finite factors of some other
// matrix. The matrix is therefore saved first, and factored again here if anything is not finite.
// `a` is column-major, and `saved` is too, with a pitch of n.

template <class T> __global__ void clear_status(Status* status) {
    if (threadIdx.x == 0) *status = Status{};
}

#define LU T *a, u64 pitch, u64 n, Status *status, T *saved, i64 *pivots
#define EACH_COLUMN for (u64 column = blockIdx.x; column < n; column += gridDim.x)
#define EACH_ROW_FROM(first) for (u64 row = (first) + threadIdx.x; row < n; row += THREADS)

template <class T> __global__ void before_lu(LU) {
    bool is_finite = true;
    EACH_COLUMN EACH_ROW_FROM(0) {
        T value = a[column * pitch + row];
        saved[column * n + row] = value;
        is_finite &= isfinite(value);
    }
    if (!is_finite) status->is_not_finite = 1;
}

// A finite matrix can overflow on the way.
template <class T> __global__ void after_lu(LU) {
    bool is_finite = true;
    EACH_COLUMN EACH_ROW_FROM(0) is_finite &= isfinite(a[column * pitch + row]);
    if (!is_finite) status->is_not_finite = 1;
}

template <class T> __device__ void exchange(T& a, T& b) {
    T kept = a;
    a = b;
    b = kept;
}

// Blocks take columns in order, so the block that owns `column` is running. Only a fault can make
// the wait reach 2^37 cycles, which is about a minute.
__device__ inline void wait_for_column(volatile Status* status, u64 column) {
    for (i64 start = clock64(); status->ended <= column;)
        if (clock64() - start > 1ll << 37) __trap();
    __threadfence();
}

// The first row from `diagonal` on with the greatest magnitude, for thread 0. As in BLAS's `idamax`,
// a NaN wins only if it comes first.
template <class T> __device__ u64 pivot_row(const T* column, u64 diagonal, u64 n) {
    __shared__ u64 candidates[THREADS];
    u64 best = diagonal;
    EACH_ROW_FROM(diagonal) if (fabs(column[row]) > fabs(column[best])) best = row;
    candidates[threadIdx.x] = best;
    __syncthreads();
    if (threadIdx.x != 0) return best;
    for (u64 row : candidates) {
        T size = fabs(column[row]), best_size = fabs(column[best]);
        if (size > best_size || (size == best_size && row < best)) best = row;
    }
    return best;
}

// Left-looking LU of `saved`, a column for each block at a time. Other blocks read a column once it has
// ended, so later row exchanges are left to `deliver_lu`.
template <class T> __global__ void refactor_lu(LU) {
    if (!status->is_not_finite) return;
    volatile Status* progress = status;
    __shared__ u64 column;
    __shared__ T on_top;
    while (true) {
        if (threadIdx.x == 0) column = atomicAdd(&status->begun, 1u);
        __syncthreads();
        if (column >= n) return;
        T* own = saved + column * n;
        for (u64 step = 0; step < column; step++) {
            if (threadIdx.x == 0) {
                wait_for_column(progress, step);
                exchange(own[step], own[((volatile i64*)pivots)[step] - 1]);
                on_top = own[step];
            }
            __syncthreads();
            const volatile T* multipliers = saved + step * n;
            EACH_ROW_FROM(step + 1) own[row] -= multipliers[row] * on_top;
            __syncthreads();
        }
        u64 best = pivot_row(own, column, n);
        if (threadIdx.x == 0) {
            exchange(own[column], own[best]);
            on_top = own[column];
            pivots[column] = best + 1;
            if (column == 0) progress->info = 0;
            if (on_top == 0 && progress->info == 0) progress->info = column + 1;
        }
        __syncthreads();
        if (on_top != 0) EACH_ROW_FROM(column + 1) own[row] /= on_top;
        __threadfence();
        __syncthreads();
        if (threadIdx.x == 0) progress->ended = column + 1;
    }
}

// Replaces cuSOLVER's factors with those of `refactor_lu`.
template <class T> __global__ void deliver_lu(LU) {
    if (!status->is_not_finite) return;
    EACH_COLUMN {
        T* own = saved + column * n;
        if (threadIdx.x == 0)
            for (u64 step = column + 1; step < n; step++) exchange(own[step], own[pivots[step] - 1]);
        __syncthreads();
        EACH_ROW_FROM(0) a[column * pitch + row] = own[row];
    }
}
