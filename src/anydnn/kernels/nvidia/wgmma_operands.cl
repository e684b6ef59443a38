// How wgmma is told of operands in local memory, whose lines are 128 swizzled bytes.

// Start address; bytes between blocks of 64 lines, which only an M- or N-major operand uses; bytes
// between groups of 8 lines; and the 128-byte swizzle. The first three are in units of 16 bytes.
INLINE ulong describe(uint operand, bool k_major, uint k) {
  const uint start = operand + k * (k_major ? 2 : 128);
  return (start & 0x3FFFF) >> 4 | (k_major ? 1UL : 512UL) << 16 | 64UL << 32 | 1UL << 62;
}

INLINE void publish_stage(void) { PTX("fence.proxy.async.shared::cta;"); }
