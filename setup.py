"""Builds the C++ copies. They need neither torch nor, as ATen can stand in for them, a compiler."""

import sys

from setuptools import Extension, setup

# Fused multiply-adds would round unlike torch. Without traps, the compiler may vectorise selections.
UNIX_FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fno-trapping-math", "-fvisibility=hidden"]

setup(
    ext_modules=[
        Extension(
            "hsdp_runtime._native",
            sources=["csrc/module.cpp"],
            depends=["csrc/copies.h", "csrc/formats.h", "csrc/vectors.h"],
            extra_compile_args=["/std:c++17"] if sys.platform == "win32" else UNIX_FLAGS,
            define_macros=[("Py_LIMITED_API", "0x030A0000")],
            py_limited_api=True,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
