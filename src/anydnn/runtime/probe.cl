// Shows that a device can build and run a kernel that has WORDS words of local memory.
// Each work-item writes a column and sums its neighbour's, so none of the array can be elided.

__kernel void probe(__global uint *sums) {
  __local uint words[WORDS] __attribute__((aligned(ALIGNMENT)));
  uint items = get_local_size(0), item = get_local_id(0), sum = 0;
  for (uint i = item; i < WORDS; i += items) words[i] = i;
  barrier(CLK_LOCAL_MEM_FENCE);
  for (uint i = (item + 1) % items; i < WORDS; i += items) sum += words[i];
  sums[item] = sum;
}
