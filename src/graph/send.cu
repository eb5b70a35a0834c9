// Appends `bytes` bytes to a channel's buffer, which is pinned: see `channel.rs`. The host has made
// sure that there is room. After a failure the values mean nothing, so they are not sent.
typedef unsigned long long u64;

__global__ void send(unsigned char* buffer, u64 header, const unsigned char* from, u64 bytes) {
    volatile u64* words = (u64*)buffer;
    __shared__ u64 held, has_failed;
    if (threadIdx.x == 0) {
        const u64 count = words[0], failure = words[1];
        held = count;
        has_failed = failure != 0 && *(volatile u64*)failure != 0;
    }
    __syncthreads();
    if (has_failed) return;
    for (u64 at = threadIdx.x; at < bytes; at += blockDim.x) buffer[header + held + at] = from[at];
    __threadfence_system();
    __syncthreads();
    if (threadIdx.x == 0) words[0] = held + bytes;
}
