// AMD's. Intel's file is plain OpenCL C, and runs as it is.

#define __builtin_amdgcn_fdot2(a, b, c, clamps) (c + dot_of_words(as_uint(a), 'h', as_uint(b), 'h'))
#define __builtin_amdgcn_sdot4(a, b, c, clamps) (c + (int)dot_of_words(a, 's', b, 's'))
#define __builtin_amdgcn_udot4(a, b, c, clamps) (c + (int)dot_of_words(a, 'u', b, 'u'))

// THE REAL FILE
