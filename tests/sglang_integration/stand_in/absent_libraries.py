"""Lets SGLang import the GPU libraries that this machine lacks. Defining a kernel works, and running one raises."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

LIBRARIES = ("triton", "torchvision", "sgl_kernel", "sglang.srt.multimodal.exact_gpu_image_preprocess")


def _is_importing():
    frame = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


def _cpu_kernel(name):
    if not name.endswith("_cpu"):
        raise AttributeError(name)
    return lambda *args, **named: getattr(import_module("cpu_kernels"), name)(*args, **named)


class Constant(int):
    @property
    def value(self):
        return int(self)


class Anything(ModuleType):
    """A module, a function, a decorator or a type annotation, whichever its user takes it for."""

    __path__ = ()
    __version__ = "3.6.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if name.endswith("_cpu"):
            return _cpu_kernel(name)
        is_class = name[0].isupper() and not name.isupper() and not name.endswith(("Config", "Mode"))
        made = type(name, (Exception,), {}) if is_class else Anything(f"{self.__name__}.{name}")
        return vars(self).setdefault(name, made)

    def __call__(self, *args, **_):
        parts = self.__name__.split(".")
        if "knobs" in parts:
            return None
        if "driver" in parts or not _is_importing():
            raise RuntimeError(f"{self.__name__} needs a GPU")
        if parts[-1] in ("constexpr", "constexpr_function") and args:
            return Constant(args[0]) if isinstance(args[0], int) else args[0]
        return Anything(f"{self.__name__}()")

    def __getitem__(self, _):
        return self

    __or__ = __ror__ = __getitem__


class Importer:
    """Comes into force with SGLang, so that other programs in its environment see the machine as it is."""

    active = False

    def find_spec(self, name, *_):
        if name == "sglang" and not self.active:
            _let_others_look_first()
            self.active = True
            operators = sys.modules["torch"].ops.sgl_kernel = ModuleType("operators")
            operators.__getattr__ = _cpu_kernel
        if self.active and any(f"{name}.".startswith(f"{library}.") for library in LIBRARIES):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return Anything(spec.name)

    def exec_module(self, module):
        pass


def _let_others_look_first():
    """torch and transformers remember that the libraries are missing, and then never use them."""
    import torch._dynamo
    import torch._inductor.runtime.triton_compat  # noqa: F401
    from transformers.utils import is_torchvision_available

    is_torchvision_available()
