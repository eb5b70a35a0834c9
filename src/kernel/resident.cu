// The resident kernel: each block walks its own list of tasks, and waits on the others' flags.
// `program/resident` writes the lists and the launch.
//
// WHY A TASK SEES WHAT ITS PREDECESSORS WROTE, in the terms of the PTX memory consistency model.
// Let any thread of block A write X in task a, and any thread of block B read X in a later task b.
//  1. The barrier after a synchronises A's threads, so the write precedes, in causality order,
//     whatever A's publisher does next.
//  2. If any block waits for a, the publisher stores A's flag with `st.release.gpu`. That store and
//     its later strong stores to the flag are release patterns.
//  3. A thread of B reads that count or a later one with `ld.acquire.gpu`. Both are strong and at
//     the scope of the GPU, so they are morally strong, and the release synchronises with the acquire.
//  4. The barrier before b synchronises that thread with the rest of B.
// Causality order is transitive, so the write precedes the read, on whichever multiprocessors they
// are. The same chain orders a's reads before b's writes, which makes reuse of the arena safe, and it
// extends through the waits that the planner left out as implied. Within one block, step 1 is enough.
// Non-coherent loads are outside the model, so `stitch.rs` keeps the compiler from making any.
//
// WHY THE KERNEL ENDS. It starts with a roll call, and only blocks that have answered take part, so
// all participants are resident on the GPU. Usually that is every block, and each walks its own
// list. If other kernels keep some blocks from being scheduled, the rest share all the lists.
// Either way a block takes its tasks in the order of the plan's steps, and the checker proves that
// each wait is for an earlier step: the earliest task that is left can always run. If anything else
// goes wrong, `wait_for` times out.
//
// Each instruction between one task and the next is paid at every step of the critical path, at about
// 3 ns. So all rare cases share one branch.

