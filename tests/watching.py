"""See which of torch's operations a piece of code runs."""

from torch.utils._python_dispatch import TorchDispatchMode


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.names.append(operation.overloadpacket.__name__)
        return operation(*args, **(kwargs or {}))

    @property
    def analysis(self):
        """Those that only the analysis of a pattern needs."""
        return [name for name in self.names if any(word in name for word in ("sort", "unique", "interleave"))]
