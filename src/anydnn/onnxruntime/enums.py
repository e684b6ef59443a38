"""onnxruntime's enumerations, with its numbers."""

from enum import IntEnum


class GraphOptimizationLevel(IntEnum):
    """anydnn optimises at every level."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """anydnn runs kernels one after another in either mode."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


ExecutionOrder = IntEnum("ExecutionOrder", "DEFAULT PRIORITY_BASED MEMORY_EFFICIENT", start=0)
ModelPackageWriteMode = IntEnum("ModelPackageWriteMode", "PRESERVE DENSE", start=0)
OrtAllocatorType = IntEnum(
    "OrtAllocatorType", "INVALID ORT_DEVICE_ALLOCATOR ORT_ARENA_ALLOCATOR", start=-1
)
OrtCompileApiFlags = IntEnum(
    "OrtCompileApiFlags", "NONE ERROR_IF_NO_NODES_COMPILED ERROR_IF_OUTPUT_FILE_EXISTS", start=0
)
OrtDeviceMemoryType = IntEnum("OrtDeviceMemoryType", {"DEFAULT": 0, "HOST_ACCESSIBLE": 5})
OrtDeviceVendorId = IntEnum(
    "OrtDeviceVendorId",
    {
        "NONE": 0,
        "AMD": 0x1002,
        "NVIDIA": 0x10DE,
        "ARM": 0x13B5,
        "MICROSOFT": 0x1414,
        "HUAWEI": 0x19E5,
        "QUALCOMM": 0x5143,
        "INTEL": 0x8086,
    },
)
OrtExecutionProviderDevicePolicy = IntEnum(
    "OrtExecutionProviderDevicePolicy",
    "DEFAULT PREFER_CPU PREFER_NPU PREFER_GPU MAX_PERFORMANCE MAX_EFFICIENCY MIN_OVERALL_POWER",
    start=0,
)
OrtHardwareDeviceType = IntEnum("OrtHardwareDeviceType", "CPU GPU NPU", start=0)
OrtMemType = IntEnum("OrtMemType", {"CPU_INPUT": -2, "CPU_OUTPUT": -1, "CPU": -1, "DEFAULT": 0})
OrtMemoryInfoDeviceType = IntEnum("OrtMemoryInfoDeviceType", "CPU GPU FPGA NPU", start=0)
OrtSparseFormat = IntEnum(
    "OrtSparseFormat",
    {
        "ORT_SPARSE_UNDEFINED": 0,
        "ORT_SPARSE_COO": 1,
        "ORT_SPARSE_CSRC": 2,
        "ORT_SPARSE_BLOCK_SPARSE": 4,
    },
)
