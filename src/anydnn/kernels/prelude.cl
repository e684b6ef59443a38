// What every kernel may use. All of it is OpenCL C 1.2.

#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#define KERNEL(threads) __kernel __attribute__((reqd_work_group_size(threads, 1, 1))) void
