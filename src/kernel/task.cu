// Calls a block task, whose parameter types only the compiler knows. `stitch.rs` puts this file first.

// The task's name is looked up inside the struct, so the struct's names are prefixed to avoid shadowing it.
#define OVERLANE_TASK(Name, ...)                                                                     \
    struct Name {                                                                                    \
        typedef decltype(&__VA_ARGS__) OverlaneSignature;                                            \
        template <class... OverlaneTypes>                                                            \
        static __device__ __forceinline__ void overlane_run(OverlaneTypes... overlane_arguments) {   \
            __VA_ARGS__(overlane_arguments...);                                                      \
        }                                                                                            \
    };

template <class T> __device__ T overlane_plain_load(const T* from) { return *from; }

namespace overlane {

typedef unsigned long long u64;

template <class T> struct ByValue { typedef T Type; };
template <class T> struct ByValue<const T&> { typedef T Type; };

template <class Task, class... Arguments>
__global__ void alone(Arguments... arguments) {
    Task::overlane_run(arguments...);
}

template <class Task, class Signature = typename Task::OverlaneSignature> struct Alone;
template <class Task, class Result, class... Parameters> struct Alone<Task, Result (*)(Parameters...)> {
    static constexpr auto kernel = &alone<Task, typename ByValue<Parameters>::Type...>;
};

// Decodes an argument from the task list, where it takes a whole number of 8-byte words.
template <class T> struct Argument {
    static constexpr int WORDS = (sizeof(T) + 7) / 8;
    static __device__ __forceinline__ T from(const u64* words) {
        union Both { T value; u64 words[WORDS]; __device__ Both() {} } both;
#pragma unroll
        for (int k = 0; k < WORDS; k++) both.words[k] = words[k];
        return both.value;
    }
};

template <class T> struct Argument<T*> {
    static constexpr int WORDS = 1;
    static __device__ __forceinline__ T* from(const u64* words) {
        T* pointer = (T*)*words;
        __builtin_assume(__isGlobal((const void*)pointer));
        return pointer;
    }
};

// Reads the arguments one after another, and then runs the task.
template <class Task, class Signature = typename Task::OverlaneSignature> struct Unpack;
template <class Task, class Result> struct Unpack<Task, Result (*)()> {
    template <class... Read> static __device__ __forceinline__ void run(const u64*, Read... read) {
        Task::overlane_run(read...);
    }
};
template <class Task, class Result, class Next, class... Rest> struct Unpack<Task, Result (*)(Next, Rest...)> {
    template <class... Read> static __device__ __forceinline__ void run(const u64* words, Read... read) {
        typedef Argument<typename ByValue<Next>::Type> Reader;
        Unpack<Task, Result (*)(Rest...)>::run(words + Reader::WORDS, read..., Reader::from(words));
    }
};

}