namespace overlane {

typedef unsigned int u32;

// Each list has a cache line. Its first word is the flag: the high half is the number of the run, so
// that nothing needs clearing, and the low half counts the list's tasks that have ended.
constexpr u32 FLAG_WORDS = 16;
// Two more words describe the block with the list's number: when it last waited, and the last run that it finished.
constexpr u32 WAITED_AT = 1, LEFT_RUN = 2;
// All blocks share the line after the lists'. Its flag is 1 once the run may start, or STOPPED. These words follow.
constexpr u32 ASKED_AT = 1, ROLL = 2;
// An idle chip starts all blocks within a few microseconds.
constexpr u64 SHORTEST_ROLL_CALL_NANOSECONDS = 30000;
// `CANCELLED` in `command.rs`.
constexpr u64 CANCELLED = 1;
// In a flag: the block has stopped early. In the status: the kernel stopped because the host asked.
constexpr u32 STOPPED = ~0u;
// Between tasks, about twice a millisecond, a block "looks": it checks whether it should stop.
constexpr u32 CYCLES_BETWEEN_LOOKS = 1 << 20;
// Reads of the host's memory queue up, at half a microsecond each, so one block reads for all.
constexpr u64 NANOSECONDS_BETWEEN_ASKING = 500000;
constexpr u32 POLLS_BETWEEN_LOOKS = 1024;

// When blocks check for cancellation: never, periodically, or also before the first task.
enum Looks : u64 { NEVER, NOW_AND_THEN, FIRST_TOO };

template <int INPUTS> struct Launch {
    // A line for each list, and then the common line.
    u64* flags;
    // Where each block's list starts and the last one ends, and then the lists.
    const u64* words;
    // For each word, the index of the element of `inputs` that is added to it. `inputs[0]` is 0.
    const unsigned short* sources;
    // For each task, in the order of the steps, where it is in the lists: see `Place`.
    const u64* order;
    u64 tasks;
    // How long all tasks would take on one block.
    u64 work_nanoseconds;
    // Pinned. The first error of the run, and a word that the host sets to cancel it.
    volatile u64* status;
    u64 tag;
    Looks looks;
    // Pinned, or null. A start and an end timestamp for each task.
    volatile u64* stamps;
    u64 stall_nanoseconds;
    // The part of dynamic shared memory that holds a stretch of the list, in words. The `Roster` follows.
    u64 window_start, window_length;
    u64 inputs[INPUTS];
};

// The first word of a task. Its waits follow, each a block and a count, and then its arguments.
struct Header {
    u64 bits;
    __device__ u32 function() const { return bits & 0xffff; }
    __device__ u32 waits() const { return bits >> 16 & 0x7fff; }
    __device__ bool is_waited_for() const { return bits >> 31 & 1; }
    __device__ u32 words() const { return bits >> 32 & 0x3fff; }
    __device__ u32 task() const { return bits >> 46; }
};

// Where a task is: its list, its first word, and how many tasks precede it in that list.
struct Place {
    u64 bits;
    __device__ u32 first_word() const { return (u32)bits; }
    __device__ u32 tasks_before() const { return bits >> 32 & 0x7ffff; }
    __device__ u32 list() const { return bits >> 51; }
};

// The outcome of the roll call. The block takes part if its number is below `blocks`.
struct Roster {
    u32 run, blocks, number;
};

template <class Launch> __device__ __forceinline__ Roster* roster_of(const Launch& launch) {
    extern __shared__ __align__(1024) u64 shared[];
    return (Roster*)(shared + launch.window_start + launch.window_length);
}

__device__ __forceinline__ u64 now() {
    u64 nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

__device__ __forceinline__ u64 load_relaxed(const u64* flag) {
    u64 value;
    asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
    return value;
}

__device__ __forceinline__ u64 load_acquire(const u64* flag) {
    u64 value;
    asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
    return value;
}

__device__ __forceinline__ void publish(u64* flag, u32 run, u32 count, bool releases) {
    u64 value = (u64)run << 32 | count;
    if (releases) asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
    else asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
}

__device__ __forceinline__ void store_relaxed(u64* word, u64 value) {
    asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

// Finds which blocks are running. One thread of each block calls this. It waits for missing blocks
// about as long as the tasks would take without them, and then closes the roll.
//
// The roll is one word. From the top: 28 bits count the runs, 12 the blocks that have come, and 12 for
// odd runs and 12 for even ones say how many had come when the roll was closed, or are 0. Block 0 adds
// more than 1, so that the last block to come carries into the count of runs.
template <class Launch> __device__ __forceinline__ Roster roll_call(const Launch& launch) {
    u64* const roll = launch.flags + gridDim.x * FLAG_WORDS + ROLL;
    auto present = [](u64 value) {
        const u32 count = value >> 24 & 0xfff;
        return count > 2048 ? count - (4096 - gridDim.x) : count;
    };
    const u64 step = (u64)(blockIdx.x == 0 ? 4096 - (gridDim.x - 1) : 1) << 24;
    const u64 before = atomicAdd(roll, step), start = now();
    const u32 runs = before >> 36, shift = runs % 2 * 12, rank = present(before);
    if (rank == 0) atomicAnd(roll, ~(0xfffull << (12 - shift)));
    for (u64 seen = before + step;;) {
        if (const u32 closed_at = seen >> shift & 0xfff) return {runs + 1, closed_at, rank};
        if (seen >> 36 != runs) return {runs + 1, gridDim.x, blockIdx.x};
        const u64 waited = now() - start;
        if (waited > SHORTEST_ROLL_CALL_NANOSECONDS && waited * present(seen) > launch.work_nanoseconds)
            atomicCAS(roll, seen, seen | (u64)present(seen) << shift);
        seen = load_relaxed(roll);
    }
}

// The next task, from `next` on, of the lists that this block has taken over, or 0. The whole warp must call this.
template <class Launch> __device__ __forceinline__ Place next_shared_task(const Launch& launch, u32& next) {
    const Roster roster = *roster_of(launch);
#pragma unroll 1
    for (; __any_sync(~0u, next < launch.tasks); next += 32) {
        const u32 at = next + threadIdx.x % 32;
        const Place place = {at < launch.tasks ? launch.order[at] : 0};
        const u32 own = __ballot_sync(~0u, place.bits != 0 && place.list() % roster.blocks == roster.number);
        if (own == 0) continue;
        next += __ffs(own);
        return {__shfl_sync(~0u, place.bits, __ffs(own) - 1)};
    }
    return {0};
}

__device__ __forceinline__ void report(volatile u64* status, u64 tag, u32 code) {
    if (*status == 0) *status = tag << 32 | code;
    __threadfence_system();
}

// Whether the run has been cancelled, or another of its ops has failed.
template <class Launch> __device__ __forceinline__ bool ask_the_host(const Launch& launch) {
    if ((launch.status[0] | (launch.status[1] & CANCELLED)) == 0) return false;
    report(launch.status, launch.tag, STOPPED);
    return true;
}

template <class Launch> __device__ __forceinline__ bool must_stop(const Launch& launch, u32 run) {
    u64* common = launch.flags + gridDim.x * FLAG_WORDS;
    const u64 state = load_relaxed(common), asked = load_relaxed(common + ASKED_AT), time = now();
    if (state == ((u64)run << 32 | STOPPED)) return true;
    if (time - asked < NANOSECONDS_BETWEEN_ASKING || atomicCAS(common + ASKED_AT, asked, time) != asked) return false;
    if (!ask_the_host(launch)) return false;
    publish(common, run, STOPPED, false);
    return true;
}

// A sum of flags. Whenever any block ends a task, the sum changes in one thread of the warp.
__device__ __forceinline__ u64 progress(const u64* flags) {
    u64 sum = 0;
#pragma unroll 1
    for (u32 block = threadIdx.x % 32; block < gridDim.x; block += 32) sum += load_relaxed(flags + block * FLAG_WORDS);
    return sum;
}

// True if a block that this thread checks is running a task: it has not been seen waiting since
// `since`, and has not finished the run.
template <class Launch> __device__ __forceinline__ bool is_any_at_work(const Launch& launch, u64 since) {
    const Roster roster = *roster_of(launch);
    bool is_at_work = false;
    // Every thread makes the same turns and takes no branch, for the reason given at `wait_for`.
#pragma unroll 1
    for (u32 first = 0; first < roster.blocks; first += 32) {
        const u64* line = launch.flags + min(first + threadIdx.x % 32, roster.blocks - 1) * FLAG_WORDS;
        is_at_work |= (load_relaxed(line + WAITED_AT) < since) & (load_relaxed(line + LEFT_RUN) != roster.run);
    }
    return is_at_work;
}

// Spins until a list's flag reaches a count. The whole warp must call this; a thread with nothing
// to wait for passes 0. Returns the count that this thread saw, or STOPPED if no task ran for a
// whole stall limit.
//
// The branches here and in the caller depend on warp votes, and even a block of one warp uses full
// barriers. The compiler then knows that a warp enters a task converged, and leaves out checks that
// slow the task's shuffles by a sixth.
template <class Launch> __device__ __forceinline__ u32 wait_for(const Launch& launch, u32 run, u64 wait, u32 task) {
    const u64* flag = launch.flags + (u32)(wait >> 32) * FLAG_WORDS;
    u64 deadline = 0, seen = 0, value = (u64)run << 32;
    bool is_waiting = (u32)wait != 0;
    for (u32 polls = 1;; polls++) {
        if (is_waiting) value = load_acquire(flag);
        is_waiting = (u32)(value >> 32) != run || (u32)value < (u32)wait;
        if (!__any_sync(~0u, is_waiting)) return value;
        if (polls % POLLS_BETWEEN_LOOKS != 0) continue;
        store_relaxed(launch.flags + roster_of(launch)->number * FLAG_WORDS + WAITED_AT, now());
        if (__any_sync(~0u, now() < deadline)) continue;
        u64 latest = progress(launch.flags);
        const bool is_at_work = is_any_at_work(launch, deadline - launch.stall_nanoseconds / 2);
        if (__all_sync(~0u, deadline != 0 && latest == seen && !is_at_work)) {
            report(launch.status, launch.tag, task + 1);
            return STOPPED;
        }
        seen = latest;
        deadline = now() + launch.stall_nanoseconds;
    }
}

// Copies a stretch of the list to the window, with this run's inputs added. A thread's loads are all
// in flight at once.
template <int THREADS, class Launch>
__device__ __forceinline__ void fetch(const Launch& launch, u64* window, u32 from, u32 to) {
    constexpr int EACH = THREADS < 64 ? 8 : THREADS < 512 ? 512 / THREADS : 1;
#pragma unroll 1
    for (u32 first = from; first < to; first += EACH * THREADS) {
        u64 words[EACH];
        u32 sources[EACH];
#pragma unroll
        for (int k = 0; k < EACH; k++) {
            const u32 at = min(first + k * THREADS + threadIdx.x, to - 1);
            words[k] = launch.words[at];
            sources[k] = launch.sources[at];
        }
#pragma unroll
        for (int k = 0; k < EACH; k++) {
            const u32 at = first + k * THREADS + threadIdx.x;
            if (at < to) window[at - from] = words[k] + launch.inputs[sources[k]];
        }
    }
}

template <class Task, class... Rest> __device__ __forceinline__ void call(u32 function, const u64* arguments) {
    if constexpr (sizeof...(Rest) > 0) {
        if (function != 0) return call<Rest...>(function - 1, arguments);
    }
    Unpack<Task>::run(arguments);
}

template <int THREADS, int INPUTS, class... Tasks>
__global__ void __launch_bounds__(THREADS) resident(const __grid_constant__ Launch<INPUTS> launch) {
    // No task aligns its dynamic shared memory more strictly, so a task's starts no later and ends before the window.
    extern __shared__ __align__(1024) u64 shared[];
    u64* const window = shared + launch.window_start;
    u64* flag = launch.flags + blockIdx.x * FLAG_WORDS;
    // The first threads poll, so the last publishes meanwhile.
    const bool is_publisher = threadIdx.x == THREADS - 1;
    u32 at = launch.words[blockIdx.x], end = launch.words[blockIdx.x + 1];
    if (is_publisher) *roster_of(launch) = roll_call(launch);
    __syncthreads();
    const Roster roster = *roster_of(launch);
    if (__any_sync(~0u, roster.number >= roster.blocks)) return;
    const u32 run = roster.run;
    // With blocks missing, this block takes one task at a time from `order`.
    u32 next = launch.tasks;
    if (__any_sync(~0u, roster.blocks < gridDim.x)) at = end = next = 0;
    u32 ended = 0, looked = clock64();
    // For this many cycles after a look, a task's end takes the fast path: no look and no timestamp.
    const u32 quiet_cycles = launch.stamps ? 0 : CYCLES_BETWEEN_LOOKS;
    if (is_publisher && roster.number == 0) {
        const bool is_too_late = launch.looks == FIRST_TOO && ask_the_host(launch);
        publish(launch.flags + gridDim.x * FLAG_WORDS, run, is_too_late ? STOPPED : 1, false);
    }
    const u64 go_ahead = is_publisher ? (u64)gridDim.x << 32 | 1 : 0;
    // Only equality with STOPPED matters, but a running maximum takes fewer instructions than a bool.
    u32 max_seen = launch.looks == FIRST_TOO ? wait_for(launch, run, go_ahead, 0) : 0;

    while (true) {
        // All threads are done with the window. It must come before the branch: only then does the
        // compiler know that the warp is converged, as `wait_for` explains.
        __syncthreads();
        if (at >= end) {
            const Place place = next_shared_task(launch, next);
            if (__any_sync(~0u, place.bits == 0)) break;
            flag = launch.flags + place.list() * FLAG_WORDS;
            ended = place.tasks_before();
            at = place.first_word();
            end = at + Header{launch.words[at]}.words();
        }
        const u32 length = min(end - at, (u32)launch.window_length);
        fetch<THREADS>(launch, window, at, at + length);
        __syncthreads();
        const u64* record = window;
        Header header = {*record};
        u32 left = length - header.words();
        while (true) {
            auto wait = [&](u32 number) {
                const u64 mine = number < header.waits() ? record[1 + number] : 0;
                max_seen = max(max_seen, wait_for(launch, run, mine, header.task()));
            };
#pragma unroll 1
            for (u32 first = THREADS; first < header.waits(); first += THREADS)
                if (__all_sync(~0u, max_seen != STOPPED)) wait(first + threadIdx.x);
            wait(threadIdx.x);
            if (__any_sync(~0u, __syncthreads_or(max_seen == STOPPED))) {
                const Roster own = *roster_of(launch);
                for (u32 list = own.number; is_publisher && list < gridDim.x; list += own.blocks)
                    publish(launch.flags + list * FLAG_WORDS, run, STOPPED, false);
                // Or the blocks that still wait would take this one to be in a long task, and never time out.
                if (is_publisher) store_relaxed(launch.flags + own.number * FLAG_WORDS + LEFT_RUN, run);
                return;
            }

            const u64 start = quiet_cycles == 0 ? now() : 0;
            call<Tasks...>(header.function(), record + 1 + header.waits());
            __syncthreads();
            at += header.words();
            ended++;
            if (__builtin_expect((u32)clock64() - looked < quiet_cycles, true)) {
                if (is_publisher) publish(flag, run, ended, header.is_waited_for());
            } else {
                const u64 finish = now();
                if ((u32)clock64() - looked >= CYCLES_BETWEEN_LOOKS) {
                    looked = clock64();
                    // After the last task there is nothing left to skip, unless another block waits.
                    const bool has_more = at < end || next < launch.tasks;
                    const bool matters = launch.looks != NEVER && (has_more || header.is_waited_for());
                    if (is_publisher && matters && must_stop(launch, run)) max_seen = ended = STOPPED;
                }
                if (is_publisher) publish(flag, run, ended, header.is_waited_for());
                if (is_publisher && launch.stamps) {
                    launch.stamps[2 * header.task()] = start;
                    launch.stamps[2 * header.task() + 1] = finish;
                }
            }
            __syncwarp();
            if (left == 0) break;
            record += header.words();
            header = {*record};
            if (header.words() > left) break;
            left -= header.words();
        }
    }
    if (is_publisher) store_relaxed(launch.flags + roster_of(launch)->number * FLAG_WORDS + LEFT_RUN, run);
}

}
