"""What the optimization passes share.

A pass copies the model, and changes the class of some modules to a subclass with a faster
`forward`, as `torch.nn.utils.parametrize` does. Tied layers therefore stay tied, and a user's block
can still read the attributes of its layers.
"""

import copy
from typing import TypeVar

from torch import nn

ModuleType = TypeVar("ModuleType", bound=nn.Module)


def copy_modules(model: ModuleType) -> ModuleType:
    """Return a copy for inference whose parameters are new objects on the same storage."""
    memo = {
        id(parameter): nn.Parameter(parameter.detach(), requires_grad=False)
        for parameter in model.parameters()
        if type(parameter) is nn.Parameter
    }
    return copy.deepcopy(model, memo)


def is_unmodified(module: nn.Module, module_type: type[nn.Module]) -> bool:
    """Return whether calling `module` runs `module_type.forward` and nothing else."""
    has_hooks = bool(module._forward_pre_hooks or module._forward_hooks)
    return type(module) is module_type and not has_hooks and "forward" not in vars(module)


def is_plain_convolution(module: nn.Module) -> bool:
    """Return whether `module` is an unmodified `nn.Conv2d` with explicit zero padding."""
    return (
        is_unmodified(module, nn.Conv2d)
        and module.padding_mode == "zeros"
        and not isinstance(module.padding, str)
    )
