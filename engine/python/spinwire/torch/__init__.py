"""A backend of torch.distributed for CPU tensors: `init_process_group("spinwire")`."""

from .._registration import register

register()
