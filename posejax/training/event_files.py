"""The parts of tensorboardX that write event files.

It imports an installed PyTorch for one type annotation, which takes 3 s. A None in `sys.modules` prevents that.
"""

import sys

_is_torch_blocked = "torch" not in sys.modules
sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
try:
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.summary import scalar
finally:
    if _is_torch_blocked:
        del sys.modules["torch"]

__all__ = ["Event", "EventsWriter", "SessionLog", "scalar"]
