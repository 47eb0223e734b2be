"""Makes a name of torch's or Triton's vanish as it would in a release that had moved it."""

import builtins
import pkgutil


def remove(target):
    """The package's own code still finds the function, and only a look from outside does not."""
    module, _, path = target.partition(":")
    holder, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{holder}")
    if name == "__call__":  # Python looks for it on the class alone, so it moves to a base class.
        setattr(pkgutil.resolve_name(module), holder, type(holder, (owner,), {}))
    elif isinstance(owner, type):
        _remove_method(owner, name)
    elif name in vars(owner):
        setattr(builtins, name, vars(owner).pop(name))
    else:
        delattr(type(owner), name)


def _remove_method(owner, name):
    original = vars(owner)[name]
    delattr(owner, name)
    look_up = owner.__getattribute__

    def find_it_on_instances(self, wanted):
        is_moved = wanted == name and not any(name in vars(kind) for kind in _below(self, owner))
        return original.__get__(self, type(self)) if is_moved else look_up(self, wanted)

    owner.__getattribute__ = find_it_on_instances


def _below(instance, owner):
    kinds = type(instance).__mro__
    return kinds[: kinds.index(owner)]
