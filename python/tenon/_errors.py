"""One exception for each tn_status."""


class Error(Exception):
    """Any failure in Tenon. Its text is the library's message."""


class InvalidArgument(Error, ValueError):
    """A bad call, option or input."""


class InvalidModel(Error, ValueError):
    """A damaged file, or a model that breaks ONNX's rules."""


class Unsupported(Error):
    """A valid model that is past one of Tenon's limits."""


class FileError(Error, OSError):
    """A file cannot be read or written."""


class OutOfMemory(Error, MemoryError):
    """The host or the device has too little memory, or a limit was reached."""


class Unavailable(Error):
    """A device, library or compiler that is needed is not there."""


class DeviceError(Error):
    """The driver or one of NVIDIA's libraries failed."""


class Cancelled(Error):
    """A build or a run was cancelled."""


BY_STATUS: dict[int, type[Error]] = {
    1: InvalidArgument,
    2: InvalidModel,
    3: Unsupported,
    4: FileError,
    5: OutOfMemory,
    6: Unavailable,
    7: DeviceError,
    8: Cancelled,
}
