// A hint to fetch a line into the cache. Any address will do, since it never faults.

#if defined(PREFETCHES) && defined(__has_builtin)
#if __has_builtin(__builtin_prefetch)
#define PREFETCH(address, locality) __builtin_prefetch((const void *)(size_t)(address), 0, locality)
#endif
#endif
#ifndef PREFETCH
#define PREFETCH(address, locality)
#endif
