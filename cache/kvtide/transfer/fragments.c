/* Scattered copies at the speed of one large memcpy. Built and called by native.py.
 *
 * A large memcpy writes past the cache, and so never reads the lines that it overwrites. libc cannot know that many
 * small copies add up to a large one, so a loop over memcpy moves half as many bytes again.
 */
#include <stdint.h>
#include <string.h>

enum { LINE_BYTES = 64, FRAGMENTS_AHEAD = 4 };

#ifdef __AVX__
#include <immintrin.h>

static inline void copy(char *to, const char *from, int64_t size) {
    int64_t at = -(uintptr_t)to % LINE_BYTES; /* only whole lines can be streamed */
    if (at > size) at = size;
    if (at) memcpy(to, from, at);
    for (; at + LINE_BYTES <= size; at += LINE_BYTES) {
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
static inline void copy(char *to, const char *from, int64_t size) { memcpy(to, from, size); }
static inline void settle(void) {}
#endif

/* Fragment f of page p goes from sources[p] + f * source_stride to targets[p] + f * target_stride. */
void copy_pages(char *const *targets, const char *const *sources, int64_t pages, int64_t target_stride,
                int64_t source_stride, int64_t fragments, int64_t fragment_bytes) {
    int64_t ahead_p = FRAGMENTS_AHEAD / fragments, ahead_f = FRAGMENTS_AHEAD % fragments;
    for (int64_t p = 0; p < pages; p++) {
        for (int64_t f = 0; f < fragments; f++) {
            /* The hardware cannot guess a jump, and each costs a walk of the page tables: start that early. */
            if (ahead_p < pages) {
                const char *ahead = sources[ahead_p] + ahead_f * source_stride;
                __builtin_prefetch(ahead);
                __builtin_prefetch(ahead + fragment_bytes - 1);
                __builtin_prefetch(targets[ahead_p] + ahead_f * target_stride);
                if (++ahead_f == fragments) ahead_p++, ahead_f = 0;
            }
            copy(targets[p] + f * target_stride, sources[p] + f * source_stride, fragment_bytes);
        }
    }
    settle();
}
