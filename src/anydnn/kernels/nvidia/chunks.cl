// Eight 16-bit numbers, straight into the registers that a tensor core takes. Those from `count` on
// are zeros. Nothing is computed behind the test, so the loads do not wait for each other.
INLINE uint4 chunk_at(__global const void *from, int count) {
  const uint4 bits = count > 0 ? *(__global const uint4 *)from : (uint4)0;
#define KEPT(word) (count > 2 * word + 1 ? ~0u : count > 2 * word ? 0xFFFFu : 0u)
  return bits & (uint4)(KEPT(0), KEPT(1), KEPT(2), KEPT(3));
}

#define low_halves(first, second) picked_bytes(first, second, 0x5410)
#define high_halves(first, second) picked_bytes(first, second, 0x7632)
