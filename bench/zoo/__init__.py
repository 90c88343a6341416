"""Real architectures in tiny configurations. `ARCHITECTURES[name]()` makes one."""

from . import language, networks, vision
from .architecture import ARCHITECTURES, Architecture

__all__ = ["ARCHITECTURES", "Architecture", "language", "networks", "vision"]
