"""The public names of onnxruntime's module."""

from anydnn.onnx.reading.declarations import NodeArg as NodeArg
from anydnn.onnxruntime.binding import IOBinding as IOBinding
from anydnn.onnxruntime.enums import (
    ExecutionMode as ExecutionMode,
    ExecutionOrder as ExecutionOrder,
    GraphOptimizationLevel as GraphOptimizationLevel,
    ModelPackageWriteMode as ModelPackageWriteMode,
    OrtAllocatorType as OrtAllocatorType,
    OrtCompileApiFlags as OrtCompileApiFlags,
    OrtDeviceMemoryType as OrtDeviceMemoryType,
    OrtDeviceVendorId as OrtDeviceVendorId,
    OrtExecutionProviderDevicePolicy as OrtExecutionProviderDevicePolicy,
    OrtHardwareDeviceType as OrtHardwareDeviceType,
    OrtMemoryInfoDeviceType as OrtMemoryInfoDeviceType,
    OrtMemType as OrtMemType,
    OrtSparseFormat as OrtSparseFormat,
)
from anydnn.onnxruntime.environment import (
    create_and_register_allocator as create_and_register_allocator,
    create_and_register_allocator_v2 as create_and_register_allocator_v2,
    disable_telemetry_events as disable_telemetry_events,
    enable_telemetry_events as enable_telemetry_events,
    get_build_info as get_build_info,
    get_version_string as get_version_string,
    has_collective_ops as has_collective_ops,
    preload_dlls as preload_dlls,
    print_debug_info as print_debug_info,
    set_default_logger_callback as set_default_logger_callback,
    set_default_logger_severity as set_default_logger_severity,
    set_default_logger_verbosity as set_default_logger_verbosity,
    set_global_thread_pool_sizes as set_global_thread_pool_sizes,
    set_seed as set_seed,
)
from anydnn.onnxruntime.options import RunOptions as RunOptions, SessionOptions as SessionOptions
from anydnn.onnxruntime.places import (
    OrtArenaCfg as OrtArenaCfg,
    OrtDevice as OrtDevice,
    OrtMemoryInfo as OrtMemoryInfo,
)
from anydnn.onnxruntime.providers import (
    OrtEpDevice as OrtEpDevice,
    OrtHardwareDevice as OrtHardwareDevice,
    get_all_providers as get_all_providers,
    get_available_providers as get_available_providers,
    get_device as get_device,
    get_ep_devices as get_ep_devices,
)
from anydnn.onnxruntime.refused import REFUSED as _REFUSED
from anydnn.onnxruntime.session import InferenceSession as InferenceSession
from anydnn.onnxruntime.signature import ModelMetadata as ModelMetadata
from anydnn.onnxruntime.values import OrtValue as OrtValue, copy_tensors as copy_tensors

globals().update(_REFUSED)
