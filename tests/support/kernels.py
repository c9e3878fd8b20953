"""neve's kernels, as its commands find them."""

from neve.build.selection import own_kernel_files, read_kernels

VARIANTS = read_kernels(own_kernel_files())
SAMPLED_VARIANTS = read_kernels(own_kernel_files(), samples=slice(None))
KERNELS = list(dict.fromkeys(kernel for kernel, _ in VARIANTS))
