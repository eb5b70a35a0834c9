// Kernels of one thread that keep to a list of pages, which may overlap. `code.rs` has their twins.

__global__ void stir_pages(unsigned* slot, const ulonglong2* pages, unsigned count, unsigned salt) {
    for (unsigned page = 0; page < count; ++page)
        for (auto at = pages[page].x; at < pages[page].y; ++at) slot[at] = slot[at] * 31 + salt;
}

__global__ void sum_pages(const unsigned* slot, const ulonglong2* pages, unsigned count, unsigned* sum) {
    unsigned total = 0;
    for (unsigned page = 0; page < count; ++page)
        for (auto at = pages[page].x; at < pages[page].y; ++at) total += slot[at];
    *sum = total;
}
