/* Scattered copies at the speed of one large memcpy. Built and called by native.py.
 *
 * A large memcpy writes past the cache, and so never reads the lines that it overwrites. libc cannot know that many
 * small copies add up to a large one, and moves half as much memory again.
 */
#include <stdint.h>
#include <string.h>

#ifdef __AVX__
#include <immintrin.h>

enum { LINE = 64, AHEAD = 1024 };

/* `next` is the source that follows: the hardware prefetcher cannot guess the jump. */
static inline void copy(char *to, const char *from, int64_t size, const char *next) {
    int64_t at = -(uintptr_t)to % LINE;
    if (at > size) at = size;
    if (at) memcpy(to, from, at);
    for (; at + LINE <= size; at += LINE) {
        __builtin_prefetch(at + AHEAD < size ? from + at + AHEAD : next + (size < AHEAD ? at : at + AHEAD - size));
        __m256i low = _mm256_loadu_si256((const __m256i *)(from + at));
        __m256i high = _mm256_loadu_si256((const __m256i *)(from + at + 32));
        _mm256_stream_si256((__m256i *)(to + at), low);
        _mm256_stream_si256((__m256i *)(to + at + 32), high);
    }
    if (at < size) memcpy(to + at, from + at, size - at);
}

/* Streamed stores are weakly ordered: without this a report could overtake them. */
static inline void settle(void) { _mm_sfence(); }
#else
static inline void copy(char *to, const char *from, int64_t size, const char *next) { memcpy(to, from, size); }
static inline void settle(void) {}
#endif

/* Fragment f of page p goes from sources[p] + f * source_stride to targets[p] + f * target_stride. */
void copy_pages(char *const *targets, const char *const *sources, int64_t pages, int64_t target_stride,
                int64_t source_stride, int64_t fragments, int64_t fragment_bytes) {
    for (int64_t p = 0; p < pages; p++) {
        for (int64_t f = 0; f < fragments; f++) {
            const char *from = sources[p] + f * source_stride;
            const char *next = f + 1 < fragments ? from + source_stride : sources[p + 1 < pages ? p + 1 : p];
            copy(targets[p] + f * target_stride, from, fragment_bytes, next);
        }
    }
    settle();
}
