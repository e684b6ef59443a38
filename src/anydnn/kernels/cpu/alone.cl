// A group is one thread, which has nothing to combine.
#define across_group(is_sum, numbers, count, shared)
#define NUMBERS(array) ((float *)(array))
