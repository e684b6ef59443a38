// cl_intel_subgroups, under the names that nvidia/instructions.cl has for a warp. The compiler picks the size.

#define SUBGROUP_SIZE ((int)get_max_sub_group_size())
// Unlike the local id, this is sure to count through one subgroup after another.
#define PLACE_IN_GROUP (get_sub_group_id() * get_max_sub_group_size() + get_sub_group_local_id())
#define from_lane(x, distance) intel_sub_group_shuffle_xor(x, (uint)(distance))
