// Takes many steps of a loop in one launch, on one core: a step that is this small takes less time
// than launching its kernels would. Each kernel's groups run one after another.

typedef struct { LINKS_ARRAYS } shared_t;
#define LOCAL_MEMORY(ARRAY) ARRAY(shared_t, shared, [1] ALIGNED(128))

#define FOR_EACH_GROUP(groups) _Pragma("unroll 1") for (index_t group = 0; group < groups; group++)

// Sizes that change from step to step are worked out here, just as the host would.
INLINE long quotient_of(long a, long b) { return b ? a / b - (a % b != 0 && (a < 0) != (b < 0)) : 0; }
INLINE long remainder_of(long a, long b) { return b ? a - b * quotient_of(a, b) : 0; }
INLINE int shift_of(long divisor) { return 64 - clz(max(divisor, 1L) - 1); }
INLINE long multiplier_of(long divisor) { return ((1L << (31 + shift_of(divisor))) - 1) / max(divisor, 1L) + 1; }

INLINE void run_group(PARAMETERS, size_t group_id, size_t real_groups, __local shared_t *shared) {
  long now[SYMBOLS] = {FIRST};  // the step's number, and the sizes that the loop carries
  int steps = 0;
  _Pragma("unroll 1")
  for (; steps < STEPS && !HAS_STOPPED; steps++) {
    BODY
    const long next[SYMBOLS] = {FOLLOWING};
    for (int n = 0; n < SYMBOLS; n++) now[n] = next[n];
  }
#ifdef TAKEN
  *TAKEN = steps;
#endif
}
