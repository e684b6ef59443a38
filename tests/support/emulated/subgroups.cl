// What the emulations of matrix instructions share. Intel's CPU runtime has subgroups of any size.
// Each is written from its maker's description, and knows nothing of anydnn's lane tables.

#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#pragma clang optimize off
#undef KERNEL_ATTRIBUTES
#define KERNEL_ATTRIBUTES __attribute__((intel_reqd_sub_group_size(LANES)))
#define THREAD_NUMBER (get_sub_group_id() * LANES + get_sub_group_local_id())
#define LANE get_sub_group_local_id()
#define IN_LANE(word, lane) intel_sub_group_shuffle(word, lane)
// Written out at each of a kernel's uses, an emulation would take minutes to build.
#define CALLED static __attribute__((noinline))
#define LOOP _Pragma("unroll 1") for

// Number `n` of a word, whose type is h for half, b for bfloat, s or u for a signed or unsigned byte.
#define PER_WORD(type) ((type) == 'h' || (type) == 'b' ? 2 : 4)
INLINE float number(uint word, int n, char type) {
  if (type == 'h') return from_half1((ushort)(word >> 16 * n));
  if (type == 'b') return as_float(word >> 16 * n << 16);
  return type == 's' ? (char)(word >> 8 * n) : (uchar)(word >> 8 * n);
}
#define dot_of_words OWN(dot_of_words)
CALLED float dot_of_words(uint a, char a_type, uint b, char b_type) {
  float sum = 0;
  UNROLL for (int n = 0; n < PER_WORD(a_type); n++) sum += number(a, n, a_type) * number(b, n, b_type);
  return sum;
}
