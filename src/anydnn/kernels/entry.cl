// Makes a kernel of a template. A template is `run_group`, which does one group's work. It lists
// the local arrays that it takes in LOCAL_MEMORY, since only a kernel may declare them.

#ifndef LOCAL_MEMORY
#define LOCAL_MEMORY(ARRAY)
#endif
// Where a program packs the arguments, it says what the kernel takes, and how to get the rest.
#ifndef PACKED_PARAMETERS
#define PACKED_PARAMETERS PARAMETERS
#define UNPACK
#endif
#ifndef KERNEL_ATTRIBUTES
#define KERNEL_ATTRIBUTES
#endif
// A piece of a launch that was cut has its first thread and the count of all groups as its offsets.
#ifdef MAY_BE_CUT
#define ENTRY_GROUP (get_group_id(0) + get_global_offset(0) / THREADS)
#define ENTRY_GROUPS (get_work_dim() > 1 ? get_global_offset(1) : get_num_groups(0))
#else
#define ENTRY_GROUP get_group_id(0)
#define ENTRY_GROUPS get_num_groups(0)
#endif
#define DECLARE_ARRAY(type, name, shape) __local type name shape;
#define PASS_ARRAY(type, name, shape) , name

KERNEL_ATTRIBUTES KERNEL(THREADS) ENTRY(PACKED_PARAMETERS) {
  // Declared here, not passed in by the host: only so does NVIDIA's driver allow more than 48 KB.
  LOCAL_MEMORY(DECLARE_ARRAY)
  UNPACK
  run_group(ARGUMENTS, ENTRY_GROUP, ENTRY_GROUPS LOCAL_MEMORY(PASS_ARRAY));
}
