// N neighbouring numbers of a row, moved with the widest accesses that their address allows.

template <int BYTES> struct Unit;
template <> struct Unit<1> { typedef u8 Type; };
template <> struct Unit<2> { typedef u16 Type; };
template <> struct Unit<4> { typedef u32 Type; };
template <> struct Unit<8> { typedef u64 Type; };
template <> struct Unit<16> { typedef uint4 Type; };

template <class To, class From> __device__ __forceinline__ To same_bits(From from) {
    To to;
    memcpy(&to, &from, sizeof(To));
    return to;
}

template <class T, int N> struct Pack {
    static constexpr int SIZE = sizeof(T), BYTES = SIZE * N, WORDS = (BYTES + 3) / 4, ALIGN = BYTES < 16 ? BYTES : 16;
    typedef typename Unit<SIZE>::Type Bits;
    typedef typename Unit<ALIGN>::Type Wide;

    // Narrow numbers stay packed until they are used, so that no load is waited for early.
    u32 words[WORDS];

    __device__ __forceinline__ T get(int k) const {
        if constexpr (SIZE == 8) return same_bits<T>(words[2 * k] | (u64)words[2 * k + 1] << 32);
        else return same_bits<T>((Bits)(words[k * SIZE / 4] >> k * SIZE % 4 * 8));
    }

    // That number is still 0.
    __device__ __forceinline__ void set(int k, T value) {
        const Bits bits = same_bits<Bits>(value);
        if constexpr (SIZE == 8) words[2 * k] = bits, words[2 * k + 1] = bits >> 32;
        else words[k * SIZE / 4] |= (u32)bits << k * SIZE % 4 * 8;
    }

    template <int COUNT> static __device__ __forceinline__ void read(const Wide* from, u32* to) {
#pragma unroll
        for (int k = 0; k < COUNT; k++) {
            const Wide it = from[k];
            if constexpr (ALIGN == 16) to[4 * k] = it.x, to[4 * k + 1] = it.y, to[4 * k + 2] = it.z, to[4 * k + 3] = it.w;
            else if constexpr (ALIGN == 8) to[2 * k] = it, to[2 * k + 1] = it >> 32;
            else to[k] = it;
        }
    }

    static __device__ __noinline__ Pack load_each(const T* row, i64 first, i64 len) {
        Pack it = {};
#pragma unroll
        for (int k = 0; k < N; k++)
            if (first + k >= 0 && first + k < len) it.set(k, row[first + k]);
        return it;
    }

    // The numbers from `first` on, of a row of `len`. Those outside it are 0. One alone is always inside.
    static __device__ __forceinline__ Pack load(const T* row, i64 first, i64 len) {
        const u32 skew = (u64)(row + first) % ALIGN;
        const Wide* from = (const Wide*)((const char*)(row + first) - (N == 1 ? 0 : skew));
        Pack it;
        if (N == 1 || (skew == 0 && first >= 0 && first + N <= len)) {
            read<BYTES / ALIGN>(from, it.words);
            return it;
        }
        if constexpr (N > 1 && ALIGN >= 4) {
            // Well inside the row, it takes one aligned unit more and shifts them.
            if (first >= ALIGN / SIZE && first + N + ALIGN / SIZE <= len) {
                constexpr int ALL = WORDS + ALIGN / 4;
                u32 all[ALL];
                read<BYTES / ALIGN + 1>(from, all);
#pragma unroll
                for (int step = ALIGN / 8; step > 0; step /= 2)
#pragma unroll
                    for (int k = 0; k + step < ALL; k++) all[k] = skew & 4 * step ? all[k + step] : all[k];
#pragma unroll
                for (int k = 0; k < WORDS; k++) it.words[k] = SIZE < 4 ? __funnelshift_r(all[k], all[k + 1], skew * 8) : all[k];
                return it;
            }
        }
        if constexpr (N > 1) return load_each(row, first, len);
        return it;
    }

    static __device__ __noinline__ void store_each(Pack it, T* row, i64 first, i64 len) {
#pragma unroll
        for (int k = 0; k < N; k++)
            if (first + k >= 0 && first + k < len) row[first + k] = it.get(k);
    }

    __device__ __forceinline__ void store(T* row, i64 first, i64 len) const {
        if constexpr (N > 1)
            if ((u64)(row + first) % ALIGN != 0 || first < 0 || first + N > len) return store_each(*this, row, first, len);
        Wide* to = (Wide*)(row + first);
#pragma unroll
        for (int k = 0; k < BYTES / ALIGN; k++) {
            if constexpr (ALIGN == 16) to[k] = uint4{words[4 * k], words[4 * k + 1], words[4 * k + 2], words[4 * k + 3]};
            else if constexpr (ALIGN == 8) to[k] = words[2 * k] | (u64)words[2 * k + 1] << 32;
            else to[k] = words[k];
        }
    }
};
