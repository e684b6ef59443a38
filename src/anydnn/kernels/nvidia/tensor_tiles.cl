// How both tensor-core members keep their operands in local memory.
//
// A stage holds DEPTH of k for A and then for B, as lines of 128 bytes. A K-major operand has a line
// for each m or n. The other kind has, for each 64 of m or n, a line for each k. A line's 16-byte
// chunks are swizzled, as wgmma expects and as keeps ldmatrix free of bank conflicts.

#define LOCAL_MEMORY(ARRAY) ARRAY(int, stages, [LOCAL_BYTES / 4] ALIGNED(1024))
#ifndef TAPS  // A stage may hold so many slices of B, each for A's lines from one further on.
#define TAPS 1
#define ROW_OF(line) (line)
#endif
#define BYTES_OF_A ((ROWS + (TAPS > 1) * 8) * 128)
#define STAGE_BYTES (BYTES_OF_A + TAPS * PARTS * COLUMNS * 128)
#define CHUNK(line, chunk) ((line) * 128 + (((chunk) ^ ((line) & 7)) << 4))
#define TOTALS (FRAGMENT_ROWS * FRAGMENT_COLUMNS * 4)

// Tensor cores ignore a float32's last 13 bits. After this, that rounds it.
INLINE uint4 to_tf32(uint4 bits) { return fabs(as_float4(bits)) < 0x1.ffep127f ? bits + 0x1000u : bits; }
